"""The one place that picks or refuses the latent term's form, and any second member.

It works on the host, from the arguments and the shapes. `costs.py` says what the result costs.

A mixed model is always exact unless the user asks for inducing rows, since its variances are meant
to be REML estimates. Whatever cannot be fitted as it was asked for is refused.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jbrnn import lm
from jbrnn.auto import second_member
from jbrnn.auto.automatic import AutomaticModel
from jbrnn.auto.policy import Sizes
from jbrnn.auto.terms import STEPS
from jbrnn.brnn import distinct_rows, sparse_plan
from jbrnn.brnn.data import HostRows
from jbrnn.brnn.request import Arguments, Spec
from jbrnn.core import checks, parts, rows
from jbrnn.core.checks import Table, Values
from jbrnn.core.rows import Rows
from jbrnn.inference.block_ascent import Schedule
from jbrnn.kernels.effects import Factor, Given, Linear
from jbrnn.kernels.terms import Terms
from jbrnn.latent import Dense as DenseForm
from jbrnn.latent import sparse_terms
from jbrnn.latent.absent import Absent
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.interface import Latent
from jbrnn.latent.kronecker import Kronecker
from jbrnn.latent.levels import Levels
from jbrnn.latent.local import Local
from jbrnn.latent.repeated import Repeated
from jbrnn.latent.sparse import Sparse
from jbrnn.latent.traits import Traits
from jbrnn.likelihoods.classes import Bernoulli, Categorical
from jbrnn.networks import fixed
from jbrnn.priors.base import Broad
from jbrnn.runtime import device

_UNIT = 512  # Of rows. All default sizes are multiples of it.
_MOST_TRAITS = 8  # Covariances between more traits than this have common factors,
_FACTORS = 4  # and this many of them.
_FEWEST_BLOCKS = 2  # In one step, for one output,
_MOST_BLOCKS = 8  # and the most for any.
_ROWS_FOR_A_DIRECTION = 2  # That a block needs, of a `Linear` term.
_COPIES_OF_X = 12  # That a fit with blocks works with, its encodings included.
_SHARE_OF_MEMORY = 0.8  # That a form may need, if a smaller one could serve.
_FEWEST_ROWS_FOR_A_SECOND_MEMBER = 500  # A fifth of fewer cannot show whether it helps.
_STEPS_ON_A_SMALL_TABLE = 30


class _Budget(NamedTuple):
    """What a kind of device can afford.

    Attributes:
        exact_rows: The most rows of one output whose mean is exact.
        rows_per_block: Each step takes a block for so many rows of one output.
    """

    exact_rows: int
    rows_per_block: int


_CPU = _Budget(exact_rows=15_360, rows_per_block=4096)
_GPU = _Budget(exact_rows=45_056, rows_per_block=1)  # A larger matrix has over 2^31 entries.


class Wishes(NamedTuple):
    """The arguments of `fit` that bear on the latent term's form.

    Attributes:
        may_use_blocks: Whether every device may hold all rows.
        mentions_network: Whether the user has said anything of a network or of its prior.
    """

    inducing: int | bool | str
    rank: int | str
    form: Latent | None
    may_use_blocks: bool = True
    mentions_network: bool = False

    def for_going_on(self, terms: Terms | None) -> "Wishes":
        """Returns the wishes of a fit that starts from a model with these terms."""
        if terms is None:
            return self
        if terms.rank is None:
            return self._replace(rank=0)
        if self.inducing == "auto":
            return self._replace(rank=terms.rank, inducing=False)
        return self._replace(rank=terms.rank)


def needs_host_rows(arguments: Arguments, wishes: Wishes) -> bool:
    """Returns whether the form depends on the rows' levels, or on how many of the rows differ."""
    if arguments.terms is None or wishes.form is not None:
        return isinstance(wishes.form, Sparse)
    if sparse_terms.are_sparse(arguments.terms) and wishes.inducing in ("auto", False):
        return True
    is_large = arguments.table.length > _sizes(arguments.spec, arguments.terms).exact
    return is_large and arguments.spec.policy.estimates_variances


def plan(
    arguments: Arguments, wishes: Wishes, host: HostRows | None, observed: Values | None
) -> Arguments:
    """Returns the arguments with the latent term's form, and with a method that suits it."""
    spec = arguments.spec
    terms = arguments.terms
    if terms is None:
        _refuse_without_terms(wishes)
        return arguments
    form: Latent
    if _is_sparse(terms, wishes, host):
        wanted = wishes.form if isinstance(wishes.form, Sparse) else Sparse()
        form = sparse_plan.planned(wanted, arguments, host)
        rank = _rank(spec, arguments.table, wishes.rank, is_exact=True)
    elif wishes.form is None:
        form, rank = _built_in_form(spec, terms, arguments.table, wishes, host, observed)
    else:
        form, rank = _users_form(spec, arguments.table, wishes), None
    if isinstance(form, Local) or (isinstance(form, Inducing) and wishes.inducing == "auto"):
        arguments, form = _for_large_table(arguments, wishes, form)
    correlations = None if rank is None else terms.correlations
    terms = dataclasses.replace(terms, rank=rank, correlations=correlations)
    arguments = arguments._replace(terms=terms, form=form, method=_method(arguments, form))
    return arguments._replace(second=_second_member(arguments, wishes))


