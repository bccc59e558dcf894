"""The one loop of every fit.

Each `step` is a round:

1. The scheme takes the likelihood's sites and factorizes V.
2. A network runs some epochs of Levenberg-Marquardt steps, with MacKay's updates.
3. The scheme evaluates the fit. That solves a linear mean in one step.
4. It updates the latent term's hyperparameters and the sites.

When the fit has stopped, one more round evaluates the final point and changes nothing. The
posterior comes from that evaluation, so the factorization and the score are each compiled once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import status, trees
from jbrnn.core.parts import TracedPart
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.inference import epoch
from jbrnn.inference.history import History
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.scheme import EPOCHS_PER_ROUND, Round, Scheme, Update
from jbrnn.inference.state import Best, Point, State
from jbrnn.inference.training import Training
from jbrnn.lm import iteration, loop
from jbrnn.lm.loop import Log


class Referee(TracedPart):
    """A policy's view of the rounds, by which it may end a fit at an earlier point."""

    def first_notes(self, training: Training, point: Point) -> PyTree:
        """Returns what it keeps before the first round."""
        return None

    def next_notes(
        self,
        notes: PyTree,
        training: Training,
        point: Point,
        evaluation: PyTree,
        update: Update,
        is_early: Array,
    ) -> PyTree:
        """Returns what it keeps after a round that has evaluated this point."""
        return notes

    def final_point(self, notes: PyTree, training: Training, point: Point) -> Point:
        """Returns the point at which the fit ends, if it has stopped at this one."""
        return point


class Setup(NamedTuple):
    """The parts of a fit. An ensemble's members share them."""

    training: Training
    rules: MacKay
    scheme: Scheme
    referee: Referee = Referee()


def first_state(setup: Setup, point: Point, epochs: int, first_precision: Array) -> State:
    """Returns the state at a point that has no state of the latent term yet.

    Args:
        epochs: How many the history can hold.
        first_precision: The penalty that the first damping is chosen for.
    """
    training = setup.training
    latent = setup.scheme.first_state(training, point.params, point.hyper.beta)
    point = point._replace(hyper=point.hyper._replace(latent=latent))
    optimizer = iteration.first_state(point.params, first_precision, training.method)
    zero = jnp.zeros_like(optimizer.mu)
    best = None
    if training.validation is not None:
        best = Best(point, zero + jnp.inf, optimizer.steps)
    entry = History(
        objective=zero,
        rmse=training.y_scaling.scale,
        log_evidence=zero,
        alpha=dict.fromkeys(training.partition.shapes, zero),
        beta=point.hyper.beta,
        gamma=zero,
        mu=zero,
        trials=optimizer.steps,
        validation=None if best is None else zero,
    )
    state = State(optimizer, point.hyper, zero, Log.like(entry, epochs), best=best)
    if latent is None:
        return state
    is_early = training.mean.has_network and setup.scheme.learns_kernels_first
    round_end = jnp.full((), 0 if is_early else _round_length(training), jnp.int32)
    return state._replace(round_end=round_end, notes=setup.referee.first_notes(training, point))


def run(
    setup: Setup, state: State, until: Array | int, *, limit: Array | int, concludes: Array | bool
) -> tuple[State, PyTree]:
    """Runs rounds until the fit has stopped, or has had `until` epochs in all.

    Args:
        limit: The epoch at which a round is cut short. Going on would take another factorization.
        concludes: Whether the final point is then evaluated.

    Returns:
        The state, and the last evaluation.
    """
    if state.round_end is None:  # There is one round, and nothing to evaluate.
        return step(setup, state, until, limit, jnp.zeros((), bool))

    def is_running(state: State) -> Array:
        # Under vmap the batch stops together, so that its last round is a branch of its own.
        return trees.in_any(loop.is_running(state, until))

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def next_round(state: State) -> tuple[State, PyTree, Array]:
        is_last = ~is_running(state)
        return *step(setup, state, until, limit, is_last), is_last

    def goes_on(carry: tuple[State, PyTree, Array]) -> Array:
        state, _, has_concluded = carry
        return is_running(state) | (concludes & ~has_concluded)

    _, no_evaluation, has_concluded = trees.zeros_like_result(next_round, state)
    first = state, no_evaluation, has_concluded
    state, evaluation, _ = lax.while_loop(goes_on, lambda carry: next_round(carry[0]), first)
    return state, evaluation


def step(
    setup: Setup, state: State, until: Array | int, limit: Array | int, is_last: Array
) -> tuple[State, PyTree]:
    """Runs one round, and returns the next state with the round's evaluation."""
    training = setup.training
    if state.round_end is None:
        whole_fit = setup.scheme.factorize(training, state.hyper)
        return _epochs(whole_fit, setup.rules, state, until), None
    is_running = loop.is_running(state, until)
    is_early = (state.round_end == 0) & ~is_last
    start = trees.where(is_last, final_point(setup, state), state.point)

    current = setup.scheme.factorize(training, start.hyper)
    moved = state.at(start)
    if training.mean.has_network:
        last_epoch = jnp.where(is_running, jnp.minimum(state.round_end, limit), 0)
        moved = _epochs(current, setup.rules, moved, last_epoch)
    evaluation, exact_step = current.evaluate(moved.point, is_early=is_early, is_last=is_last)
    if exact_step is not None:
        moved = epoch.exact(current, setup.rules, moved, exact_step)
    update = current.update(evaluation, moved.point, is_early=is_early, is_last=is_last)
    notes = setup.referee.next_notes(
        state.notes, training, moved.point, evaluation, update, is_early
    )
    moved = _after_update(training, moved, update, notes)
    return trees.where(is_running, moved, state), evaluation


def final_point(setup: Setup, state: State) -> Point:
    """Returns the point at which a fit ends, if it stops in this state."""
    if state.best is not None:
        point = state.best.point
    else:
        point = setup.referee.final_point(state.notes, setup.training, state.point)
    return setup.scheme.final_point(setup.training, point)


def _epochs(current: Round, rules: MacKay, state: State, until: Array | int) -> State:
    return loop.iterate(functools.partial(epoch.damped, current, rules), state, until)


def _after_update(training: Training, state: State, update: Update, notes: PyTree) -> State:
    """Ends the round, unless it was cut short. With a linear mean, settling ends the fit."""
    assert state.round_end is not None
    has_stalled = state.status == Status.STALLED  # Under the next kernel, a step may well succeed.
    is_complete = (state.status == Status.RUNNING) & (state.steps >= state.round_end)
    has_converged = update.has_settled & (not training.mean.has_network)
    optimizer = state.optimizer._replace(
        status=status.first([(has_converged, Status.CONVERGED)], otherwise=Status.RUNNING),
        mu=jnp.where(has_stalled, 1, state.optimizer.mu),
    )
    has_begun = (state.round_end > 0) | update.has_settled
    round_end = jnp.where(has_begun, state.steps + _round_length(training), 0)
    updated = state._replace(optimizer=optimizer, round_end=round_end, notes=notes)
    return trees.where(has_stalled | is_complete, updated.at(update.point), state)


def _round_length(training: Training) -> int:
    if training.mean.has_network:
        return EPOCHS_PER_ROUND
    return 1
