"""`least_squares`, and what it returns."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.core import checks, parts, status, trees
from jbrnn.core.derivatives import refused
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, pytree
from jbrnn.linalg import triangles
from jbrnn.lm import implicit, iterative, loop, solvers
from jbrnn.lsq import arguments, losses, sandwich
from jbrnn.lsq.problem import Sum
from jbrnn.runtime import blas, compiling, device, tuning

_BLOCK = 2**13  # Entries of J, for the problems that a CPU takes together under `vmap`.


class History(NamedTuple):
    """One entry for each step up to the limit, (steps,). Those after the last step repeat it.

    Attributes:
        cost, mu: Their values after the step.
        trials: How many damped steps it tried.
    """

    cost: Array
    mu: Array
    trials: Array


@pytree
class Solution:
    """What `least_squares` found, as a pytree.

    Attributes:
        params: The minimum, like the start. It has derivatives in `args` and in `rows`.
        cost: Half the sum of the squared residuals, or the robust loss in its place.
        status: Why it stopped: an int32 that equals a `jbrnn.Status`.
        steps: How many steps ran.
        history: `cost`, `mu` and `trials`, by step.
        stderr: The standard errors, like `params`. They are infinite without more residuals than
            parameters, and None with the iterative solver.
        covariance: That of the parameters in the order of `ravel_pytree`, (m, m), or else None.
    """

    params: PyTree
    cost: Array
    status: Array
    steps: Array
    history: History
    stderr: PyTree
    covariance: Array | None

    def __repr__(self) -> str:
        return f"Solution({trees.shown(self, 'status', 'steps', 'cost')})"


@device.of_data
def least_squares(
    residuals: Callable[..., PyTree] | Mapping[str, Callable[..., PyTree]],
    params: PyTree,
    args: Sequence[Any] = (),
    rows: PyTree = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    *,
    loss: str | losses.Rho = "linear",
    scale: float | Array = 1.0,
    steps: int = 1000,
    solver: lm.Solver | str = "auto",
    damping: lm.Damping | None = None,
    stopping: lm.Stopping | None = None,
    acceleration: bool | lm.Geodesic = True,
    jacobian: str = "auto",
    axis_name: Hashable | None = None,
) -> Solution:
    """Minimises half the sum of squares of any residuals, as one compiled program.

    Args:
        residuals: `residuals(params, *args)` gives an array or a pytree of them. With `rows` it is
            `residuals(params, row, *args)`, for one row. Or a dict of such functions.
        params: Where to start: any pytree of m numbers.
        args: A tuple of more arguments. Arrays and floats are traced, and the rest is compiled in.
        rows: Arrays with one leading axis, in any pytree. For a dict of functions, a dict of those.
        bounds: (lower, upper), each a number or like `params`. None is no bound.
        loss: "linear" for squares, "huber", "soft_l1", "cauchy", "arctan", or an elementwise
            function of (residual / scale)^2.
        scale: The size of residual from which a robust loss gives way.
        steps: The most steps to take.
        solver: "primal", "dual", "qr", "iterative" or a `jbrnn.lm.Solver`. "auto" goes by shape.
        damping: A `jbrnn.lm.Damping`. The default, `Scaled()`, suits parameters of any units.
        stopping: A `jbrnn.lm.Stopping`. The default, `Tolerance()`, goes on to the rounding.
        acceleration: Whether steps bend with the residuals' curvature, or a `jbrnn.lm.Geodesic`.
        jacobian: "forward" or "reverse" differentiation. "auto" takes the cheaper.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the rows are split over.

    Returns:
        A `Solution`, whose `params` and `stderr` have the start's shapes.

    Raises:
        ValueError: For a wrong shape or option, and for bad values in host arrays. Residuals that
            are not finite at the start end in the status `BAD_START`.

    >>> t = jnp.arange(5.0)
    >>> def decay(p, t, y):
    ...     return p["size"] * jnp.exp(-p["rate"] * t) - y
    >>> found = least_squares(decay, {"size": 1, "rate": 1}, args=(t, 3 * jnp.exp(-t / 2)))
    >>> {name: round(float(value), 4) for name, value in found.params.items()}
    {'rate': 0.5, 'size': 3.0}
    """
    given = residuals, params, args, rows, bounds, loss, scale, jacobian, axis_name
    problem, start = arguments.parse(*given)
    if isinstance(acceleration, bool):
        geodesic = lm.Geodesic() if acceleration and jacobian != "reverse" else None
    else:
        parts.require("An acceleration that is no bool", acceleration, lm.Geodesic, "Geodesic()")
        geodesic = acceleration
    rules = (lm.Scaled() if damping is None else damping, stopping or lm.Tolerance())
    method = lm.Method(solvers.checked(solver), *rules, geodesic)
    method.check_parts()
    method = parts.as_arrays(refused(method, "the parts"), problem.scale.dtype)
    steps = checks.whole_number("steps", steps, most=1_000_000)
    try:
        width = problem.functions[0].unravel.size
        return blas.run(lambda: _solve(problem, start, method, steps), width)
    except TypeError as error:
        if "custom_vjp" in str(error):
            error.add_note('These residuals have no forward derivative. Pass jacobian="reverse".')
        raise


@compiling.program("steps", tuning=tuning.NETWORKS)
def _solve(problem: Sum, start: PyTree, method: lm.Method, steps: int) -> Solution:
    unravel, dtype = problem.functions[0].unravel, problem.scale.dtype
    given = lax.stop_gradient(ravel_pytree(start)[0])
    n = problem.size(given)
    method = trees.cast(method._replace(solver=_solver(method.solver, n, given)), dtype)
    iterate: Callable[..., tuple[lm.State, History]] = functools.partial(_iterate, steps)
    if problem.split_axis is None:
        iterate = device.in_blocks(iterate, -(-_BLOCK // (n * len(given))))
    last, history = iterate(lax.stop_gradient(problem), given, method)
    params = implicit.minimum(problem, method.solver, last.params, last.status)
    failed = (last.status == Status.NUMERICAL_FAILURE) & (last.steps == 1)
    endings: list[status.Case] = [
        (failed, Status.BAD_START),
        (last.status == Status.RUNNING, Status.EPOCH_LIMIT),
    ]
    covariance = stderr = None
    if not isinstance(method.solver, lm.Iterative):
        errors = jnp.inf + 0 * params
        if n > len(params):
            covariance = sandwich.covariance(problem, method.solver, params)
            errors = jnp.diagonal(covariance) ** 0.5
        stderr = unravel(errors)
    return Solution(
        params=unravel(params),
        cost=problem.loss(params).value,
        status=status.first(endings, otherwise=last.status),
        steps=last.steps,
        history=history,
        stderr=stderr,
        covariance=covariance,
    )


def _iterate(steps: int, problem: Sum, start: Array, method: lm.Method) -> tuple[lm.State, History]:
    def step(state: lm.State) -> tuple[lm.State, History]:
        state, info = lm.step(problem, state, method=method)
        return state, History(info.objective, state.mu, info.trials)

    first = lm.init(problem, start, method=method)
    return loop.record(step, first, steps, History(first.mu, first.mu, first.steps))


def _solver(given: lm.Solver, n: int, params: Array) -> lm.Solver:
    """Settles "auto", and refuses what cannot fit."""
    m, is_auto = len(params), type(given) is lm.Solver
    if isinstance(given, lm.Iterative):
        size = iterative.working_size(m, given.rank, given.probes)
    else:
        size = 5 * n * (n + m) if given.takes_dual_form(n, m) else 8 * m**2
    if is_auto and size * params.dtype.itemsize > (device.memory() or jnp.inf):
        return _solver(parts.as_arrays(lm.Iterative(), params.dtype), n, params)
    remedy = "Lower its rank." if isinstance(given, lm.Iterative) else 'Use solver="iterative".'
    what = f"{type(given).__name__}, for {n:,} residuals and {m:,} parameters,"
    device.require_memory(size * params.dtype.itemsize, what, remedy)
    return lm.QR() if is_auto and m <= triangles.MOST_UNROLLED else given