def on_one_device(arguments: Arguments) -> Arguments:
    """Returns planned arguments in which no shards share the work of local blocks."""
    if not isinstance(arguments.form, Local):
        return arguments
    second = arguments.second
    if second is not None:
        second = second._replace(form=second.form.replace(axis=None), axis=None)
    return arguments._replace(form=arguments.form.replace(axis=None), second=second)


def _is_sparse(terms: Terms, wishes: Wishes, host: HostRows | None) -> bool:
    """Returns whether the fit takes the sparse form, which is exact or else says how nearly."""
    if isinstance(wishes.form, Sparse) or sparse_plan.is_needed(terms):
        if wishes.inducing not in ("auto", False):
            raise ValueError("The sparse form has no inducing rows. Leave out inducing.")
        return True
    is_left_to_us = wishes.form is None and wishes.inducing in ("auto", False)
    return is_left_to_us and wishes.may_use_blocks and sparse_plan.is_best(terms, host)


def _unit(spec: Spec) -> int:
    """Each output factorizes a matrix of its own, so many outputs get fewer rows."""
    return round(_UNIT * min(1, 8 / spec.mean_function.outputs) ** (1 / 3))


def _sizes(spec: Spec, terms: Terms) -> Sizes:
    return spec.policy.sizes(_unit(spec), terms, spec.likelihood)


def _for_large_table(
    arguments: Arguments, wishes: Wishes, form: Inducing | Local
) -> tuple[Arguments, Latent]:
    """Returns local blocks in place of inducing rows, wherever they can serve.

    Blocks have a linear mean, so the automatic model's network moves into its second member.
    """
    spec = arguments.spec
    assert arguments.terms is not None
    is_network_ours = spec.policy == AutomaticModel() and not wishes.mentions_network
    if is_network_ours and arguments.start is None:
        function = fixed.without_network(spec.mean_function)
        spec = dataclasses.replace(spec, mean_function=function, prior=Broad())
    obstacle = _obstacle_to_blocks(arguments._replace(spec=spec), wishes)
    levels = spec.policy.levels(arguments.terms)
    if isinstance(form, Local):
        if obstacle is not None:
            raise ValueError(
                f"Local blocks cannot serve {obstacle}. Leave out form, or see inducing."
            )
        local: Local | None = form
    else:
        local = None if obstacle else _default_local(arguments, levels)
    if local is None:
        return arguments, form
    return arguments._replace(spec=spec), local.replace(levels=levels, axis=arguments.table.axis)


def _obstacle_to_blocks(arguments: Arguments, wishes: Wishes) -> str | None:
    """Returns what local blocks cannot be used for in this fit, if there is anything."""
    assert arguments.terms is not None
    if not wishes.may_use_blocks:
        return "a stream"
    if fixed.has_network(arguments.spec.mean_function):
        return "a network beside the kernel terms"
    if arguments.validation is not None:
        return "validation rows"
    if arguments.terms.codes:
        return "a Factor or a Given"
    if all(isinstance(kernel, Linear) for kernel in arguments.terms.multiplicands):
        return "Linear terms alone, which have no local detail"
    return None


def _default_local(arguments: Arguments, levels: Levels) -> Local | None:
    """Returns the best local form that the device makes quick and can hold, if any can serve.

    A block can tell a `Linear` term from noise only if it has some rows for each of the term's
    directions, such as the levels of a column of many categories.
    """
    spec = arguments.spec
    table = arguments.table
    assert arguments.terms is not None
    n = table.length
    q = spec.mean_function.outputs
    unit = _unit(spec)
    if _ROWS_FOR_A_DIRECTION * _most_directions(arguments.terms, table) > unit:
        return None
    budget = _CPU if device.on_cpu() else _GPU
    blocks_for_one_output = max(n / budget.rows_per_block, _FEWEST_BLOCKS)
    blocks = Local(
        block=unit,
        inducing=unit,
        batch=min(math.ceil(blocks_for_one_output / q), _MOST_BLOCKS),
        sample=2 * unit if spec.policy.estimates_variances else unit,
        levels=levels,
    )
    candidates = [blocks]
    if q * n**3 <= budget.exact_rows**3:
        candidates.insert(0, blocks.replace(exact=True))
    for form in candidates:
        working = form.footprint(n, q, len(arguments.terms.kernels)).working
        needed = (working + _COPIES_OF_X * n * table.inputs) * table.dtype.itemsize
        if needed <= _SHARE_OF_MEMORY * (device.memory() or math.inf):
            return form
    return None


