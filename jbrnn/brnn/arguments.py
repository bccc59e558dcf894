"""Checks a fit's arguments against each other, and places them."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from jbrnn import lm, priors
from jbrnn.brnn import data, forms, model, terms
from jbrnn.brnn.config import Config
from jbrnn.brnn.evidence import MacKay, Plateau
from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.options import Options
from jbrnn.core import cells, checks, columns, padding, parts, scaling, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.derivatives import refused
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.core.warping import Units
from jbrnn.kernels import Kernel
from jbrnn.kernels.automatic import Automatic
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.lm import solvers
from jbrnn.networks import fixed as effects
from jbrnn.networks.additive import Additive
from jbrnn.networks.building import Groups, Neurons
from jbrnn.networks.constant import Constant
from jbrnn.networks.dense import Activation
from jbrnn.networks.network import Network
from jbrnn.networks.subset import Subset
from jbrnn.priors.base import Broad
from jbrnn.priors.partition import Partition

Alpha: TypeAlias = float | Array | Mapping[str, float | Array]
Kernels: TypeAlias = Kernel | Mapping[str, Kernel] | Automatic | str

DEFAULTS = Options()
SCALERS = {
    True: scaling.standard,
    False: scaling.identity,
    "range": scaling.unit_range,
    "robust": scaling.standard,  # For y.
}
_HURRY = 2.5  # On the automatic model's patience for numbers, whose network helps early or not.
MOST_MEMBERS = 1000
MOST_EPOCHS = 1_000_000  # The history has room for every epoch up to the limit.


@pytree
class WarmStart:
    """What a fit takes over from a model. Nothing in it depends on that model's rows."""

    params: PyTree
    alpha: dict[str, Array]
    noise: Noise
    occam: Array
    scalings: tuple[Units, Units]
    correlation: Array | None = None  # Of the noise, between the outputs.
    partition: Partition = static()


class Arguments(NamedTuple):
    """A fit's arguments, checked and placed."""

    key: Array
    table: Table
    config: Config
    method: lm.Method
    evidence: MacKay
    validation: Table | None = None
    start: WarmStart | None = None
    alpha: Alpha | None = None
    beta: Array | None = None
    kernel: Terms | None = None
    trained: PyTree = None  # Weights that stay as they are.

    @property
    def width(self) -> int:
        return self.config.width(self.table.length, self.table.inputs)

    def for_a_whole_fit(self) -> "Arguments":
        """Returns these arguments, of which the rows have a derivative only in a held fit.

        Any other fit stops short of a minimum, at an alpha and a beta that depend on the rows too.
        """
        is_held = isinstance(self.evidence.hold, Array) or self.evidence.hold
        if is_held and self.validation is None:
            return self
        name = "the rows of a fit that learns alpha and beta or stops early"
        remedy = (
            "Fit once outside the derivative. Then differentiate a fit from that model, with "
            "start=model and options=Options(hold=True), and without validation."
        )
        table, validation = refused((self.table, self.validation), name, remedy)
        return self._replace(table=table, validation=validation)


