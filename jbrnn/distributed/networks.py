"""Networks on several devices, or on a stream."""

import contextlib
import dataclasses
import functools
import inspect
import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, model, program, slices
from jbrnn.brnn.folds import CrossValidation, Folded
from jbrnn.brnn.folds import run as run_folds
from jbrnn.brnn.likelihoods.classes import Classes
from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.program import Job
from jbrnn.core import progress as host
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data, Table
from jbrnn.core.labels import Labels
from jbrnn.core.linalg import full_precision
from jbrnn.core.progress import News, Progress
from jbrnn.distributed import checkpoints, survey
from jbrnn.distributed.checkpoints import Checkpoint
from jbrnn.distributed.door import Door, Place, require_host
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.shards import Copies
from jbrnn.distributed.sources import Piece, Stream
from jbrnn.distributed.team import AXIS, Devices, Team, told_of_losses
from jbrnn.networks.network import Architecture
from jbrnn.storage import code

_fit = full_precision(program.fit)


@told_of_losses
def fit(
    key: Array,
    x: Data | Stream,
    y: Data | None = None,
    *,
    weights: Data | None = None,
    devices: Devices = None,
    over: str = "rows",
    checkpoint: checkpoints.Path = None,
    checkpoint_seconds: float = 60,
    progress: Progress = False,
    **settings: Any,
) -> Model:
    """`jbrnn.fit` on several devices and hosts, or on a stream. The model is the same.

    Args:
        x, y, weights: This host's rows, of any number. Or x is a `Stream` of all three.
        devices: How many to use on each host, or which. The default is all.
        over: What the devices divide among them: the "rows", or an ensemble's "members". For
            members, every host passes all rows.
        checkpoint: A file to keep the fit's state in. If it exists, the fit goes on from it.
        checkpoint_seconds: How often to write it.
        progress, **settings: As in `jbrnn.fit`. Every host passes the same, `validation` too.
    """
    require_host(key)
    team = Team.of(devices)
    door = Door(team, Piece(x, y, weights), over=over, work="members", targets=True)
    kept = team.attempt(lambda: Checkpoint(checkpoint, checkpoint_seconds, team))
    layout, classed = team.attempt(lambda: _expected(settings, progress))
    stand_in, axis = door.read(layout, classed=classed)
    job = team.attempt(lambda: _job(key, stand_in, axis, door.workers, settings))
    team.require_same(lambda: _work(job))

    table = job.given.table
    shapes = {"x": table.x.shape[1:], "y": table.y.shape[1:], "weights": ()}
    reader = Reader(
        door.source, door.lengths, survey.named(job.layout, stand_in), shapes, table.dtype
    )
    place, rows = door.enter(reader, _identity(job), kept)
    if checkpoint is not None and code.own(job.plan.network):
        kept.identity["code"] = jax.device_get(_outputs(table, job.plan.network)).tolist()
    job = job._replace(given=job.given._replace(table=Table(**rows)))
    (watched,) = team.anywhere(lambda: [bool(progress)])
    if watched or checkpoint is not None or door.source.streamed:
        found = _in_slices(job, place, kept, progress)
    else:
        found = place.call(_fit, job.key, job.given, plan=job.plan, limit=job.limit)
    found = jax.block_until_ready(place.whole(found))
    return dataclasses.replace(found, _members=job.plan.members, _layout=job.layout)


@told_of_losses
def cross_validate(
    key: Array,
    x: Data,
    y: Data,
    *,
    folds: int | Data = 10,
    devices: Devices = None,
    **settings: Any,
) -> CrossValidation:
    """`jbrnn.cross_validate` with the folds dealt out to devices. Every host passes all rows."""
    require_host(key)
    if isinstance(x, Stream):
        raise ValueError("Each device holds all rows while it fits its folds, so pass arrays.")
    place = Copies(Team.of(devices))
    folded = place.team.attempt(lambda: Folded.of(arguments.job(key, x, y, **settings), folds))
    job, assigned, shape, _ = folded
    work = _work(job) | {"folds": shape}
    place.team.require_same(
        lambda: _identity(job) | work | {"rows": checkpoints.digest((job.given.table, assigned))}
    )
    static = {"plan": job.plan, "limit": job.limit, "shape": shape, "workers": AXIS}
    return folded.named(place.whole(place.call(run_folds, job.key, job.given, assigned, **static)))


