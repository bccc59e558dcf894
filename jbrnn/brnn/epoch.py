"""One epoch: a Levenberg-Marquardt step on F, and then the evidence's update of alpha and beta."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.brnn import evidence
from jbrnn.brnn.model import History
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import cells, device, rows, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.lm.loop import Log


class Best(NamedTuple):
    """The epoch that predicts the validation rows best."""

    params: Array
    hyper: Hyperparameters
    loss: Array
    epochs: Array


class Iterate(NamedTuple):
    """All that one epoch hands to the next."""

    optimizer: lm.State
    hyper: Hyperparameters
    gamma: Array
    tied: Array | None  # Whether the entries of a group's alpha still share one value.
    best: Best | None
    log: Log

    @property
    def steps(self) -> Array:
        return self.optimizer.steps

    @property
    def status(self) -> Array:
        return self.optimizer.status

    @property
    def result(self) -> tuple[Array, Hyperparameters]:
        return (self.optimizer.params, self.hyper) if self.best is None else self.best[:2]


class _Still(lm.Solver):
    """For weights that were trained elsewhere."""

    def solve(self, linearization: lm.Linearization, damping: Array) -> Array:
        return jnp.zeros_like(linearization.params)


def epoch(problem: Problem, now: Iterate) -> Iterate:
    params, hyper, mackay = now.optimizer.params, now.hyper, problem.evidence
    linearization, inverse, estimates = evidence.laplace(problem.at(hyper), params, hyper.alpha)
    occam = mackay.occam_precision(problem, params, inverse.effective, hyper.occam)
    problem = problem.at(hyper := hyper._replace(occam=occam))
    linearization = dataclasses.replace(linearization, precision=jnp.asarray(problem.precision))
    warmup = (now.steps.astype(params.dtype) <= mackay.warmup) & (mackay.hold == 0)
    estimates = estimates._replace(warmup=warmup)
    method = problem.method if problem.trained is None else problem.method._replace(solver=_Still())
    state, info = lm.step(
        problem, now.optimizer, method=method, linearization=linearization, aux=estimates
    )
    tied, best, loss = now.tied, None, None
    if tied is not None:  # Freed any sooner, their alphas shut out inputs not yet put to use.
        freed = tied & (state.status == Status.CONVERGED)
        going_on = status.first([(info.accepted, Status.RUNNING)], otherwise=Status.STALLED)
        state, tied = state._replace(status=jnp.where(freed, going_on, state.status)), tied & ~freed
        if not isinstance(stopping := problem.method.stopping, evidence.Plateau):
            afresh = trees.where(freed, stopping.init(state.params), state.stopping)
            state = state._replace(stopping=afresh)
    hyper = mackay.update(problem, hyper, inverse, state, info, now.tied)
    if now.best is not None:
        loss = _validation_loss(problem.at(hyper), state.params)
        # Until the warm-up is over the noise level is a guess, so the latest epoch counts as best.
        better = (state.steps.astype(loss.dtype) <= mackay.warmup + 1) | (loss < now.best.loss)
        best = trees.where(better, Best(state.params, hyper, loss, state.steps), now.best)
        spent = (state.steps - best.epochs).astype(loss.dtype) >= mackay.patience
        stops = spent & (state.status == Status.RUNNING)
        state = state._replace(status=jnp.where(stops, Status.EARLY_STOP.value, state.status))
    gamma = jnp.where(jnp.isfinite(estimates.gamma), estimates.gamma, now.gamma)
    alphas = problem.partition.by_name(hyper.alpha)
    record = History(
        objective=info.objective,
        rmse=problem.rmse(info.loss),
        log_evidence=estimates.log_evidence - problem.count * problem.log_unit,
        alpha={name: jnp.exp(jnp.log(a).mean()) if a.ndim else a for name, a in alphas.items()},
        beta=hyper.beta,
        gamma=gamma,
        mu=state.mu,
        trials=info.trials,
        validation=loss,
    )
    return Iterate(state, hyper, gamma, tied, best, now.log.write(now.steps, record))


def _validation_loss(problem: Problem, params: Array) -> Array:
    """Minus the mean log-likelihood of the validation rows, in y's units."""
    held_out = problem.validation
    assert held_out is not None
    count = rows.count(held_out.weights, held_out.axis)
    counts = cells.counts(held_out) if problem.config.has_gaps else count
    normalizer = problem.config.likelihood.log_normalizer(problem.noise.beta, counts)
    normalizer -= jnp.sum(counts * jnp.log(problem.y_scaling.scale))

    def term(part: Rows) -> Array:
        f, noise = problem.outputs(params, part.x), problem.noise_at(params)
        return problem.whole(problem.loss_at(f, part, noise))

    loss = rows.total(term, held_out, chunk=device.chunk_rows(32))
    return (loss - normalizer) / count + problem.validation_log_slope