def parse(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: Neurons | None = None,
    activation: Activation | None = None,
    groups: Groups | None = None,
    network: Network | None = None,
    kernel: Kernels | None = None,
    inducing: int | bool | str = "auto",
    rank: int | str = "auto",
    fixed: Any = None,
    likelihood: Likelihood | None = None,
    prior: priors.Prior | str | PyTree | None = None,
    alpha: Alpha | None = None,
    beta: float | Array | None = None,
    standardize: bool | str = True,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
    members: int = 1,
    start: Model | None = None,
    validation: Sequence[Data] | None = None,
    solver: lm.Solver | str = "auto",
    options: Options = DEFAULTS,
    axis_name: Hashable | None = None,
) -> tuple[Arguments, Layout]:
    """Takes `fit`'s arguments."""
    key, members = checks.key(key), checks.whole_number("members", members, most=MOST_MEMBERS)
    if not isinstance(options, Options):
        raise ValueError(f"options must be a jbrnn.Options, not {options!r}.")
    if not isinstance(standardize, bool | np.bool_ | str) or standardize not in SCALERS:
        raise ValueError(
            f'standardize must be True, False, "range" or "robust", not {standardize!r}.'
        )
    rules, epochs = options._parts(solvers.checked(solver)), epoch_limit(options.epochs)
    chosen, warm = None if prior is None else priors.base.checked(prior), None
    built_in: dict[str, Any] = {"neurons": neurons, "activation": activation, "groups": groups}
    built_in["network"] = network
    y, weights, observed = cells.split(observed, y, weights)
    noise = data.variances(noise, y, weights, observed)
    if start is None:
        is_automatic = isinstance(kernel, str | Automatic)
        table, likelihood, layout = data.outcome(
            x, y, weights, likelihood, axis_name, relative=is_automatic
        )
        shape = padding.rows_of(x, table.length), table.inputs, likelihood.outputs(table.outputs)
        linear = _fixed_columns(fixed, table.inputs, layout)
        own_terms, built = terms.parse(
            kernel, shape, layout.columns, built_in, linear, data.exposure(likelihood)
        )
        if isinstance(effects.bare(built), Constant):
            if chosen is not None and not (own_terms and own_terms.automatic):
                raise ValueError("prior is the network's, and there is none. Pass neurons too.")
            chosen = Broad()
        config = Config(built, likelihood, chosen or priors.Prior(), standardize, members, epochs)
    else:
        size, own = model.members(start, "start"), start._standardize
        is_constant = isinstance(effects.bare(start._network), Constant)
        prior = start._prior if is_constant else chosen or start._prior
        others = any(given is not None for given in (*built_in.values(), kernel, fixed, likelihood))
        if others or rank != "auto" or members not in (1, size) or standardize not in (True, own):
            raise ValueError(
                "start brings its own network, likelihood, members and scaling, and any kernel "
                "and fixed effects. Leave those arguments out."
            )
        layout, table = start._layout, data.rows_for(start, x, y, weights, axis_name)
        config = Config(start._network, start._likelihood, prior, own, size, epochs)
        own_terms = start._process.terms if start._process else None
        own_terms = trees.take(own_terms, 0) if size > 1 else own_terms
        if own_terms and not own_terms.rank:
            rank = 0
        elif own_terms:
            rank, inducing = own_terms.rank, False if inducing == "auto" else inducing
        observed = layout.cells_in_order(observed, y)
        noise = layout.cells_in_order(noise, y)
        data.require_positive(start, y, weights)
        if isinstance(start._network, Subset):
            raise ValueError(
                "start has a posterior over a subset of its weights, so it cannot go on."
            )
        learned = _if_held((start.alpha, start._fitted_beta, start._occam), options)
        warm = WarmStart(
            params=start.params,
            alpha=learned[0],
            noise=Noise(learned[1], start.thresholds),
            occam=learned[2],
            scalings=(start.x_scaling, start.y_scaling),
            correlation=start._noise_correlation,
            partition=start._prior,
        )
    require_groups(config)
    if noise is not None and beta is not None:
        raise ValueError("noise gives the variances that beta stands for. Leave one of them out.")
    table = data.with_noise(table, noise, config.likelihood, start)
    given = hyperparameter("alpha", alpha, table.dtype), hyperparameter("beta", beta, table.dtype)
    held_out, its_cells = data.validation(validation, table, layout, config.likelihood, axis_name)
    if observed is not None or its_cells is not None:
        config, table = _with_gaps(config), cells.marked(table, observed)
        held_out = held_out and cells.marked(held_out, its_cells)
    (method, evidence), given = as_arrays(rules, table.dtype), _if_held(given, options)
    parsed = Arguments(key, table, config, method, evidence, held_out, warm, *given)
    linear, host = effects.columns_of(config.network), None
    if own_terms or linear:
        fetch = own_terms is not None and forms.needs_distinct_rows(config, own_terms, table)
        host = data.on_the_host(x, weights, layout, table, fetch=fetch)
    if host and linear and start is None:
        effects.require_estimable(
            host[0][np.ix_(host[1], np.array(linear))], linear, layout.columns
        )
    if own_terms is None:
        if not isinstance(inducing, str):
            raise ValueError("inducing rows belong to a kernel. Pass one, or leave out inducing.")
        if rank != "auto":
            raise ValueError("rank is that of kernel terms. Pass a kernel, or leave out rank.")
        return parsed, layout
    if own_terms.codes:
        own_terms.check_rows(checks.in_order("x", x, layout.columns, table.inputs), weights)
    form = forms.choose(config, own_terms, table, host and (*host, observed), inducing, rank)
    return _with_terms(parsed, *form), layout


