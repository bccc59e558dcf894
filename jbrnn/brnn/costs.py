"""What a planned fit costs: its epochs, its matrices and its memory.

`affordable` runs while the fit is traced, when the parameters can be counted. It picks the solver's
form, and refuses what the device cannot hold.
"""

from typing import NamedTuple

import jax
from jax import Array

from jbrnn import lm
from jbrnn.brnn.request import Arguments, Spec
from jbrnn.core import axes
from jbrnn.core.rows import Rows
from jbrnn.latent.inducing import Inducing
from jbrnn.latent.local import Local
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm import dual, iterative, primal
from jbrnn.networks import fixed
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.runtime import device

_SMALL_TABLE = 2**16  # Inputs in all.
_SMALL_KERNEL = 2048  # Rows.


class Cost(NamedTuple):
    """The solver of a fit, whether every shard needs all rows, and one member's working memory."""

    solver: lm.Solver
    needs_all_rows: bool
    working_bytes: int


def most_epochs(arguments: Arguments) -> int:
    """Returns the most epochs that a watched fit reports, those of a second member included."""
    epochs = arguments.spec.epochs
    if isinstance(arguments.form, Local):
        epochs = min(epochs, max(arguments.form.steps, 1))
    if arguments.second is None:
        return epochs
    return epochs + arguments.second.schedule.steps


def is_small(arguments: Arguments) -> bool:
    """Returns whether the fit's passes over its rows, and over pairs of them, are short."""
    table = arguments.table
    if table.axis is not None:  # Rows are split because they are many.
        return False
    if arguments.terms is not None and table.length > _SMALL_KERNEL:
        return False
    return table.length * table.inputs <= _SMALL_TABLE


def has_light_ends(arguments: Arguments) -> bool:
    """Returns whether all but its rounds costs next to nothing to run.

    Approximate forms and correlated outputs begin with a fit of their own.
    """
    if isinstance(arguments.form, Local | Inducing):
        return False
    if arguments.terms is not None and arguments.terms.rank is not None:
        return False
    return is_small(arguments)


def width_of_rounds(arguments: Arguments) -> int:
    """Returns `width` for the fit's rounds, leaving out its ending."""
    if isinstance(arguments.form, Local):
        return arguments.form.block
    return width(arguments)


def width(arguments: Arguments) -> int:
    """Returns about the width of the largest matrix to factorize, without a trace."""
    table = arguments.table
    function = arguments.spec.mean_function
    if arguments.terms is not None:
        return arguments.form.footprint(table.length, function.outputs, 1).width
    network = fixed.bare(function)
    residuals = table.length * function.outputs
    if isinstance(network, Additive):
        return min(residuals, sum(part.network.size(len(part.columns)) for part in network.parts))
    if isinstance(network, Dense):
        return min(residuals, network.size(table.inputs))
    return residuals


def affordable(arguments: Arguments, data: Rows, n: int | None = None) -> Cost:
    """Returns the cost for these rows, or for n like them. It refuses what cannot fit."""
    function = arguments.spec.mean_function
    in_shard = len(data.x)
    if n is None:
        n = axes.length(data.x, data.axis)
    else:
        in_shard = n

    def jacobian(x: Array) -> Jacobian:
        return function.linearize(function.init(jax.random.key(0), x[0]), x)[1]

    x = jax.ShapeDtypeStruct((n, data.x.shape[1]), data.x.dtype)
    shapes = jax.eval_shape(jacobian, x)
    if arguments.terms is None:
        return _cost_of_network(arguments.spec, arguments.method.solver, shapes, x, in_shard)
    return _cost_with_terms(arguments, shapes, x)


def _cost_of_network(
    spec: Spec, solver: lm.Solver, jacobian: Jacobian, x: jax.ShapeDtypeStruct, in_shard: int
) -> Cost:
    """The solver "auto" turns to the iterative one where neither exact form would fit."""
    n, q, m = jacobian.shape
    inputs = x.shape[1]
    if isinstance(solver, lm.Iterative):
        name = "iterative"
        kept = m * (solver.rank + iterative.DRAWS)
        working = iterative.working_size(m, solver.rank, solver.probes)
        working += 2 * in_shard * (inputs + q)
    elif solver.takes_dual_form(n * q, m):
        name = "dual"
        kept = (n * q) ** 2 + n * inputs
        working = dual.working_size(jacobian) + 2 * n * inputs
    else:
        name = "primal"
        kept = m**2
        separates_outputs = spec.likelihood.has_additive_noise and q > 1
        working = primal.working_size(jacobian, separates_outputs) + 2 * in_shard * inputs
    needed = (working + (spec.members - 1) * kept) * x.dtype.itemsize
    if type(solver) is lm.Solver and needed > (device.memory() or needed):
        return _cost_of_network(spec, lm.Iterative(), jacobian, x, in_shard)
    remedy = 'Use solver="auto".'
    if name == "iterative":
        remedy = f"Use fewer neurons, inputs{', members' * (spec.members > 1)} or rows."
    device.require_memory(needed, f"The {name} form for {n:,} rows and {m:,} parameters", remedy)
    return Cost(solver, name == "dual", working * x.dtype.itemsize)


def _cost_with_terms(arguments: Arguments, jacobian: Jacobian, x: jax.ShapeDtypeStruct) -> Cost:
    assert arguments.terms is not None
    n, q, m = jacobian.shape
    form = arguments.form
    solver = arguments.method.solver
    if not form.needs_all_rows and solver.takes_dual_form(n * q, m):
        raise ValueError(
            'Inducing rows need the primal form. Pass solver="primal", or inducing=False.'
        )
    footprint = form.footprint(n, q, len(arguments.terms.kernels))
    centers = min(footprint.width, n) or n
    whole_rows = n if form.needs_all_rows else max(form.sample_size(n), centers)
    working = footprint.working + whole_rows * (4 * q * m + 3 * x.shape[1]) + 6 * min(m, n * q) ** 2
    kept = footprint.kept + q * centers * m
    needed = (working + (arguments.spec.members - 1) * kept) * x.dtype.itemsize
    subject = f"{footprint.subject}, beside {m:,} parameters,"
    device.require_memory(needed, subject, footprint.remedy)
    return Cost(solver, form.needs_all_rows, working * x.dtype.itemsize)