def _second_member(arguments: Arguments, wishes: Wishes) -> second_member.Plan | None:
    """Returns the plan of the automatic model's second member, where it has one."""
    spec = arguments.spec
    table = arguments.table
    form = arguments.form
    assert arguments.terms is not None
    likelihood = spec.likelihood
    is_left_to_us = not wishes.mentions_network and arguments.validation is None
    has_terms = spec.policy == AutomaticModel() and STEPS in arguments.terms.names
    is_plain = table.noise is None and not fixed.columns_of(spec.mean_function)
    has_likelihood = likelihood.has_additive_noise or isinstance(
        likelihood, Bernoulli | Categorical
    )
    if not (is_left_to_us and has_terms and is_plain and has_likelihood):
        return None
    if isinstance(form, Local):
        # `Modulated` takes the place of two terms, which come before those of the categories.
        positions = tuple(position - 2 for position in form.levels.positions)
        form = form.replace(levels=dataclasses.replace(form.levels, positions=positions))
        steps = max(form.steps, 1) * (1 if likelihood.is_separable else 2)
        return second_member.Plan(form, Schedule(form.block, steps, form.batch), form.axis)
    if type(form) is not DenseForm or table.length < _FEWEST_ROWS_FOR_A_SECOND_MEMBER:
        return None
    block = _unit(spec) * (1 if likelihood.is_separable else 2)
    return second_member.Plan(form, Schedule(block, _STEPS_ON_A_SMALL_TABLE, 1), None)


def _refuse_without_terms(wishes: Wishes) -> None:
    if not isinstance(wishes.inducing, str):
        raise ValueError("inducing rows belong to a kernel. Pass one, or leave out inducing.")
    if wishes.rank != "auto":
        raise ValueError("rank is that of kernel terms. Pass a kernel, or leave out rank.")
    if wishes.form is not None:
        raise ValueError("form is that of kernel terms. Pass a kernel, or leave out form.")


def _users_form(spec: Spec, table: Table, wishes: Wishes) -> Latent:
    form = wishes.form
    parts.require("form", form, Latent, "a subclass of jbrnn.latent.Latent")
    assert form is not None
    if isinstance(form, Absent | Inducing | Kronecker | Repeated | Traits):
        raise ValueError(
            f"{type(form).__name__} follows from kernel, inducing and rank. Leave out form."
        )
    if wishes.inducing not in ("auto", False):
        raise ValueError("form says how the kernel is factorized. Leave out inducing, or form.")
    is_independent = wishes.rank == "auto" and not spec.policy.estimates_variances
    if table.outputs > 1 and wishes.rank != 0 and not is_independent:
        raise ValueError("A form of your own has independent outputs. Pass rank=0 too.")
    if table.outputs == 1 and wishes.rank not in ("auto", 0):
        raise ValueError("Covariances between outputs need several columns in y. Leave out rank.")
    return form


def _built_in_form(
    spec: Spec,
    terms: Terms,
    table: Table,
    wishes: Wishes,
    host: HostRows | None,
    observed: Values | None,
) -> tuple[Latent, int | None]:
    """Returns the form that `inducing` and `rank` ask for, and the rank."""
    counts = distinct_rows.Counts()
    if host is not None and spec.policy.estimates_variances:
        counts = distinct_rows.count(host, terms.columns(table.inputs), observed)
    distinct = counts.rows or table.length
    inducing = _inducing_rows(spec, terms, table, wishes.inducing, distinct, host is not None)
    if inducing is not None and host is not None:
        _require_all_levels(terms, host, inducing)
    rank = _rank(spec, table, wishes.rank, is_exact=inducing is None)
    if inducing is not None:
        is_uniform = spec.likelihood.has_normal_noise and not spec.has_gaps and table.noise is None
        sample = min(table.length, _sizes(spec, terms).sample)
        return Inducing(inducing, sample, spec.policy.levels(terms), is_uniform), None
    form: Latent
    if rank is None:
        form = DenseForm()
    elif terms.is_one_matrix and not spec.has_gaps:
        form = Kronecker()
    else:
        form = Traits(counts.cells)
    if counts.rows is not None:
        form = Repeated(form, counts.rows)
    return form, rank