def _expected(settings: dict[str, Any], progress: Progress) -> tuple[Layout | None, bool]:
    """What the settings say of the rows. A misspelt one is refused before those are read."""
    host.check(progress)
    inspect.signature(arguments.job).bind_partial(**settings)
    if "axis_name" in settings:
        raise ValueError("jbrnn.distributed makes its own axis. Pass axis_name to jbrnn.fit.")
    if (start := settings.get("start")) is not None:
        model.members(start, "start")
        return start._layout, start.classes is not None
    if not isinstance(likelihood := settings.get("likelihood"), Classes):
        return None, False
    return None if likelihood.labels is None else Layout(classes=Labels.of(likelihood.labels)), True


def _job(
    key: Array, stand_in: Piece, axis: Axis, workers: str | None, settings: dict[str, Any]
) -> Job:
    x, y, weights = stand_in
    job = arguments.job(key, x, y, weights=weights, axis_name=axis, **settings)
    if workers and job.plan.members == 1:
        raise ValueError('over="members" needs an ensemble. Pass members too.')
    held_out = job.given.validation and job.given.validation._replace(axis=None)
    plan = dataclasses.replace(job.plan, workers=workers)
    return job._replace(given=job.given._replace(validation=held_out), plan=plan)


def _work(job: Job) -> dict[str, Any]:
    """What the hosts must agree on, but a fit that goes on from a checkpoint may change."""
    return {"epochs": job.limit, "solver": job.plan.solver, "mixed_precision": job.plan.mixed}


def _identity(job: Job) -> dict[str, Any]:
    """What decides a fit's course, besides its rows."""
    plan, given = job.plan, job.given
    groups = getattr(plan.prior, "names", None) or getattr(plan.prior, "shapes", [plan.prior])
    return {
        "method": "network",
        "key": checkpoints.digest(job.key),
        "dtype": given.table.dtype.name,
        "network": str(plan.network),
        "likelihood": str(plan.likelihood),
        "prior": list(groups),
        "members": plan.members,
        "options": checkpoints.numbers(given.recipe),
        "validation": checkpoints.digest(given.validation),
        "start": checkpoints.digest(given.warm),
    }


@functools.partial(jax.jit, static_argnames="network")
@full_precision
def _outputs(table: Table, network: Architecture) -> Array:
    """For four fixed rows, at fixed weights."""

    def fixed(*shape: int) -> Array:
        return jnp.sin(jnp.arange(1, math.prod(shape) + 1, dtype=table.dtype)).reshape(shape) / 2

    params = jax.eval_shape(network.init, jax.random.key(0), fixed(table.inputs))
    rows = fixed(4, table.inputs) / math.sqrt(table.inputs)
    return network.apply(jax.tree.map(lambda a: fixed(*a.shape), params), rows)


def _in_slices(job: Job, place: Place, checkpoint: Checkpoint, progress: Progress) -> Model:
    team, plan = checkpoint.team, job.plan
    problem, recipe, course = place.call(
        slices.begin, job.key, job.given, plan=plan, limit=job.limit
    )
    course = _resumed(course, checkpoint, job.limit)

    def advance(course: slices.Course, until: Array) -> tuple[slices.Course, News]:
        course, news = place.call(slices.advance, problem, recipe, course, until, plan=plan)
        return course, place.whole(news)

    def state(course: slices.Course) -> dict[str, Any]:
        now, log = jax.device_get(place.whole(course))
        return {"now": now, "log": log[..., : now.epochs.max(), :]}

    def stops(course: slices.Course, news: News) -> bool:
        checkpoint.keep(lambda: state(course))
        return listen(news.done, news.merit) is True or heard.is_set()

    with contextlib.ExitStack() as watching:
        listen = watching.enter_context(host.listening(progress or (lambda *_: None), job.limit))
        heard = watching.enter_context(host.interruption()) if progress else threading.Event()
        course, cut = host.in_slices(advance, course, job.limit, stops, team.anywhere)
        team.attempt(lambda: checkpoint.keep(lambda: state(course), now=True))
        found = place.call(slices.finish, problem, recipe, course, np.bool_(cut), plan=plan)
        return jax.block_until_ready(found)


def _resumed(first: slices.Course, checkpoint: Checkpoint, limit: int) -> slices.Course:
    saved: Any = checkpoint.read({"now": first[0], "log": first[1]})
    if saved is None:
        return first
    now, log = saved["now"], saved["log"]
    if jax.tree.map(np.shape, now) != jax.tree.map(np.shape, first[0]):
        raise ValueError(f"{checkpoint.path} is the checkpoint of a network of other shapes.")
    if (left := limit - log.shape[-2]) < 0:
        raise ValueError(
            f"{checkpoint.path} is at epoch {log.shape[-2]}, past the {limit} allowed."
        )
    return jax.device_put((now, np.pad(log, [*[(0, 0)] * (log.ndim - 2), (0, left), (0, 0)])))
