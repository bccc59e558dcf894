"""The compiled programs of `least_squares`: a whole fit, or its parts for one that is watched."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.core import axes, parts, rows, status, trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.linalg import triangles
from jbrnn.lm import implicit, iterative, loop, solvers
from jbrnn.lm.loop import Recording
from jbrnn.lsq import reweighting, sandwich, shortfall
from jbrnn.lsq.inverses import DenseInverse, Inverse
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.solution import History, Solution
from jbrnn.lsq.sparse_inverse import SparseInverse
from jbrnn.lsq.term import Term
from jbrnn.runtime import compiling, device, tuning
from jbrnn.runtime import progress as host
from jbrnn.runtime.progress import Progress, Report, Runner

_BLOCK = 2**13  # Entries of J, for the problems that a CPU takes together under `vmap`.
_SMALL_FALL = 0.01  # The share of the cost. After a step that gains less, the noise is updated.


class _State(NamedTuple):
    """The method's state, with what the fit keeps beside it.

    Attributes:
        fall: How far the last step lowered the cost.
        variances, rounds: Any that are learned, and how often they have been updated.
    """

    method: lm.State
    fall: Array
    variances: tuple[Array, ...] | None
    rounds: Array

    @property
    def status(self) -> Array:
        return self.method.status


def solve(problem: Sum, start: PyTree, method: lm.Method, steps: int) -> Solution:
    """Runs a fit as one program."""
    return _programs(problem).whole(problem, start, method, steps)


def watch(
    problem: Sum, start: PyTree, method: lm.Method, steps: int, progress: Progress
) -> Solution:
    """Runs a fit in slices, and tells `progress` the steps and the cost after each."""
    programs = _programs(problem)

    def describe(done: int, cost: float) -> tuple[int, str]:
        return done, f"step {done} of at most {steps}, cost {cost:.6g}"

    with host.listening(progress, steps, describe) as stops:
        problem, recording = programs.first(problem, start, method, steps)
        advance = functools.partial(programs.advance, problem, method)
        recording, is_early = host.in_slices(advance, recording, steps, Runner(), stops, True)
        ending = Status.INTERRUPTED if is_early else Status.EPOCH_LIMIT
        return programs.finish(problem, method, recording, ending.value)


def _whole(problem: Sum, start: PyTree, method: lm.Method, steps: int) -> Solution:
    problem = problem.with_footprints()
    params = lax.stop_gradient(ravel_pytree(start)[0])
    method = _settled(method, problem, params)

    def iterate(problem: Sum, params: Array, method: lm.Method) -> tuple[_State, History]:
        recording = _recording(problem, params, method, steps)
        last = loop.record(functools.partial(_step, problem, method), recording, steps)
        return last.state, last.records()

    blocked: Callable[..., tuple[_State, History]] = iterate
    if problem.split_axis is None:
        blocked = device.in_blocks(iterate, -(-_BLOCK // (problem.size(params) * len(params))))
    last, history = blocked(lax.stop_gradient(problem), params, method)
    return _solution(problem, method, last, history, Status.EPOCH_LIMIT)


def _first(problem: Sum, start: PyTree, method: lm.Method, steps: int) -> tuple[Sum, Recording]:
    problem = problem.with_footprints()
    params, _ = ravel_pytree(start)
    return problem, _recording(problem, params, _settled(method, problem, params), steps)


def _advance(
    problem: Sum, method: lm.Method, recording: Recording, until: Array
) -> tuple[Recording, Report]:
    method = _settled(method, problem, recording.state.method.params)
    recording = loop.record(functools.partial(_step, problem, method), recording, until)
    is_running = recording.state.status == Status.RUNNING
    return recording, Report(is_running, recording.count, recording.last.cost)


def _finish(problem: Sum, method: lm.Method, recording: Recording, ending: Array) -> Solution:
    method = _settled(method, problem, recording.state.method.params)
    return _solution(problem, method, recording.state, recording.records(), ending)


class _Programs(NamedTuple):
    whole: Callable[..., Solution]
    first: Callable[..., tuple[Sum, Recording]]
    advance: Callable[..., tuple[Recording, Report]]
    finish: Callable[..., Solution]

    @classmethod
    def tuned(cls, options: tuning.Tuning) -> "_Programs":
        return cls(
            whole=compiling.Program(_whole, options, static=["steps"]),
            first=compiling.Program(_first, options, static=["steps"]),
            advance=compiling.Program(_advance, options),
            finish=compiling.Program(_finish, options),
        )


_DENSE = _Programs.tuned(tuning.NETWORKS)
_SPARSE = _Programs.tuned(tuning.SCATTERS)


def _programs(problem: Sum) -> _Programs:
    return _DENSE if problem.sparsity is None else _SPARSE


def _recording(problem: Sum, params: Array, method: lm.Method, steps: int) -> Recording:
    first = lm.init(problem, params, method=method)
    variances = problem.variances if problem.learns_noise else None
    state = _State(first, jnp.zeros_like(first.mu), variances, first.steps)
    return Recording.of(state, History(first.mu, first.mu, first.steps), steps)


def _with_variances(problem: Sum, state: _State) -> Sum:
    if state.variances is None:
        return problem
    return problem.replace(variances=state.variances)


def _step(problem: Sum, method: lm.Method, state: _State) -> tuple[_State, History]:
    problem = _with_variances(problem, state)
    stepped, info = lm.step(problem, state.method, method=method)
    state = state._replace(method=stepped, fall=info.previous - info.objective)
    if problem.learns_noise:
        is_near = state.fall <= _SMALL_FALL * info.size
        is_due = is_near | (stepped.status == Status.CONVERGED)
        state = lax.cond(is_due, lambda: _reweighted(problem, method, state), lambda: state)
    return state, History(info.objective, stepped.mu, info.trials)


def _reweighted(problem: Sum, method: lm.Method, state: _State) -> _State:
    """Updates the variances. Unless they have settled, the method goes on with the new ones."""
    now = state.method
    inverse = _inverse(problem, method.solver, now.params)
    update = reweighting.update(problem, inverse, now.params, state.rounds)
    variances = axes.first(update.variances, problem.split_axis)
    has_settled = rows.every(update.has_settled, problem.split_axis)
    is_held_back = ~rows.every(~update.is_held_back, problem.split_axis)
    is_stalled = is_held_back & (now.status == Status.CONVERGED)
    ending = status.first([(is_stalled, Status.STALLED)], otherwise=now.status)
    settled = state._replace(method=now._replace(status=ending))
    fresh = lm.init(problem, now.params, method=method)
    resumed = fresh._replace(steps=now.steps, mu=jnp.minimum(now.mu, fresh.mu))
    return trees.where(
        has_settled, settled, _State(resumed, state.fall, variances, state.rounds + 1)
    )


def _solution(
    problem: Sum, method: lm.Method, last: _State, history: History, if_running: Status | Array
) -> Solution:
    problem = _with_variances(problem, last)
    state = last.method
    unravel = problem.functions[0].unravel
    params = implicit.minimum(problem, method.solver, state.params, state.status)
    failed = (state.status == Status.NUMERICAL_FAILURE) & (state.steps == 1)
    endings: list[status.Case] = [
        (failed, Status.BAD_START),
        (state.status == Status.RUNNING, if_running),
    ]
    errors = covariance = None
    if _has_inverse(problem, method.solver, params):
        inverse = _inverse(problem, method.solver, params)
        errors, covariance = _errors(problem, inverse, params)
        if not isinstance(method.solver, lm.QR):
            has_converged = state.status == Status.CONVERGED
            is_short = shortfall.is_short(problem, inverse, last.fall, has_converged)
            endings.append((is_short, Status.STALLED))
    elif not isinstance(method.solver, lm.Iterative):
        errors = jnp.inf + 0 * params
    residuals = [term.as_returned(params) for term in problem.row_sets]
    noise = None
    if problem.variances is not None:
        noise = problem.by_key(list(map(_noise, problem.row_sets, residuals)))
    return Solution(
        params=unravel(params),
        cost=problem.loss(params).value,
        status=status.first(endings, otherwise=state.status),
        steps=state.steps,
        history=history,
        stderr=None if errors is None else unravel(errors),
        covariance=covariance,
        residuals=problem.by_key(residuals),
        noise=noise,
    )


def _has_inverse(problem: Sum, solver: lm.Solver, params: Array) -> bool:
    """Returns whether the solver gives errors, and there are enough residuals for finite ones."""
    if isinstance(solver, lm.Iterative):
        return False
    least_residuals = len(params) + (problem.variances is None)
    return problem.sparsity is not None or problem.size(params) >= least_residuals


def _errors(problem: Sum, inverse: Inverse, params: Array) -> tuple[Array, Array | None]:
    """Returns the standard errors, and the covariance of any parameters without an index."""
    marginals = sandwich.marginals(problem, inverse, params)
    return marginals.variances**0.5, marginals.covariance if marginals.covariance.size else None


def _inverse(problem: Sum, solver: lm.Solver, params: Array) -> Inverse:
    if isinstance(solver, solvers.Sparse):
        return SparseInverse.at(problem, solver, params)
    return DenseInverse.at(problem, solver, params)


def _noise(term: Term, residuals: PyTree) -> PyTree:
    """Returns one function's variances in the structure of its residuals."""
    return jax.tree.unflatten(jax.tree.structure(residuals), term.noise())


