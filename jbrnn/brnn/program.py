"""A whole fit as one compiled program."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array, lax

from jbrnn.brnn import implicit, loop, posterior
from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.plan import Plan
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Recipe
from jbrnn.brnn.start import Given, Warm, start
from jbrnn.core import axes, checks, compiling, trees


class Job(NamedTuple):
    """A fit's arguments, checked and placed."""

    key: Array
    given: Given
    plan: Plan
    limit: int
    layout: Layout

    def run(self) -> Model:
        model = _compiled(self.key, self.given, self.plan, self.limit)
        return dataclasses.replace(model, _layout=self.layout)


def epoch_limit(epochs: int, name: str = "epochs") -> int:
    return checks.whole_number(name, epochs, most=loop.MOST_EPOCHS)


def begin(key: Array, given: Given, plan: Plan) -> tuple[Problem, Recipe, Iterate]:
    settings = trees.cast((given.recipe, given.warm), given.table.dtype)
    key, (recipe, warm) = axes.first((key, settings), given.table.axis)
    problem, first = start(key, given._replace(recipe=recipe, warm=warm), plan)
    return problem, recipe, first


def fit(key: Array, given: Given, plan: Plan, limit: int) -> Model:
    """Fits every member."""

    def member(key: Array, warm: Warm | None) -> Model:
        problem, recipe, first = begin(key, given._replace(warm=warm), plan)
        # Derivatives go round the loop, by way of the optimum that it finds.
        last, history = loop.run(*lax.stop_gradient((problem, recipe, first)), limit)
        return posterior.conclude(problem, recipe, implicit.tracking(problem, last), history)

    keys = jax.random.split(key, plan.members) if plan.members > 1 else key
    models = plan.each_member(member, keys, given.warm, data=given.table.rows())
    return dataclasses.replace(models, _members=plan.members)


_compiled = compiling.program(compiling.NETWORKS, "plan", "limit")(fit)
