"""The loop that drives the phases on the device, from the first epoch to the last."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.brnn import phases
from jbrnn.brnn.model import History
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Point, Recipe, Search, Survey, Trial
from jbrnn.core import device, rows, trees
from jbrnn.core.status import Status

MOST_EPOCHS = 1_000_000  # The history has room for every epoch up to the limit.


def epoch(problem: Problem, recipe: Recipe, now: Iterate) -> tuple[Iterate, History]:
    """Runs the four phases once, and records the outcome."""
    survey = phases.linearize(problem, recipe, now)
    found = _search(problem, recipe, now, survey)
    after = phases.accept(problem, recipe, now, survey, found)
    loss = _validation_loss(problem, after.point)
    alphas = problem.spec.prior.by_name(after.point.alpha)
    return after if loss is None else recipe.validate(after, loss), History(
        objective=found.best.objective,
        rmse=problem.rmse(found.best.misfit),
        log_evidence=survey.log_evidence - problem.count * problem.log_unit(),
        alpha={name: jnp.exp(jnp.log(a).mean()) if a.ndim else a for name, a in alphas.items()},
        beta=after.point.noise.beta,
        gamma=after.gamma,
        mu=after.mu,
        trials=found.trials,
        validation=loss,
    )


def run(problem: Problem, recipe: Recipe, first: Iterate, limit: int) -> tuple[Iterate, History]:
    """Runs epochs until the fit stops or reaches the limit."""
    last, log = advance(problem, recipe, first, empty_log(problem, first, limit), limit)
    return last, history(problem, last, log)


def advance(
    problem: Problem, recipe: Recipe, now: Iterate, log: Array, until: Array | int
) -> tuple[Iterate, Array]:
    """Runs and logs epochs until the fit stops or has run `until` of them in all."""

    def going(carry: tuple[Iterate, Array]) -> Array:
        return (carry[0].status == Status.RUNNING) & (carry[0].epochs < until)

    def step(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        now, log = carry
        after, record = epoch(problem, recipe, now)
        row = jnp.hstack([value.astype(log.dtype) for value in jax.tree.leaves(record)])
        return after, lax.dynamic_update_index_in_dim(log, row, now.epochs, axis=0)

    return lax.while_loop(going, step, (now, log))


def empty_log(problem: Problem, first: Iterate, limit: int) -> Array:
    """One row of one array takes each epoch's record: a write for each field would be slow."""
    width = sum(math.prod(field.shape[1:]) for field in jax.tree.leaves(blank(problem, first)))
    return trees.varying_like(jnp.zeros((limit, width), first.mu.dtype), first)


def history(problem: Problem, last: Iterate, log: Array) -> History:
    """The log by field, with the last epoch repeated up to the limit."""
    fields, structure = jax.tree.flatten(blank(problem, last))
    log = log[jnp.minimum(jnp.arange(len(log), dtype=jnp.int32), last.epochs - 1)]
    columns = lax.split(log, [math.prod(field.shape[1:]) for field in fields], axis=1)
    pairs = zip(columns, fields, strict=True)
    return jax.tree.unflatten(
        structure, [a.reshape(len(a), *field.shape[1:]).astype(field.dtype) for a, field in pairs]
    )


def blank(problem: Problem, now: Iterate) -> History:
    """A history of no epochs."""
    plain = History.blank(list(problem.spec.prior.shapes), now.mu.dtype, (0,))
    by_output = jnp.zeros((0, *now.point.noise.beta.shape), now.mu.dtype)
    validation = None if problem.validation is None else plain.objective
    return dataclasses.replace(plain, rmse=by_output, beta=by_output, validation=validation)


def _validation_loss(problem: Problem, point: Point) -> Array | None:
    """Minus the mean log-likelihood of the validation rows, in y's units."""
    if problem.validation is None:
        return None
    spec, count = problem.spec, rows.count(problem.validation.weights, problem.validation.axis)
    loss = spec.misfit(point.theta, point.noise, problem.validation).loss
    return (
        loss - spec.likelihood.log_normalizer(point.noise.beta, count)
    ) / count + problem.log_unit()


def _search(problem: Problem, recipe: Recipe, now: Iterate, survey: Survey) -> Search:
    """Raises the damping until a step is accepted."""
    # Under vmap, fits that have stopped still pass through here. They must not prolong it.
    wanted = (now.status == Status.RUNNING) & phases.sound(survey)

    def going(search: Search) -> Array:
        return wanted & ~search.accepted & (search.mu <= recipe.mu_max) & (search.trials < 1000)

    def attempt(search: Search) -> Search:
        step = phases.propose(now, survey, search.mu)
        trial = phases.evaluate(problem, now, survey, search.mu, step)
        accepted, mu = recipe.judge(survey, search, trial)
        return Search(trees.where(accepted, trial, search.best), accepted, mu, search.trials + 1)

    theta, cuts = now.point.theta, now.point.noise.cuts
    here = Trial(theta, cuts, survey.curvature.misfit, survey.objective, jnp.zeros_like(now.mu))
    search = Search(here, jnp.zeros((), bool), now.mu, jnp.zeros_like(now.epochs))
    if not device.on_cpu():  # Each test of a loop waits for a GPU, and this one seldom says no.
        search = trees.where(going(search), attempt(search), search)
    return lax.while_loop(going, attempt, trees.varying_like(search, now))