def _inducing_rows(
    spec: Spec,
    terms: Terms,
    table: Table,
    inducing: int | bool | str,
    distinct: int,
    are_counted: bool,
) -> int | None:
    """Returns how many inducing rows there are, or None for the exact kernel."""
    if inducing is False:
        return None
    if not isinstance(inducing, str) and inducing is not True:
        return min(table.length, checks.whole_number("inducing", inducing))
    checks.choice("inducing, if it is not a number or False,", inducing, ("auto",))
    sizes = _sizes(spec, terms)
    if distinct <= sizes.exact:
        return None
    if spec.policy.estimates_variances:
        if _most_directions(terms, table) > sizes.inducing:  # They could not span that term.
            return None
        if not are_counted:
            raise ValueError(
                f"Beyond {sizes.exact:,} rows the form of these kernel terms depends on how many "
                "rows differ, which cannot be counted under a transform or on split rows. Pass "
                "inducing=False for the exact kernel. To approximate it, pass "
                f"form=jbrnn.latent.Local() or inducing={sizes.inducing}."
            )
        if _is_mixed(spec, terms):
            return None
    return min(table.length, sizes.inducing)


def _most_directions(terms: Terms, table: Table) -> int:
    """Returns the largest rank that a `Linear` or a `Given` among the terms can have."""
    ranks = [0]
    for kernel in terms.multiplicands:
        if isinstance(kernel, Linear):
            ranks.append(len(kernel.columns or range(table.inputs)))
        elif isinstance(kernel, Given):
            ranks.append(kernel.matrix.shape[-1])
    return max(ranks)


def _is_mixed(spec: Spec, terms: Terms) -> bool:
    """Returns whether the model has fixed or random effects, or several variances and no length.

    Inducing rows span a single narrow `Linear` term, whose variance is then learned from all rows.
    """
    kernels = terms.multiplicands
    are_several_linear = len(kernels) > 1 and all(isinstance(k, Linear) for k in kernels)
    return bool(terms.codes or fixed.columns_of(spec.mean_function) or are_several_linear)


def _require_all_levels(terms: Terms, host: HostRows, count: int) -> None:
    """Refuses inducing rows that would leave a level of a `Factor` without an effect."""
    factors = [kernel for kernel in terms.multiplicands if isinstance(kernel, Factor)]
    if not factors:
        return
    with jax.ensure_compile_time_eval():
        numbers, weights = jax.device_put((np.arange(len(host.x)), host.is_counted.astype("f4")))
        chosen = jax.device_get(rows.sample(Rows(numbers, weights, weights), count).x)
    for factor in factors:
        codes = host.x[:, np.array(factor.columns)]
        present = len(np.unique(codes[host.is_counted], axis=0))
        missing = present - len(np.unique(codes[chosen[host.is_counted[chosen]]], axis=0))
        if missing:
            raise ValueError(
                f"{missing:,} of a factor's {present:,} levels are in none of the {count:,} "
                "inducing rows, and would get no effect. Use the exact kernel, or more of them."
            )


def _rank(spec: Spec, table: Table, rank: int | str, *, is_exact: bool) -> int | None:
    """Returns the rank of the covariances between the outputs, or None for independent ones."""
    outputs = spec.mean_function.outputs
    may_be_correlated = spec.policy.estimates_variances and table.outputs > 1
    if isinstance(rank, str):
        checks.choice("rank, if it is not a number,", rank, ("auto",))
        if not may_be_correlated:
            return None
        rank = outputs if outputs <= _MOST_TRAITS else _FACTORS
    if not checks.whole_number("rank", rank, least=0, most=outputs):
        return None
    if not may_be_correlated:
        need = "several columns in y, and kernel terms of your own choice"
    elif not spec.likelihood.has_normal_noise or table.noise is not None:
        need = "normal noise that is learned"
    elif not is_exact:
        need = "the exact kernel, which inducing=False (--inducing all) gives"
    else:
        return int(rank)
    raise ValueError(
        f"Covariances between outputs need {need}. For independent outputs, pass rank=0 (--rank 0)."
    )


def _method(arguments: Arguments, form: Latent) -> lm.Method:
    """Returns the method beside kernel terms. Rows that may be split need the primal form."""
    method = arguments.method
    solver = method.solver
    if method.acceleration is not None:
        raise ValueError("acceleration is for a network alone. Beside kernel terms, leave it out.")
    if isinstance(solver, lm.Iterative) or (isinstance(solver, lm.QR) and not form.needs_all_rows):
        raise ValueError(
            "This solver is for a network alone. Beside kernel terms, leave out solver. For many "
            "rows, see inducing."
        )
    if type(solver) is lm.Solver and not form.needs_all_rows:
        solver = lm.Primal()
    stopping = arguments.spec.policy.stopping(method.stopping, arguments.spec.likelihood)
    return method._replace(solver=solver.replace(mixed_precision=False), stopping=stopping)