def _settled(method: lm.Method, problem: Sum, params: Array) -> lm.Method:
    """Returns the method with the solver that will run, in the parameters' dtype."""
    n = problem.size(params)
    solver = solvers.Sparse() if problem.sparsity else _dense_solver(method.solver, n, params)
    if problem.learns_noise and isinstance(solver, lm.Iterative):
        raise ValueError(
            'noise="learn" needs a solver that gives errors, which the iterative one does not. '
            "Give the variances, or an index."
        )
    if problem.learns_noise and problem.sparsity is None and n <= len(params):
        raise ValueError(
            f'noise="learn" needs more residuals than parameters, not {n:,} for {len(params):,}. '
            "Give the variances, or add a prior as a further array of residuals."
        )
    return trees.cast(method._replace(solver=solver), params.dtype)


def _dense_solver(given: lm.Solver, n: int, params: Array) -> lm.Solver:
    """Settles "auto", and refuses what cannot fit."""
    m = len(params)
    is_auto = type(given) is lm.Solver
    if isinstance(given, lm.Iterative):
        size = iterative.working_size(m, given.rank, given.probes)
    else:
        size = 5 * n * (n + m) if given.takes_dual_form(n, m) else 8 * m**2
    if is_auto and size * params.dtype.itemsize > (device.memory() or jnp.inf):
        return _dense_solver(parts.as_arrays(lm.Iterative(), params.dtype), n, params)
    remedy = "Lower its rank." if isinstance(given, lm.Iterative) else 'Use solver="iterative".'
    what = f"{type(given).__name__}, for {n:,} residuals and {m:,} parameters,"
    device.require_memory(size * params.dtype.itemsize, what, remedy)
    return lm.QR() if is_auto and m <= triangles.MOST_UNROLLED else given
