"""Clusters on several devices, or on a stream."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jbrnn.brnn.model import Layout
from jbrnn.core import checks, progress
from jbrnn.core.checks import Data
from jbrnn.core.linalg import full_precision
from jbrnn.core.progress import News
from jbrnn.distributed import checkpoints
from jbrnn.distributed.checkpoints import Checkpoint
from jbrnn.distributed.door import Door, Place, require_host
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.sources import Piece, Stream
from jbrnn.distributed.team import Devices, Team, told_of_losses
from jbrnn.xcm import Clusters, History, Options, fitting, program
from jbrnn.xcm.lloyd import Descent, Solution
from jbrnn.xcm.program import Course, Problem

_ANY: Any = 0
_BLANK = Course(Descent(Solution(_ANY, _ANY), *[_ANY] * 5), History(*[_ANY] * 6), _ANY, _ANY)


@told_of_losses
def cluster(
    key: Array,
    x: Data | Stream,
    k: int,
    *,
    weights: Data | None = None,
    centers: Data | None = None,
    options: Options = fitting.DEFAULTS,
    devices: Devices = None,
    over: str = "rows",
    checkpoint: checkpoints.Path = None,
    checkpoint_seconds: float = 60,
) -> Clusters:
    """`xcm.fit` on several devices and hosts, or on a stream. The labels are of this host's rows.

    Args:
        x, weights: This host's rows, of any number. Or x is a `Stream` of both.
        devices: How many to use on each host, or which. The default is all.
        over: What the devices divide among them: the "rows", or the search's "starts" and their
            descendants. For starts, every host passes all rows.
        checkpoint: A file to keep the fit's state in, once the search among minima is done. If it
            exists, the fit goes on from it.
        checkpoint_seconds: How often to write it.
    """
    require_host(key)
    team = Team.of(devices)
    key, k = team.attempt(lambda: (checks.key(key), checks.whole_number("k", k)))
    door = Door(team, Piece(x, None, weights), over=over, work="starts", targets=False)
    kept = team.attempt(lambda: Checkpoint(checkpoint, checkpoint_seconds, team))
    stand_in, axis = door.read()
    names, (few, _) = checks.column_names(stand_in.x), checks.points(stand_in.x, stand_in.weights)
    given, options = team.attempt(
        lambda: fitting.settings_for(few, axis, names, k, centers, options)
    )

    shapes, dtype = {"x": few.shape[1:], "weights": ()}, checks.working_dtype(few)
    identity = {
        "method": "clusters",
        "key": checkpoints.digest(key),
        "dtype": dtype.name,
        "k": k,
        "centers": checkpoints.digest(given),
        "options": checkpoints.numbers(options),
    }
    reader = Reader(door.source, door.lengths, Layout(names), shapes, dtype)
    place, rows = door.enter(reader, identity, kept)
    arguments = rows["x"], rows["weights"], rows["axis"], given, options
    if checkpoint is None:
        found = place.call(_fit, key, *arguments, k=k, workers=door.workers)
    else:
        problem = place.call(_pose, *arguments)
        course = kept.read(_BLANK) or place.call(_search, key, problem, k=k, workers=door.workers)
        found = place.call(_finish, problem, _descended(problem, course, place, kept))
    found = place.whole(found)
    labels = place.own_rows(found.labels, door.lengths[team.rank])
    return dataclasses.replace(found, labels=labels, columns=names)


def _descended(problem: Problem, course: Course, place: Place, checkpoint: Checkpoint) -> Course:
    def advance(course: Course, until: Array) -> tuple[Course, News]:
        course, news = place.call(_advance, problem, course, until)
        return course, place.whole(news)

    def stops(course: Course, news: News) -> bool:
        checkpoint.keep(lambda: place.whole(course))
        return False

    team, limit = checkpoint.team, int(jax.device_get(place.whole(problem.options).iterations))
    course, _ = progress.in_slices(advance, course, limit, stops, team.anywhere)
    team.attempt(lambda: checkpoint.keep(lambda: place.whole(course), now=True))
    return course


@full_precision
def _fit(key: Array, *arguments: Any, k: int, workers: str | None) -> Clusters:
    return program.run(key, *fitting.typed(*arguments), k=k, workers=workers)


@full_precision
def _pose(*arguments: Any) -> Problem:
    return program.pose(*fitting.typed(*arguments))


@full_precision
def _advance(problem: Problem, course: Course, until: Array) -> tuple[Course, News]:
    course = program.advance(problem, course, until)
    best, *_, done, steps = course.descent
    return course, News(~done & problem.options.lloyd, steps, best.inertia)


_search, _finish = full_precision(program.search), full_precision(program.finish)
