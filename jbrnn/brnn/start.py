"""From the raw rows to the first iterate: afresh, or where another model stopped."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.brnn.likelihoods.base import Noise
from jbrnn.brnn.likelihoods.classes import Classes
from jbrnn.brnn.model import Model
from jbrnn.brnn.plan import Plan
from jbrnn.brnn.priors import Prior
from jbrnn.brnn.problem import Problem, Spec, Units
from jbrnn.brnn.recipe import Iterate, Kept, Point, Recipe
from jbrnn.core import axes, checks, rows, status, trees
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, pytree, static


@pytree
class Warm:
    """What a fit takes over from a model. Nothing in it depends on that model's rows."""

    params: PyTree
    alpha: dict[str, Array]
    noise: Noise
    pull: Array
    units: Units
    prior: Prior = static()

    @classmethod
    def of(cls, model: Model) -> "Warm":
        return cls(
            params=model.params,
            alpha=model.alpha,
            noise=model._noise,
            pull=model._pull,
            units=Units(model.x_scaling, model.y_scaling),
            prior=model._prior,
        )

    def point(self, prior: Prior) -> Point:
        """Under another prior, a group's alpha is the geometric mean of its weights' old ones."""
        theta, alpha = ravel_pytree(self.params)[0], self.prior.flat(self.alpha)
        if prior != self.prior:
            logs = prior.totals(jnp.log(self.prior.precision(alpha) / 2))
            alpha = jnp.exp(logs / prior.totals(jnp.ones_like(theta)))
        return Point(theta, alpha, self.noise, self.pull)


class Given(NamedTuple):
    """All the numbers that a fit is given, apart from its key."""

    table: checks.Table
    recipe: Recipe
    validation: checks.Table | None = None
    warm: Warm | None = None


def start(key: Array, given: Given, plan: Plan) -> tuple[Problem, Iterate]:
    """Scales the data and finds the starting point."""
    raw, recipe, warm, likelihood = given.table.rows(), given.recipe, given.warm, plan.likelihood
    fault, validation = _fault(raw, plan), None
    raw = raw._replace(weights=rows.mask(raw.weights, raw.weights))  # So that 0 has no derivative.
    solver = plan.cost(raw).solver
    raw = rows.gather(raw) if solver == "dual" else raw
    units = Units(
        recipe.scaling(raw.x, raw.weights, raw.axis), likelihood.scaling(recipe.scaling, raw)
    )
    if warm is not None:  # An input that was constant has no units yet.
        units = Units(trees.where(warm.units.x.scale > 0, warm.units.x, units.x), warm.units.y)
    data = units.apply(raw, likelihood)
    if given.validation is not None:
        held_out = trees.cast(given.validation.rows(), raw.x.dtype)
        validation = units.apply(held_out, likelihood)
        fault = jnp.where(fault == Status.RUNNING, _fault(held_out, plan), fault)
    count, varying = rows.count(data.weights, data.axis), (units.x.scale > 0).astype(raw.x.dtype)
    drawn = recipe.draw(plan.network, key, varying, lax.stop_gradient(count))
    prior, (theta, unravel) = (
        Prior.of(plan.prior, plan.network, drawn, len(varying)),
        ravel_pytree(drawn),
    )
    problem = Problem(
        spec=Spec(plan.network, likelihood, prior, unravel),
        data=data,
        validation=validation,
        count=count,
        units=units,
        form=plan.form(solver, drawn, prior, data.x),
    )
    noise = likelihood.start(data)
    alpha, beta, mu, watch = recipe.begin(problem, theta, noise)
    point = Point(theta, alpha, noise._replace(beta=beta), jnp.zeros_like(theta))
    point = point if warm is None else warm.point(prior)
    zero, epochs = jnp.zeros_like(mu), jnp.zeros((), jnp.int32)
    kept = None if validation is None else Kept(point, zero + jnp.inf, epochs)
    tied = jnp.ones((), bool) if prior.by_input and warm is None else None
    first = Iterate(point, kept, mu, zero, epochs, fault, watch, tied)
    return problem, axes.varying_like(first, (first, data, validation, recipe), given.table.axis)


def _fault(raw: Rows, plan: Plan) -> Array:
    fault = checks.status_of(raw.x, raw.y, weights=raw.weights, axis=raw.axis)
    if not isinstance(plan.likelihood, Classes):
        return fault
    unknown = ~rows.every((raw.weights == 0) | (raw.y >= 0), raw.axis)
    return status.first([(fault != Status.RUNNING, fault), (unknown, Status.BAD_LABELS)], fault)
