"""The Levenberg-Marquardt step, and a minimisation by such steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, checks, compiling, device, parts, status, trees
from jbrnn.core.derivatives import refused
from jbrnn.core.linalg import full_precision
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.lm import acceleration, bounds, implicit, loop
from jbrnn.lm.acceleration import Geodesic
from jbrnn.lm.damping import Damping, Nielsen, Trial
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Loss, Problem
from jbrnn.lm.solvers import Iterative, Solver
from jbrnn.lm.stopping import Info, Stopping, Tolerance

_MOST_TRIALS = 1000


class Method(NamedTuple):
    """The parts that make a Levenberg-Marquardt method."""

    solver: Solver = Solver()
    damping: Damping = Nielsen()
    stopping: Stopping = Tolerance()
    acceleration: Geodesic | None = None

    def _check(self) -> None:
        parts.require("solver", self.solver, Solver, "jbrnn.lm.Primal()")
        parts.require("damping", self.damping, Damping, "jbrnn.lm.Marquardt()")
        parts.require("stopping", self.stopping, Stopping, "jbrnn.lm.Tolerance()")
        if self.acceleration is not None:
            parts.require("acceleration", self.acceleration, Geodesic, "jbrnn.lm.Geodesic()")


class State(NamedTuple):
    """All that one step hands to the next.

    Attributes:
        params, mu: The parameters, (m,), and the damping of the next trial.
        steps, status: How many steps have run, and a `jbrnn.Status`.
        damping, stopping: Those parts' own states.
    """

    params: Array
    mu: Array
    steps: Array
    status: Array
    damping: PyTree
    stopping: PyTree


class _Search(NamedTuple):
    """The search for a step. Until a trial is accepted, it holds the point that it began at."""

    point: tuple[Array, Loss, Array]  # The parameters, with their loss and objective.
    accepted: Array
    mu: Array
    trials: Array


_DEFAULT = Method()


def init(problem: Problem, params: Array, *, method: Method = _DEFAULT) -> State:
    """The state before the first step.

    Args:
        problem, params, method: As in `minimize`.

    Returns:
        A running `State`.
    """
    checks.shaped("params", params, (params.size,))
    checks.shaped("precision", problem.precision, (), params.shape)
    (_, damping, stopping, _), params = method, bounds.within(problem, params)
    mu = jnp.maximum(2 * jnp.max(problem.precision), 1) if damping.mu is None else damping.mu
    zero, states = jnp.zeros((), jnp.int32), (damping.init(params), stopping.init(params))
    first = State(params, jnp.asarray(mu, params.dtype), zero, zero + Status.RUNNING.value, *states)
    return axes.varying_like(first, (first, problem, method), problem._axis)


@full_precision
def step(
    problem: Problem,
    state: State,
    *,
    method: Method = _DEFAULT,
    linearization: Linearization | None = None,
    aux: PyTree = None,
) -> tuple[State, Info]:
    """Tries steps that solve (H + mu D) step = -gradient, raising mu until one is accepted.

    The problem may change from one call to the next. Compile your loop with `jax.jit`.

    Args:
        problem, method: As in `minimize`.
        state: From `init` or `step`, with `params` of shape (m,).
        linearization: The solver's at `state.params`, if you have it already.
        aux: Anything for the stopping rule, which finds it in its `Info`.

    Returns:
        The next `State`, and the step's `Info`.
    """
    solver, damping, stopping, _ = method
    linearization = linearization or solver.linearize(problem, state.params)
    before, gradient = linearization.objective, linearization.gradient
    finite = jnp.isfinite(before) & jnp.isfinite(gradient).all()
    scaled = damping.scale(state.damping, linearization)
    scale, damping_state = _with_state("Damping.scale", scaled, state.damping, (), gradient.shape)
    held, least = bounds.held(problem, state.params, gradient), problem._rounding(linearization)
    propose = _proposals(problem, method, linearization, scale, held)

    def goes_on(search: _Search) -> Array:
        # Under vmap, problems that have stopped still pass through here. They must not prolong it.
        wanted = (state.status == Status.RUNNING) & finite & ~search.accepted
        return wanted & (search.mu <= damping.mu_max) & (search.trials < _MOST_TRIALS)

    def attempt(search: _Search) -> _Search:
        params, predicted = propose(search.mu)
        loss = bounds.loss(problem, params, state.params)
        objective = loss.value + linearization.precision @ params**2 / 2
        decrease = before - objective
        if type(solver).solve is not Solver.solve:  # Damped enough, a step uphill would pass.
            is_uphill = (params - state.params) @ gradient > 0
            decrease = jnp.where(is_uphill & (decrease <= 0), jnp.nan, decrease)
        trial = Trial(search.mu, before, decrease, predicted, search.trials, least)
        mu = damping.update(trial, accepted := jnp.asarray(damping.accepts(trial)))
        checks.shaped("The damping's mu", mu, ())
        point = trees.where(accepted, (params, loss, objective), search.point)
        return _Search(point, accepted, jnp.asarray(mu, before.dtype), search.trials + 1)

    here = state.params, linearization.loss, before
    search = _Search(here, jnp.zeros((), bool), state.mu, jnp.zeros_like(state.steps))
    # Each test of a loop waits for a GPU, and this one seldom says no.
    if not device.on_cpu() and not isinstance(solver, Iterative):
        search = trees.where(goes_on(search), attempt(search), search)
    search = lax.while_loop(goes_on, attempt, trees.varying_like(search, state))

    (params, loss, objective), accepted, mu, trials = search
    change, added, diagonal = params - state.params, state.mu * scale, linearization.diagonal()
    damped = jnp.sum(added * change**2) > abs(gradient @ change) / 2
    damped |= jnp.any((diagonal > 0) & (100 * added > diagonal))
    damped &= (trials == 1) & (mu < state.mu)
    found = params, change, objective, loss, accepted, trials, aux, problem._size(linearization)
    slope = gradient if held is None else jnp.where(held, 0, gradient)
    info = Info(state.steps, before, slope, diagonal, *found, damped)
    answer = stopping.should_stop(state.stopping, info)
    converged, stopping_state = _with_state("Stopping.should_stop", answer, state.stopping, ())
    endings: list[status.Case] = [
        (~finite, Status.NUMERICAL_FAILURE),
        (converged, Status.CONVERGED),
        (~accepted, Status.STALLED),
    ]
    ending = status.first(endings, otherwise=Status.RUNNING)
    return State(params, mu, state.steps + 1, ending, damping_state, stopping_state), info


def _proposals(
    problem: Problem, method: Method, linearization: Linearization, scale: Any, held: Array | None
) -> Callable[[Array], tuple[Array, Array]]:
    """From mu to the next parameters, and the fall that the quadratic model predicts."""
    solver, geodesic, gradient = method.solver, method.acceleration, linearization.gradient
    linearization = acceleration.shared(linearization) if geodesic else linearization
    curved = geodesic and acceleration.along(problem, solver, linearization)

    def solve(sides: Linearization, mu: Array) -> Array:
        added = mu * scale if held is None else mu * scale + bounds.holding(held, sides)
        change = solver.solve(sides, added)
        checks.shaped("The solver's step", change, gradient.shape)
        return change if held is None else jnp.where(held, 0, change)

    def propose(mu: Array) -> tuple[Array, Array]:
        change = solve(linearization, mu)
        predicted = change @ (mu * scale * change - gradient) / 2
        params = linearization.params + change
        if held is not None:
            change = (params := bounds.within(problem, params)) - linearization.params
            predicted = -change @ (gradient + linearization.matvec(change) / 2)
        if geodesic and curved:
            bend = solve(curved(change), mu)
            is_small = jnp.sum(scale * bend**2) <= geodesic.limit**2 * jnp.sum(scale * change**2)
            params = jnp.where(is_small, bounds.bent(problem, params, bend / 2), jnp.nan)
        return params, predicted

    return propose


def _with_state(name: str, pair: Any, old: PyTree, *shapes: tuple[int, ...]) -> tuple[Any, PyTree]:
    """Checks what a part's method returned."""
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise ValueError(f"{name} must return a pair: its answer, and its next state.")
    checks.shaped(f"{name}'s answer", pair[0], *shapes)
    new, first = (jax.tree.map(jnp.shape, each) for each in (pair[1], old))
    if new != first:
        raise ValueError(f"{name} gave a state of shapes {new}, but init gave {first}.")
    return pair


