"""Every fit is `begin`, `advance` and `finish`: as one program, or called in turn from the host.

A watched fit needs no callback, which would keep its programs out of any cache.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.brnn import fallback
from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.epoch import Iterate, epoch
from jbrnn.brnn.marginal.base import Marginal
from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.posterior import laplace
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.start import begin
from jbrnn.core import axes, blas, cache, compiling, derivatives, tuning
from jbrnn.core import progress as host
from jbrnn.core.compiling import Program
from jbrnn.core.progress import Progress, Report, Runner
from jbrnn.core.status import Status
from jbrnn.lm import implicit, loop

T = TypeVar("T")

_LOCAL = Runner()
_SMALL = 2**16  # Up to this many inputs in all, a fit's ends cost next to nothing to run.
_NO_DERIVATIVE_OF_HISTORY = (
    "A fit's history has no derivative. With Options(hold=True), the model's own rmse, gamma and "
    "log_evidence have those of the minimum."
)


@functools.cache
def compiled(part: Callable[..., T], tuned: tuning.Tuning = tuning.NETWORKS) -> Program[T]:
    return Program(part, tuned)


def run(arguments: Arguments, layout: Layout, progress: Progress, runner: Runner = _LOCAL) -> Model:
    host.check(progress)
    arguments = arguments.for_a_whole_fit()
    if runner is _LOCAL:
        model = blas.run(lambda: _run(arguments, progress, runner), arguments.width)
    else:
        model = _run(arguments, progress, runner)
    return dataclasses.replace(model, _layout=layout)


def _run(arguments: Arguments, progress: Progress, runner: Runner) -> Model:
    """From one program, or from three if the fit is watched or they are cached."""
    is_cached = cache.is_enabled() and runner is _LOCAL and not compiling.traced(arguments)
    if not (progress or runner.sliced or is_cached):
        return runner.fetch(runner.call(compiled(fit), arguments))
    host.require_untraced(arguments)
    is_small = is_cached and arguments.kernel is None and arguments.table.x.size <= _SMALL
    start, end = (compiled(a, tuning.ONCE) if is_small else compiled(a) for a in (begin, finish))
    with host.listening(progress, limit := arguments.config.epochs) as stops:
        if is_cached and (shapes := start.prepare(arguments)):
            compiled(advance).prepare(*shapes, np.int32(0))
            end.prepare(*shapes, np.False_)
        problem, first = runner.call(start, arguments)
        now = runner.resume(problem, first)
        now, cut = host.in_slices(
            compiled(advance), problem, now, limit, runner, stops, bool(progress)
        )
        model = runner.call(end, problem, now, jax.device_put(np.bool_(cut)))
        return jax.block_until_ready(runner.fetch(model))


def fit(arguments: Arguments) -> Model:
    """The whole fit. Derivatives go round the loop, by way of the minimum that it finds."""
    problem, first = begin(arguments)
    last, _ = advance(*lax.stop_gradient((problem, first)), problem.config.epochs)
    model = finish(problem, last, False, first)
    history = derivatives.undefined(model.history, model.log_evidence, _NO_DERIVATIVE_OF_HISTORY)
    return dataclasses.replace(model, history=history)


def advance(
    problem: Problem, now: Iterate, until: Array | int, *, exactly: bool = False
) -> tuple[Iterate, Report]:
    """Runs epochs until each member stops, or has run `until` of them in all.

    Kernel terms finish their round, which would take another factorization, unless it is `exactly`.
    """

    def kernel_round(problem: Marginal, now: Iterate) -> Iterate:
        problem, limit = problem.conditioned(now.hyper), until if exactly else problem.config.epochs
        due = jnp.minimum(now.hyper.kernel.due, limit)
        return problem.revised(loop.iterate(functools.partial(epoch, problem), now, due))

    def member(now: Iterate) -> tuple[Iterate, Array]:
        step: Callable[..., Iterate] = kernel_round if isinstance(problem, Marginal) else epoch
        now = loop.iterate(functools.partial(step, problem), now, until)
        return now, now.log.read(now.steps).log_evidence[-1]

    now, evidence = _each_member(member, problem, now)
    return now, Report((now.status == Status.RUNNING).any(), now.steps.max(), evidence.mean())


def finish(
    problem: Problem, last: Iterate, interrupted: Array | bool, first: Iterate | None = None
) -> Model:
    """Given the `first` iterate, the model has a minimum's derivatives in it and in the problem."""

    def member(last: Iterate, first: Iterate | None) -> Model:
        if isinstance(problem, Marginal):
            params, hyper = problem.result(last)
            own = problem.conditioned(hyper).at(hyper)
            return laplace.model(
                own, own.polished(params, hyper), hyper, last, interrupted, problem.rows
            )
        params, hyper = fallback.result(problem, last)
        if first is not None:
            hyper = jax.tree.map(functools.partial(_held, slope), first.hyper, hyper)
            hyper = hyper if problem.rows.noise is None else hyper._replace(beta=first.hyper.beta)
            params = implicit.minimum(problem.at(hyper), problem.method.solver, params, last.status)
            # Where `hold` is itself on the device, a fit that was not held cannot raise.
            params = _held(slope, params, lax.stop_gradient(params))
        return laplace.model(problem.at(hyper), params, hyper, last, interrupted, problem.rows)

    slope = jnp.where(problem.evidence.hold, 1, jnp.nan).astype(problem.count.dtype)
    models = _each_member(member, problem, last, first)
    return dataclasses.replace(models, _members=problem.config.members)


def _each_member(member: Callable[..., T], problem: Problem, *own: Iterate | None) -> T:
    if problem.config.members == 1:
        return member(*own)
    return axes.batch(member, *own, over=problem.config.workers, bytes_each=problem.working_bytes)


@jax.custom_jvp
def _held(slope: Array, first: Array, last: Array) -> Array:
    """Returns `last`, whose slope in `first` is 1 in a held fit, and otherwise NaN."""
    return last


_held.defjvps(None, lambda tangent, _, slope, *__: slope * tangent, None)
