"""A fit that returns to the host between slices of epochs, so it can be watched and stopped.

The slices are the same loop as `program.fit`'s, and give the same model. They need no callback,
which would keep the programs out of JAX's persistent cache.
"""

import dataclasses
import functools
import time
from typing import Any, TypeAlias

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
from jbrnn.core import progress as host
from jbrnn.core import trees
from jbrnn.core.linalg import full_precision
from jbrnn.core.progress import Progress
from jbrnn.core.status import Status

_SECONDS = 0.1  # Slices double in length until they take this long.

Course: TypeAlias = tuple[Iterate, Array]  # With its log. An ensemble's have a leading axis.


def run(job: Job, progress: Progress) -> Model:
    """The job's model: from one program, or from slices if it is watched."""
    host.check(progress)
    if not progress:
        return job.run()
    require_host(job)
    with host.listening(progress, job.limit) as listen:
        problem, recipe, course = _begin(job.key, job.given, job.plan, job.limit)
        with host.interruption() as heard:
            done, length, running, stop = 0, 1, True, False
            while running and not stop and done < job.limit:
                began, until = time.monotonic(), np.int32(min(done + length, job.limit))
                course, news = _advance(problem, recipe, course, jax.device_put(until), job.plan)
                running, done, evidence = (value.item() for value in jax.device_get(news))
                length *= 2 if time.monotonic() - began < _SECONDS else 1
                stop = listen(done, evidence) is True or heard.is_set()
            cut = jax.device_put(np.bool_(done < job.limit))
            model = jax.block_until_ready(_finish(problem, recipe, course, cut, job.plan))
    return dataclasses.replace(model, _members=job.plan.members, _layout=job.layout)


def require_host(job: Job) -> None:
    # Under jit even constant arguments give traced results.
    leaves = jax.tree.leaves((job.given, jax.random.key_data(job.key)))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ValueError("progress is shown by the host, so it cannot run under jit, vmap or grad.")


@functools.partial(jax.jit, static_argnames=("plan", "limit"))
@full_precision
def _begin(key: Array, given: Given, plan: Plan, limit: int) -> tuple[Problem, Recipe, Course]:
    def member(key: Array, warm: Warm | None) -> tuple[Problem, Recipe, Course]:
        problem, recipe, first = program.begin(key, given._replace(warm=warm), plan)
        return problem, recipe, (first, loop.empty_log(problem, first, limit))

    if plan.members == 1:
        return member(key, given.warm)
    starts = jax.random.split(key, plan.members), given.warm
    problem, recipe, _ = member(*trees.take(starts, 0))  # The members share them.
    return problem, recipe, jax.vmap(lambda *start: member(*start)[2])(*starts)


@functools.partial(jax.jit, static_argnames="plan")
@full_precision
def _advance(
    problem: Problem, recipe: Recipe, course: Course, until: Array, plan: Plan
) -> tuple[Course, tuple[Array, Array, Array]]:
    """Also whether any member is still running, the most epochs, and the mean log evidence."""

    def member(now: Iterate, log: Array) -> tuple[Course, Array]:
        now, log = loop.advance(problem, recipe, now, log, until)
        return (now, log), loop.history(problem, now, log).log_evidence[-1]

    (now, log), evidence = _each(member, course, problem, plan)
    return (now, log), ((now.status == Status.RUNNING).any(), now.epochs.max(), evidence.mean())


@functools.partial(jax.jit, static_argnames="plan")
@full_precision
def _finish(problem: Problem, recipe: Recipe, course: Course, cut: Array, plan: Plan) -> Model:
    def member(last: Iterate, log: Array) -> Model:
        model = posterior.conclude(problem, recipe, last, loop.history(problem, last, log))
        stopped = cut & (last.status == Status.RUNNING) & (model.status != Status.NUMERICAL_FAILURE)
        status = jnp.where(stopped, Status.INTERRUPTED.value, model.status)
        return dataclasses.replace(model, status=status)

    return _each(member, course, problem, plan)


def _each(member: Any, course: Course, problem: Problem, plan: Plan) -> Any:
    x = problem.data.x
    return plan.each_member(member, *course, shape=x.shape, dtype=x.dtype)
