"""A fit that returns to the host between slices of epochs, so it can be watched and stopped.

The slices are the same loop as `program.fit`'s, and give the same model. They need no callback,
which would keep the programs out of JAX's persistent cache.
"""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import loop, posterior, program
from jbrnn.brnn.model import Model
from jbrnn.brnn.plan import Plan
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.program import Job
from jbrnn.brnn.recipe import Iterate, Recipe
from jbrnn.brnn.start import Given, Warm
from jbrnn.core import compiling, trees
from jbrnn.core import progress as host
from jbrnn.core.progress import News, Progress
from jbrnn.core.status import Status

Course: TypeAlias = tuple[Iterate, Array]  # With its log. An ensemble's have a leading axis.


def run(job: Job, progress: Progress) -> Model:
    """The job's model: from one program, or from slices if it is watched."""
    host.check(progress)
    if not progress:
        return job.run()
    require_host(job)
    with host.listening(progress, job.limit) as listen:
        problem, recipe, course = begin(job.key, job.given, job.plan, job.limit)
        with host.interruption() as heard:
            course, cut = host.in_slices(
                lambda course, until: advance(problem, recipe, course, until, job.plan),
                course,
                job.limit,
                stops=lambda _, news: listen(news.done, news.merit) is True or heard.is_set(),
            )
            model = finish(problem, recipe, course, jax.device_put(np.bool_(cut)), job.plan)
            jax.block_until_ready(model)
    return dataclasses.replace(model, _members=job.plan.members, _layout=job.layout)


def require_host(job: Job) -> None:
    if compiling.traced(job.key, job.given):
        raise ValueError("progress is shown by the host, so it cannot run under jit, vmap or grad.")


@compiling.program(compiling.NETWORKS, "plan", "limit")
def begin(key: Array, given: Given, plan: Plan, limit: int) -> tuple[Problem, Recipe, Course]:
    def member(key: Array, warm: Warm | None) -> tuple[Problem, Recipe, Course]:
        problem, recipe, first = program.begin(key, given._replace(warm=warm), plan)
        return problem, recipe, (first, loop.empty_log(problem, first, limit))

    if plan.members == 1:
        return member(key, given.warm)
    starts = jax.random.split(key, plan.members), given.warm
    problem, recipe, _ = member(*trees.take(starts, 0))  # The members share them.
    return problem, recipe, jax.vmap(lambda *start: member(*start)[2])(*starts)


@compiling.program(compiling.NETWORKS, "plan")
def advance(
    problem: Problem, recipe: Recipe, course: Course, until: Array, plan: Plan
) -> tuple[Course, News]:
    """Also whether any member is still running, the most epochs, and the mean log evidence."""

    def member(now: Iterate, log: Array) -> tuple[Course, Array]:
        now, log = loop.advance(problem, recipe, now, log, until)
        return (now, log), loop.history(problem, now, log).log_evidence[-1]

    (now, log), evidence = plan.each_member(member, *course, data=problem.data)
    running = (now.status == Status.RUNNING).any()
    return (now, log), News(running, now.epochs.max(), evidence.mean())


@compiling.program(compiling.NETWORKS, "plan")
def finish(problem: Problem, recipe: Recipe, course: Course, cut: Array, plan: Plan) -> Model:
    def member(last: Iterate, log: Array) -> Model:
        model = posterior.conclude(problem, recipe, last, loop.history(problem, last, log))
        stopped = cut & (last.status == Status.RUNNING) & (model.status != Status.NUMERICAL_FAILURE)
        status = jnp.where(stopped, Status.INTERRUPTED.value, model.status)
        return dataclasses.replace(model, status=status)

    return plan.each_member(member, *course, data=problem.data)