@device.of_data
def minimize(
    problem: Problem, params: Array, *, method: Method = _DEFAULT, steps: int = 1000
) -> State:
    """Steps until the method stops, as one compiled program.

    Args:
        problem: What to minimise.
        params: Where to start, (m,).
        method: The solver, the damping and the stopping rule.
        steps: The most steps to take.

    Returns:
        The last `State`. Its `params`, (m,), have the minimum's derivatives in the problem.

    >>> class Decay(Problem):
    ...     def residuals(self, params, x, y):
    ...         return params[0] * jnp.exp(-params[1] * x) - y
    >>> import jbrnn
    >>> x = jnp.arange(5.0)
    >>> problem = Decay(jbrnn.lm.Rows(x, 3 * jnp.exp(-x / 2), jnp.ones(5)))
    >>> minimize(problem, jnp.ones(2)).params.round(4).tolist()
    [3.0, 0.5]
    """
    parts.require("problem", problem, Problem, "a subclass of jbrnn.lm.Problem")
    method._check()
    if not isinstance(problem.rows, Rows) or problem.rows.weights is None:
        raise ValueError("A problem's rows must be a jbrnn.lm.Rows(x, y, weights).")
    start, steps = checks.as_numbers("params", params), checks.whole_number("steps", steps)
    return _minimize(problem, start, method, steps)


@compiling.program()
def _minimize(problem: Problem, params: Array, method: Method, steps: Array) -> State:
    params = params.astype(checks.working_dtype(params, *jax.tree.leaves(problem.rows)))
    fixed, params, method = lax.stop_gradient((problem, params, refused(method, "method")))
    first = init(fixed, params, method=method)
    last = loop.iterate(lambda state: step(fixed, state, method=method)[0], first, steps)
    ending = jnp.where(last.status == Status.RUNNING, Status.EPOCH_LIMIT.value, last.status)
    minimum = implicit.minimum(problem, method.solver, last.params, ending)
    return last._replace(params=minimum, status=ending)
