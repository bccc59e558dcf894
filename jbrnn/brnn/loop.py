"""The loop that drives the phases on the device, from the raw rows to the last epoch."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.brnn import phases
from jbrnn.brnn.model import History, Layout
from jbrnn.brnn.problem import Problem, Spec, choose_form
from jbrnn.brnn.recipe import Iterate, Recipe, Search, Survey, Trial
from jbrnn.core import checks, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import pytree, static
from jbrnn.networks.network import Architecture

MOST_EPOCHS = 1_000_000  # The history has room for every epoch up to the limit.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the compiled program."""

    network: Architecture
    prior: str
    solver: str


@pytree
class State:
    """A fit in progress: a pytree that holds its data and settings, so `step` needs no more."""

    _problem: Problem
    _recipe: Recipe
    _now: Iterate
    _layout: Layout = static()

    @property
    def status(self) -> Array:
        """`Status.RUNNING` until the fit stops."""
        return self._now.status

    @property
    def epochs(self) -> Array:
        """How many epochs have run."""
        return self._now.epochs

    def __repr__(self) -> str:
        return f"State(epochs={self.epochs}, status={self.status})"


def start(key: Array, table: checks.Table, plan: Plan, recipe: Recipe) -> tuple[Problem, Iterate]:
    """Scales the data and draws the starting weights."""
    x, y, weights = raw = table.rows()
    x_scaling, y_scaling = recipe.scaling(x, weights), recipe.scaling(y, weights).invertible()
    data = Rows(
        rows.mask(x_scaling.apply(x), weights), rows.mask(y_scaling.apply(y), weights), weights
    )
    count = rows.count(weights)
    params = recipe.draw(plan.network, key, (x_scaling.scale > 0).astype(x.dtype), count)
    problem = Problem(
        spec=Spec.of(plan.network, plan.prior, params),
        data=data,
        count=count,
        x_scaling=x_scaling,
        y_scaling=y_scaling,
        form=choose_form(plan.solver, plan.network, params, data.x),
    )
    theta = ravel_pytree(params)[0]
    alpha, beta, mu, watch = recipe.begin(problem, theta)
    gamma, epochs = jnp.zeros_like(beta), jnp.zeros((), jnp.int32)
    status = checks.status_of(raw.x, raw.y, weights=raw.weights)
    first = Iterate(theta, alpha, beta, mu, gamma, epochs, status, watch)
    return problem, trees.varying_like(first, (first, data, recipe))


def epoch(problem: Problem, recipe: Recipe, now: Iterate) -> tuple[Iterate, History]:
    """Runs the four phases once, and records the outcome."""
    survey = phases.linearize(problem, recipe, now)
    found = _search(problem, recipe, now, survey)
    after = phases.accept(problem, recipe, now, survey, found)
    return after, History(
        objective=found.best.objective,
        rmse=problem.y_scaling.scale * jnp.sqrt(found.best.misfit.error / problem.count),
        log_evidence=problem.in_own_units(survey.log_evidence),
        alpha=problem.spec.prior.by_name(after.alpha),
        beta=after.beta,
        gamma=after.gamma,
        mu=after.mu,
        trials=found.trials,
    )


def run(problem: Problem, recipe: Recipe, first: Iterate, limit: int) -> tuple[Iterate, History]:
    """Runs epochs until the fit stops or reaches the limit."""
    # One row of one array takes each epoch's record, where a write for each field would be slow.
    blank, dtype = History.blank(problem.spec.prior.names, first.theta.dtype), first.theta.dtype
    fields, structure = jax.tree.flatten(blank)

    def going(carry: tuple[Iterate, Array]) -> Array:
        return (carry[0].status == Status.RUNNING) & (carry[0].epochs < limit)

    def advance(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        now, log = carry
        after, record = epoch(problem, recipe, now)
        row = jnp.stack([value.astype(dtype) for value in jax.tree.leaves(record)])
        return after, lax.dynamic_update_index_in_dim(log, row, now.epochs, axis=0)

    log = trees.varying_like(jnp.zeros((limit, len(fields)), dtype), first)
    last, log = lax.while_loop(going, advance, (first, log))
    log = log[jnp.minimum(jnp.arange(limit, dtype=jnp.int32), last.epochs - 1)]
    columns = [log[:, i].astype(field.dtype) for i, field in enumerate(fields)]
    return last, jax.tree.unflatten(structure, columns)


def _search(problem: Problem, recipe: Recipe, now: Iterate, survey: Survey) -> Search:
    """Raises the damping until a step is accepted."""
    # Under vmap, fits that have stopped still pass through here. They must not prolong it.
    wanted = (now.status == Status.RUNNING) & phases.sound(survey)

    def going(search: Search) -> Array:
        return wanted & ~search.accepted & (search.mu <= recipe.mu_max) & (search.trials < 1000)

    def attempt(search: Search) -> Search:
        delta = phases.propose(now, survey, search.mu)
        trial = phases.evaluate(problem, now, survey, search.mu, delta)
        accepted, mu = recipe.judge(survey, search, trial)
        return Search(trees.where(accepted, trial, search.best), accepted, mu, search.trials + 1)

    here = Trial(now.theta, survey.curvature.misfit, survey.objective, jnp.zeros_like(now.mu))
    search = Search(here, jnp.zeros((), bool), now.mu, jnp.zeros_like(now.epochs))
    return lax.while_loop(going, attempt, trees.varying_like(search, now))
