"""The method of Levenberg and Marquardt.

A step tries solutions of

    (H + mu D) step = -g,

and raises mu until the damping rule accepts one.

    g, H   The objective's gradient and its Gauss-Newton Hessian, which `Linearization` holds.
    mu, D  The damping, and the damping rule's diagonal scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, checks, parts, status, trees
from jbrnn.core.derivatives import refused
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.lm import acceleration, bounds, implicit, loop
from jbrnn.lm.acceleration import Geodesic
from jbrnn.lm.damping import Damping, Nielsen, Trial
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import Loss
from jbrnn.lm.solvers import Solver
from jbrnn.lm.stopping import Info, Stopping, Tolerance
from jbrnn.runtime import compiling, device
from jbrnn.runtime.precision import full_precision

_MOST_TRIALS = 1000


class Method(NamedTuple):
    """The parts that make a Levenberg-Marquardt method."""

    solver: Solver = Solver()
    damping: Damping = Nielsen()
    stopping: Stopping = Tolerance()
    acceleration: Geodesic | None = None

    def check_parts(self) -> None:
        """Refuses a part of the wrong kind, or with a field out of range."""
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


class _Point(NamedTuple):
    params: Array
    loss: Loss
    objective: Array


class _Search(NamedTuple):
    """The search for a step. Until a trial is accepted, it holds the point that it began at."""

    point: _Point
    accepted: Array
    mu: Array
    trials: Array


_DEFAULT = Method()


def init(problem: Problem, params: Array, *, method: Method = _DEFAULT) -> State:
    """Returns the state before the first step.

    Args:
        problem, params, method: As in `minimize`.

    Returns:
        A running `State`.
    """
    checks.shaped("params", params, (params.size,))
    checks.shaped("precision", problem.precision, (), params.shape)
    first = first_state(bounds.projected(problem, params), problem.precision, method)
    return axes.varying_like(first, (first, problem, method), problem.split_axis)


def first_state(params: Array, precision: Array | float, method: Method) -> State:
    """Returns a running state at these parameters, whose damping suits this penalty."""
    mu = method.damping.mu
    if mu is None:
        mu = jnp.maximum(2 * jnp.max(precision), 1)
    return State(
        params=params,
        mu=jnp.asarray(mu, params.dtype),
        steps=jnp.zeros((), jnp.int32),
        status=jnp.full((), Status.RUNNING.value, jnp.int32),
        damping=method.damping.init(params),
        stopping=method.stopping.init(params),
    )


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
    if linearization is None:
        linearization = method.solver.linearize(problem, state.params)
    gradient = linearization.gradient
    is_finite = jnp.isfinite(linearization.objective) & jnp.isfinite(gradient).all()
    answer = method.damping.scale(state.damping, linearization)
    scale, damping_state = _checked("Damping.scale", answer, state.damping, (), gradient.shape)
    is_active = bounds.active(problem, state.params, gradient)
    # Under vmap, problems that have stopped still pass through here. They must not prolong it.
    is_wanted = (state.status == Status.RUNNING) & is_finite
    search = _search(problem, method, state, linearization, scale, is_active, is_wanted)

    change = search.point.params - state.params
    diagonal = linearization.diagonal()
    is_easing = (search.trials == 1) & (search.mu < state.mu)
    info = Info(
        steps=state.steps,
        previous=linearization.objective,
        gradient=bounds.without_active(is_active, gradient),
        diagonal=diagonal,
        params=search.point.params,
        step=change,
        objective=search.point.objective,
        loss=search.point.loss,
        accepted=search.accepted,
        trials=search.trials,
        aux=aux,
        size=problem.objective_size(linearization),
        damped=is_easing & _is_held_back(change, gradient, diagonal, state.mu * scale),
    )
    state = state._replace(mu=search.mu, damping=damping_state)
    return concluded(state, method.stopping, info, is_finite), info


def concluded(state: State, stopping: Stopping, info: Info, is_finite: Array) -> State:
    """Returns the state after a step, with the status that the stopping rule gives it."""
    answer = stopping.should_stop(state.stopping, info)
    has_converged, stopping_state = _checked("Stopping.should_stop", answer, state.stopping, ())
    endings: list[status.Case] = [
        (~is_finite, Status.NUMERICAL_FAILURE),
        (has_converged, Status.CONVERGED),
        (~info.accepted, Status.STALLED),
    ]
    return state._replace(
        params=info.params,
        steps=state.steps + 1,
        status=status.first(endings, otherwise=Status.RUNNING),
        stopping=stopping_state,
    )


def _search(
    problem: Problem,
    method: Method,
    state: State,
    linearization: Linearization,
    scale: Array | float,
    is_active: Array | None,
    is_wanted: Array,
) -> _Search:
    """Tries ever more damped steps, until one is accepted or mu has passed its limit."""
    damping = method.damping
    start = _Point(state.params, linearization.loss, linearization.objective)
    rounding = problem.objective_rounding(linearization)
    propose = _proposals(problem, method, linearization, scale, is_active)

    def goes_on(search: _Search) -> Array:
        is_within_limits = (search.mu <= damping.mu_max) & (search.trials < _MOST_TRIALS)
        return is_wanted & ~search.accepted & is_within_limits

    def attempt(search: _Search) -> _Search:
        params, predicted = propose(search.mu)
        loss = bounds.loss(problem, params, start.params)
        objective = loss.value + linearization.precision @ params**2 / 2
        decrease = start.objective - objective
        if type(method.solver).solve is not Solver.solve:
            # Damped enough, a step that a user's solver takes uphill would pass as rounding.
            is_uphill = (params - start.params) @ linearization.gradient > 0
            decrease = jnp.where(is_uphill & (decrease <= 0), jnp.nan, decrease)
        trial = Trial(search.mu, start.objective, decrease, predicted, search.trials, rounding)
        accepted = jnp.asarray(damping.accepts(trial))
        mu = damping.update(trial, accepted)
        checks.shaped("The damping's mu", mu, ())
        point = trees.where(accepted, _Point(params, loss, objective), search.point)
        return _Search(point, accepted, jnp.asarray(mu, objective.dtype), search.trials + 1)

    search = _Search(start, jnp.zeros((), bool), state.mu, jnp.zeros_like(state.steps))
    # Each test of a loop waits for a GPU, and the first one seldom says no.
    if not device.on_cpu() and not method.solver.has_long_trials:
        search = trees.where(goes_on(search), attempt(search), search)
    return lax.while_loop(goes_on, attempt, trees.varying_like(search, state))


def _proposals(
    problem: Problem,
    method: Method,
    linearization: Linearization,
    scale: Array | float,
    is_active: Array | None,
) -> Callable[[Array], tuple[Array, Array]]:
    """Returns the function from mu to the next parameters and the fall that the model predicts."""
    gradient = linearization.gradient
    geodesic = method.acceleration
    if geodesic is not None:
        linearization = acceleration.sharing_its_factor(linearization)
        linearized_along = acceleration.along(problem, method.solver, linearization)

    def solve(system: Linearization, added: Array) -> Array:
        change = method.solver.solve(system, added)
        checks.shaped("The solver's step", change, gradient.shape)
        return bounds.without_active(is_active, change)

    def propose(mu: Array) -> tuple[Array, Array]:
        added = mu * scale
        if is_active is not None:
            added += bounds.holding(is_active, linearization)
        system = method.solver.for_damping(linearization, added)
        change = solve(system, added)
        predicted = change @ (mu * scale * change - gradient) / 2
        params = linearization.params + change
        if is_active is not None:
            params = bounds.projected(problem, params)
            change = params - linearization.params
            predicted = -change @ (gradient + linearization.matvec(change) / 2)
        if geodesic is not None:
            bend = solve(linearized_along(system, change), added)
            is_small = jnp.sum(scale * bend**2) <= geodesic.limit**2 * jnp.sum(scale * change**2)
            params = jnp.where(is_small, bounds.corrected(problem, params, bend / 2), jnp.nan)
        return params, predicted

    return propose


def _is_held_back(change: Array, gradient: Array, diagonal: Array, damping: Array) -> Array:
    """Returns whether the damping shortened the step much, as a whole or in any parameter."""
    as_a_whole = jnp.sum(damping * change**2) > abs(gradient @ change) / 2
    return as_a_whole | jnp.any((diagonal > 0) & (100 * damping > diagonal))


def _checked(name: str, pair: Any, state: PyTree, *shapes: tuple[int, ...]) -> tuple[Any, PyTree]:
    """Checks the answer and the next state that a part's method returned."""
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise ValueError(f"{name} must return a pair: its answer, and its next state.")
    answer, next_state = pair
    checks.shaped(f"{name}'s answer", answer, *shapes)
    next_shapes = jax.tree.map(jnp.shape, next_state)
    first_shapes = jax.tree.map(jnp.shape, state)
    if next_shapes != first_shapes:
        raise ValueError(
            f"{name} gave a state of shapes {next_shapes}, but init gave {first_shapes}."
        )
    return answer, next_state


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
    method.check_parts()
    if not isinstance(problem.rows, Rows) or problem.rows.weights is None:
        raise ValueError("A problem's rows must be a jbrnn.lm.Rows(x, y, weights).")
    start = checks.as_numbers("params", params)
    return _minimize(problem, start, method, checks.whole_number("steps", steps))


@compiling.program()
def _minimize(problem: Problem, params: Array, method: Method, steps: Array) -> State:
    params = params.astype(checks.working_dtype(params, *jax.tree.leaves(problem.rows)))
    method = lax.stop_gradient(refused(method, "method"))
    constant_problem = lax.stop_gradient(problem)

    def advance(state: State) -> State:
        state, _ = step(constant_problem, state, method=method)
        return state

    first = init(constant_problem, lax.stop_gradient(params), method=method)
    last = loop.iterate(advance, first, steps)
    ending = jnp.where(last.status == Status.RUNNING, Status.EPOCH_LIMIT.value, last.status)
    minimum = implicit.minimum(problem, method.solver, last.params, ending)
    return last._replace(params=minimum, status=ending)
