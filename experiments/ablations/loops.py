"""The loop on the device against one on the host, and against one that copies its matrices.

The host's loop calls `step` and reads the status. The copying loop keeps everything in NumPy, and
sends each phase the rows and matrices that it needs, as a program does that only hands its linear
algebra to a GPU.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np

import jbrnn
from experiments import harness, speed
from experiments.ablations import variants
from jbrnn.brnn import arguments, loop, phases, posterior, program
from jbrnn.brnn.recipe import Search, Trial
from jbrnn.core.linalg import full_precision

draw = variants.drawing("loops")


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", ["twoinput", "year-1000", "year-5000", "wheat"])


def from_the_host(key, x, y, **settings) -> jbrnn.Model:
    state = jbrnn.brnn.init(key, x, y, **settings)
    while int(state.status) == jbrnn.Status.RUNNING:
        state, _ = jbrnn.brnn.step(state)
    return jbrnn.brnn.finish(state)


def _copying(function: Callable, **settings) -> Callable:
    compiled = jax.jit(full_precision(function), **settings)
    return lambda *given: jax.tree.map(np.array, jax.device_get(compiled(*given)))


_begin = _copying(program.begin, static_argnums=2)
_linearize, _propose, _evaluate, _accept = map(
    _copying, (phases.linearize, phases.propose, phases.evaluate, phases.accept)
)
_judge = _copying(lambda recipe, *given: recipe.judge(*given))
_conclude = _copying(lambda p, recipe, now: posterior.conclude(p, recipe, now, loop.blank(p, now)))


def with_copies(key, x, y, **settings) -> jbrnn.Model:
    job = arguments.job(key, x, y, **settings)
    problem, recipe, now = _begin(job.key, job.given, job.plan)
    while now.status == jbrnn.Status.RUNNING:
        survey, (theta, _, noise, _) = _linearize(problem, recipe, now), now.point
        here = Trial(theta, noise.cuts, survey.curvature.misfit, survey.objective, 0 * now.mu)
        search = Search(here, np.False_, now.mu, np.int32(0))
        while not search.accepted and search.mu <= recipe.mu_max:
            trial = _evaluate(problem, now, survey, search.mu, _propose(now, survey, search.mu))
            accepted, mu = _judge(recipe, survey, search, trial)
            search = Search(trial if accepted else here, accepted, mu, search.trials + 1)
        now = _accept(problem, recipe, now, survey, search)
    return _conclude(problem, recipe, now)


LOOPS = {"On the device": jbrnn.fit, "On the host": from_the_host, "With copies": with_copies}


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        case = speed.CASES[name]
        x, y = jax.device_put(run.table(case.table).first(case.rows)[:2])
        neurons = run.size(case.neurons, 4)
        calls = {
            a: functools.partial(f, run.key(), x, y, neurons=neurons) for a, f in LOOPS.items()
        }
        variants.per_epoch(run, name, calls)
