"""One epoch: a step on the mean function's weights, and what follows from it.

A network takes a Levenberg-Marquardt step on F = loss + w'A w / 2, and then MacKay's updates move
alpha and beta. Beside a latent term, beta waits for the end of the round.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import rows, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.inference import laplace, mackay
from jbrnn.inference.history import History
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.plateau import Plateau
from jbrnn.inference.scheme import Round
from jbrnn.inference.state import Best, Point, State
from jbrnn.inference.training import Training
from jbrnn.lm import iteration
from jbrnn.runtime import device


class _Still(lm.Solver):
    """The solver for weights that were trained elsewhere."""

    def solve(self, linearization: lm.Linearization, damping: Array) -> Array:
        return jnp.zeros_like(linearization.params)


def damped(current: Round, rules: MacKay, state: State) -> State:
    """Runs an epoch with a Levenberg-Marquardt step."""
    training = current.training
    linearization, inverse, estimates = current.approximate(state.point)
    occam = rules.occam_precision(training, state.point, inverse.effective)
    hyper = state.hyper._replace(occam=occam)
    precision = training.precision(hyper)
    method = training.method
    if training.mean.trained is not None:
        method = method._replace(solver=_Still())
    optimizer, info = lm.step(
        current.problem(training.mean, hyper.beta).replace(precision=precision),
        state.optimizer,
        method=method,
        linearization=dataclasses.replace(linearization, precision=precision),
        aux=estimates._replace(warmup=_is_warming_up(training, rules, state)),
    )
    optimizer, is_tied = _untied(training, optimizer, info, state.is_tied)

    point = Point(optimizer.params, hyper)
    may_move = rules.may_move(training, optimizer)
    alpha = rules.next_alpha(training, point, inverse.effective, state.is_tied)
    hyper = hyper._replace(alpha=jnp.where(may_move, alpha, hyper.alpha))
    if state.round_end is None:
        gamma = laplace.gamma_by_beta(training, inverse)
        largest = rules.largest_beta(training)
        beta = mackay.next_beta(training, hyper.beta, info.loss.aux, gamma, largest)
        hyper = hyper._replace(beta=jnp.where(may_move, beta, hyper.beta))
    moved = state._replace(optimizer=optimizer, hyper=hyper, is_tied=is_tied)
    return _recorded(current, rules, moved, info)


def exact(current: Round, rules: MacKay, state: State, info: lm.Info) -> State:
    """Counts the step that has solved a linear mean as an epoch."""
    training = current.training
    estimates = info.aux._replace(warmup=_is_warming_up(training, rules, state))
    info = info._replace(steps=state.steps, aux=estimates)
    optimizer = iteration.concluded(state.optimizer, training.method.stopping, info, info.accepted)
    optimizer = optimizer._replace(params=jnp.where(info.accepted, info.params, state.point.params))
    return _recorded(current, rules, state._replace(optimizer=optimizer), info)


def _is_warming_up(training: Training, rules: MacKay, state: State) -> Array:
    return (state.steps.astype(state.gamma.dtype) <= rules.warmup) & ~training.is_held


def _untied(
    training: Training, optimizer: lm.State, info: lm.Info, is_tied: Array | None
) -> tuple[lm.State, Array | None]:
    """Frees the entries of each group's alpha at the first stop, and goes on.

    Freed any sooner, they would shut out inputs that have not yet been put to use.
    """
    if is_tied is None:
        return optimizer, None
    is_freed = is_tied & (optimizer.status == Status.CONVERGED)
    going_on = status.first([(info.accepted, Status.RUNNING)], otherwise=Status.STALLED)
    optimizer = optimizer._replace(status=jnp.where(is_freed, going_on, optimizer.status))
    stopping = training.method.stopping
    if not isinstance(stopping, Plateau):  # That one starts afresh by itself.
        restarted = trees.where(is_freed, stopping.init(optimizer.params), optimizer.stopping)
        optimizer = optimizer._replace(stopping=restarted)
    return optimizer, is_tied & ~is_freed


def _recorded(current: Round, rules: MacKay, state: State, info: lm.Info) -> State:
    """Validates the state after a step, and writes its entry in the history."""
    training = current.training
    validation_loss = None
    if state.best is not None:
        validation_loss = _validation_loss(current, state.point)
        state = _with_best(rules, state, state.best, validation_loss)
    gamma = jnp.where(jnp.isfinite(info.aux.gamma), info.aux.gamma, state.gamma)
    alphas = training.partition.by_name(state.hyper.alpha)
    entry = History(
        objective=info.objective,
        rmse=training.rmse(info.loss.aux),
        log_evidence=training.in_units_of_y(info.aux.log_evidence),
        alpha=jax.tree.map(_geometric_mean, alphas),
        beta=state.hyper.beta,
        gamma=gamma,
        mu=state.optimizer.mu,
        trials=info.trials,
        validation=validation_loss,
    )
    return state._replace(gamma=gamma, log=state.log.write(info.steps, entry))


def _with_best(rules: MacKay, state: State, best: Best, loss: Array) -> State:
    """Keeps the best epoch so far, and stops once that is too long ago."""
    # Until the warm-up is over the noise level is a guess, so the latest epoch counts as best.
    is_better = (state.steps.astype(loss.dtype) <= rules.warmup + 1) | (loss < best.loss)
    best = trees.where(is_better, Best(state.point, loss, state.steps), best)
    is_spent = (state.steps - best.epochs).astype(loss.dtype) >= rules.patience
    ending = status.or_else(state.status, is_spent, Status.EARLY_STOP)
    return state._replace(optimizer=state.optimizer._replace(status=ending), best=best)


def _validation_loss(current: Round, point: Point) -> Array:
    """Returns minus the mean log-likelihood of the validation rows, in y's units."""
    training = current.training
    observations = training.observations
    held_out = training.validation
    assert held_out is not None
    noise = training.noise_at(point)

    def term(part: Rows) -> Array:
        loss = observations.loss(current.outputs(point.params, part.x), part, noise)
        return observations.whole_loss(loss, noise.beta)

    counts = observations.counts(held_out)
    normalizer = training.likelihood.log_normalizer(noise.beta, counts)
    normalizer -= jnp.sum(counts * jnp.log(training.y_scaling.scale))
    loss = rows.total(term, held_out, chunk=device.chunk_rows(32))
    count = rows.count(held_out.weights, held_out.axis)
    return (loss - normalizer) / count + training.validation_log_jacobian


def _geometric_mean(alpha: Array) -> Array:
    if alpha.ndim:
        return jnp.exp(jnp.log(alpha).mean())
    return alpha