def _with_gaps(config: Config) -> Config:
    if not isinstance(config.likelihood, Continuous):
        raise ValueError(
            "observed can leave out single cells only with Gaussian or StudentT noise. For "
            f"{config.likelihood}, leave out whole rows, or fit each column by itself."
        )
    return dataclasses.replace(config, has_gaps=True)


def _fixed_columns(given: Any, inputs: int, layout: Layout) -> tuple[int, ...]:
    if given is None or (not isinstance(given, slice) and not np.size(given)):
        return ()
    return tuple(dict.fromkeys(columns.positions("fixed", given, inputs, layout.columns)))


def _with_terms(parsed: Arguments, config: Config, own: Terms) -> Arguments:
    table, method = parsed.table, parsed.method
    if method.acceleration is not None:
        raise ValueError("acceleration is for a network alone. Beside kernel terms, leave it out.")
    if isinstance(method.solver, lm.Iterative) or (
        config.inducing and isinstance(method.solver, lm.QR)
    ):
        raise ValueError(
            "This solver is for a network alone. Beside kernel terms, leave out solver. For many "
            "rows, see inducing."
        )
    solver = lm.Primal() if config.inducing and type(method.solver) is lm.Solver else method.solver
    method = method._replace(solver=solver.replace(mixed_precision=False))
    is_number = isinstance(config.likelihood, Continuous)
    if own.automatic and is_number and isinstance(plateau := method.stopping, Plateau):
        method = method._replace(stopping=plateau.replace(patience=plateau.patience / _HURRY))
    own = jax.tree.map(lambda a: checks.place(checks.as_numbers("kernel", a), table.dtype), own)
    remedy = "Its predictions have them in x. A fit without a kernel has them in its data."
    found = parsed._replace(config=config, method=method, kernel=own)
    return refused(found, "a fit with kernel terms", remedy)


def epoch_limit(epochs: int, name: str = "epochs") -> int:
    return checks.whole_number(name, epochs, most=MOST_EPOCHS)


def require_groups(config: Config) -> None:
    if isinstance(config.prior, priors.ByGroup) and not isinstance(
        effects.bare(config.network), Additive
    ):
        raise ValueError('prior="group" needs `groups` of inputs.')


def as_arrays(rules: PyTree, dtype: np.dtype) -> PyTree:
    return refused(parts.as_arrays(rules, dtype), "the options of a fit")


def hyperparameter(name: str, value: Any, dtype: np.dtype, *, zero: bool = False) -> Any:
    """Checks and places numbers that are positive, or may also be zero. They may come by name."""
    if isinstance(value, Mapping):
        return {group: hyperparameter(name, a, dtype, zero=zero) for group, a in value.items()}
    if value is None:
        return None
    if isinstance(value := checks.as_numbers(name, value), np.ndarray):
        for number in value.flat:
            checks.within(name, float(number), 0, ends=zero)
    return checks.place(value, dtype)


def _if_held(values: PyTree, options: Options) -> PyTree:
    """Where `hold` is itself on the device, the derivative is left to come out as NaN."""
    if isinstance(options.hold, Array) or options.hold:
        return values
    return refused(values, "alpha or beta, which this fit learns", "Pass Options(hold=True).")
