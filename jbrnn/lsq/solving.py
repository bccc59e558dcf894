"""`least_squares`, the entry point."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from jax import Array

from jbrnn import lm
from jbrnn.core import checks, parts
from jbrnn.core.derivatives import refused
from jbrnn.core.trees import PyTree
from jbrnn.lm import solvers
from jbrnn.lsq import arguments, driver, losses
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.solution import History, Solution
from jbrnn.runtime import blas, device
from jbrnn.runtime import progress as host
from jbrnn.runtime.progress import Progress

# Pickles of a `Solution` from before `save` took one name both classes in this module.
__all__ = ["History", "Solution", "least_squares"]


@device.of_data
def least_squares(
    residuals: Callable[..., PyTree] | Mapping[str, Callable[..., PyTree]],
    params: PyTree,
    args: Sequence[Any] = (),
    rows: PyTree = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    *,
    index: Mapping[Hashable, Any] | None = None,
    noise: PyTree = None,
    loss: str | losses.Rho = "linear",
    scale: float | Array = 1.0,
    steps: int = 1000,
    solver: lm.Solver | str = "auto",
    damping: lm.Damping | None = None,
    stopping: lm.Stopping | None = None,
    acceleration: bool | lm.Geodesic = True,
    jacobian: str = "auto",
    axis_name: Hashable | None = None,
    progress: Progress = False,
) -> Solution:
    """Minimises half the sum of squares of any residuals, as one compiled program.

    Args:
        residuals: `residuals(params, *args)` gives an array or a pytree of them. With `rows` it is
            `residuals(params, row, *args)`, for one row. Or a dict of such functions.
        params: Where to start: any pytree of m numbers.
        args: A tuple of more arguments. Arrays and floats are traced, and the rest is compiled in.
        rows: Arrays with one leading axis, in any pytree. For a dict of functions, a dict of those.
        bounds: (lower, upper), each a number or like `params`. None is no bound.
        index: Makes the problem sparse, for a dict of `params`. For each name in it, row i gets
            `params[name][index[name][i]]`, and it gets the other entries whole. An index is (n,),
            or (n, k) for k blocks a row. For a dict of functions, a dict of such dicts.
        noise: The residuals' known variances, or "learn" for those with the most evidence. It is
            one value for all, or one for each function or each array that it returns. Without
            it, all residuals weigh the same, and the errors come from their scatter.
        loss: "linear" for squares, "huber", "soft_l1", "cauchy", "arctan", or an elementwise
            function of (residual / scale)^2.
        scale: The size of residual from which a robust loss gives way.
        steps: The most steps to take.
        solver: "primal", "dual", "qr", "iterative" or a `jbrnn.lm.Solver`. "auto" goes by shape,
            and with an `index` it eliminates by blocks.
        damping: A `jbrnn.lm.Damping`. The default suits parameters of any units. It is `Scaled()`,
            or `Eager()` with an `index`.
        stopping: A `jbrnn.lm.Stopping`. The default, `Tolerance()`, goes on to the rounding.
        acceleration: Whether steps bend with the residuals' curvature, or a `jbrnn.lm.Geodesic`.
        jacobian: "forward" or "reverse" differentiation. "auto" takes the cheaper.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the rows are split over.
        progress: True draws a bar, and Ctrl-C then ends the fit as `INTERRUPTED`. A function hears
            the steps and the cost, and ends the fit by returning True.

    Returns:
        A `Solution`, whose `params` and `stderr` have the start's shapes.

    Raises:
        ValueError: For a wrong shape or option, and for bad values in host arrays. Residuals that
            are not finite at the start end in the status `BAD_START`.

    >>> import jax.numpy as jnp
    >>> t = jnp.arange(5.0)
    >>> def decay(p, t, y):
    ...     return p["size"] * jnp.exp(-p["rate"] * t) - y
    >>> result = least_squares(decay, {"size": 1, "rate": 1}, args=(t, 3 * jnp.exp(-t / 2)))
    >>> {name: round(float(value), 4) for name, value in result.params.items()}
    {'rate': 0.5, 'size': 3.0}
    """
    host.check(progress)
    if isinstance(acceleration, bool):
        geodesic = lm.Geodesic() if acceleration and jacobian != "reverse" else None
    else:
        parts.require("An acceleration that is no bool", acceleration, lm.Geodesic, "Geodesic()")
        geodesic = acceleration
    if damping is None:
        damping = lm.Scaled() if index is None else lm.Eager()
    method = lm.Method(solvers.checked(solver), damping, stopping or lm.Tolerance(), geodesic)
    method.check_parts()
    steps = checks.whole_number("steps", steps, most=1_000_000)
    given = arguments.Given(
        residuals, params, args, rows, index, noise, bounds, loss, scale, jacobian, axis_name
    )
    problem, start = arguments.parse(given, may_be_sparse=type(method.solver) is lm.Solver)
    method = parts.as_arrays(refused(method, "the parts"), problem.scale.dtype)
    if problem.learns_noise:
        remedy = "Learn it outside the derivative, and pass that result's noise."
        problem = refused(problem, 'the data of a fit with noise="learn"', remedy)
    fit = functools.partial(driver.solve, problem, start, method, steps)
    if progress:
        host.require_untraced(problem, start, method)
        fit = functools.partial(driver.watch, problem, start, method, steps, progress)
    try:
        return blas.run(fit, _widest_matrix(problem))
    except TypeError as error:
        if "custom_vjp" in str(error):
            error.add_note('These residuals have no forward derivative. Pass jacobian="reverse".')
        raise


def _widest_matrix(problem: Sum) -> int:
    """Returns the width of the largest dense matrix that the fit factorizes."""
    if problem.sparsity is None:
        return problem.functions[0].unravel.size
    cut = problem.sparsity.cut
    return max(problem.sparsity.structure.pattern.rest * cut.b, cut.border.size)
