"""Networks on several devices, or on a stream."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, driver, plan
from jbrnn.brnn import cross_validation as folding
from jbrnn.brnn.cross_validation import CrossValidation
from jbrnn.brnn.request import Arguments
from jbrnn.core import cells, checks
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data, Named, Table
from jbrnn.core.labels import Labels
from jbrnn.core.layout import Layout
from jbrnn.distributed import checkpoints, inspection
from jbrnn.distributed.processes import AXIS, Devices, Processes, explaining_lost_processes
from jbrnn.distributed.reading import Reader
from jbrnn.distributed.resuming import NetworkRunner, has_inducing_rows, identity
from jbrnn.distributed.runner import require_host
from jbrnn.distributed.shards import Copies
from jbrnn.distributed.sources import Piece, Source, Stream
from jbrnn.likelihoods.classes import Classes
from jbrnn.networks.network import row_format_of
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import device
from jbrnn.runtime import progress as host
from jbrnn.runtime.progress import Progress


@device.of_data
@explaining_lost_processes
def fit(
    key: Array,
    x: Data | Stream,
    y: Data | None = None,
    *,
    weights: Data | None = None,
    observed: Data | None = None,
    devices: Devices = None,
    over: str = "rows",
    checkpoint: checkpoints.Path = None,
    checkpoint_seconds: float = 60,
    progress: Progress = False,
    **settings: Any,
) -> Model:
    """`jbrnn.fit` on several devices and hosts, or on a stream. The model is the same.

    Args:
        x, y, weights: This host's rows, of any number: (n, p), (n,) or (n, outputs), and (n,). Or x
            is a `Stream` of all three.
        observed: As in `jbrnn.fit`, for arrays. If one host passes it, all do.
        devices: How many to use on each host, or which. The default is all.
        over: What the devices divide among them: the "rows", or an ensemble's "members". For
            members, every host passes all rows.
        checkpoint: A file to keep the fit's state in. If it exists, the fit goes on from it.
        checkpoint_seconds: How often to write it.
        key, progress, **settings: As in `jbrnn.fit`. Every host passes the same, `validation` too.

    Returns:
        A `Model`, on this host's first device.
    """
    require_host(key)
    processes = Processes.of(devices)
    checked, marked = processes.attempt(lambda: _pieces(Piece(x, y, weights), observed))
    runner = NetworkRunner(processes, checked, over, "members", checkpoint, checkpoint_seconds)
    sample, axis = runner.read(*processes.attempt(lambda: _expected(settings, progress)))
    # A fit goes on in the form that its checkpoint has.
    had_inducing_rows = has_inducing_rows(runner.checkpoint.saved_identity())
    settings["may_use_blocks"] = not (runner.source.streamed or had_inducing_rows)
    parsed, layout = processes.attempt(
        lambda: _parse(key, sample, axis, runner.workers, settings, marked is not None)
    )
    processes.require_same(lambda: _work(parsed))
    shapes = {"x": parsed.table.x.shape[1:], "y": parsed.table.y.shape[1:], "weights": ()}
    names = inspection.named(layout, sample)
    source = runner.source if marked is None else Source(*marked, targets=True)
    reader = Reader(source, runner.lengths, names, shapes, parsed.table.dtype)
    compared = checkpoint is not None or not processes.alone
    rows = runner.place(reader, processes.attempt(lambda: identity(parsed) if compared else {}))
    (runner.sliced,) = processes.anywhere(
        lambda: [bool(progress) or checkpoint is not None or runner.source.streamed]
    )
    found = driver.run(parsed._replace(table=Table(**rows)), layout, progress, runner)
    return jax.block_until_ready(found)


@device.of_data
@explaining_lost_processes
def cross_validate(
    key: Array,
    x: Data,
    y: Data,
    *,
    folds: int | Data = 10,
    devices: Devices = None,
    **settings: Any,
) -> CrossValidation:
    """`jbrnn.cross_validate` with the folds dealt out to devices. Every host passes all rows.

    Args:
        key, x, y, folds, **settings: As in `jbrnn.cross_validate`, with x of shape (n, p).
        devices: How many to use on each host, or which. The default is all.

    Returns:
        A `CrossValidation`, with scores of shape (folds,).
    """
    require_host(key)
    if isinstance(x, Stream):
        raise ValueError("Each device holds all rows while it fits its folds, so pass arrays.")
    copies = Copies(processes := Processes.of(devices))
    parsed, layout = processes.attempt(lambda: arguments.parse(key, x, y, **settings))
    split, names = processes.attempt(lambda: folding.checked(parsed, folds))
    rows = {"folds": (split.count, split.train, split.test)}
    processes.require_same(
        lambda: (
            identity(parsed)
            | _work(parsed)
            | rows
            | {"rows": checkpoints.digest((parsed.table, split))}
        )
    )
    found = copies.call(
        driver.compiled(folding.run), parsed, dataclasses.replace(split, workers=AXIS)
    )
    return folding.named(copies.whole(found), layout, names)


def _expected(settings: dict[str, Any], progress: Progress) -> tuple[Layout | None, bool]:
    """What the settings say of the rows. A misspelt one is refused before those are read."""
    host.check(progress)
    inspect.signature(arguments.parse).bind_partial(**settings)
    if "axis_name" in settings:
        raise ValueError("jbrnn.distributed makes its own axis. Pass axis_name to jbrnn.fit.")
    if settings.get("noise") is not None:
        raise ValueError("Known variances need one device, or jbrnn.fit with an axis_name.")
    if (start := settings.get("start")) is not None:
        members.count(start, "start")
        if row_format_of(start.mean_function) is not None:
            raise ValueError("Rows that are no table need one device, or fit's own axis_name.")
        return start.layout, start.classes is not None
    if not isinstance(likelihood := settings.get("likelihood"), Classes):
        return None, False
    return None if likelihood.labels is None else Layout(classes=Labels.of(likelihood.labels)), True


def _pieces(rows: Piece, observed: Data | None) -> tuple[Piece, Piece | None]:
    """The rows to check, and if y has several columns, those to fit, with NaN in empty cells."""
    if observed is None:
        return rows, None
    if isinstance(rows.x, Stream):
        raise ValueError(
            "A Stream has no `observed`. Give whole rows the weight 0, or pass arrays."
        )
    x, y, weights = rows.checked()
    seen = np.asarray(cells.mask(observed, y))
    checked = Piece(x, *cells.split(seen, y, weights)[:2])
    if seen.size == len(seen):
        return checked, None
    names, values = checks.column_names(y), np.where(seen, checks.as_numbers("y", y), np.nan)
    return checked, checked._replace(y=Named(values, names) if names else values)


def _parse(
    key: Array,
    sample: Piece,
    axis: Axis,
    workers: str | None,
    settings: dict[str, Any],
    has_gaps: bool,
) -> tuple[Arguments, Layout]:
    x, y, weights = sample
    if isinstance(x, np.ndarray) and settings.get("network") is not None:
        x = Named(x, ())  # The rows are read as a table, whatever the network does with integers.
    if has_gaps:  # A mask on the device is taken as it is, though it leaves nothing out.
        settings = settings | {"observed": jax.device_put(np.ones_like(np.asarray(y), bool))}
    parsed, layout = arguments.parse(key, x, y, weights=weights, axis_name=axis, **settings)
    if workers and parsed.spec.members == 1:
        raise ValueError('over="members" needs an ensemble. Pass members too.')
    held_out = parsed.validation and parsed.validation._replace(axis=None)
    spec = dataclasses.replace(parsed.spec, workers=workers)
    if workers:  # Each device has all rows for its own members, and so shares no blocks.
        parsed = plan.on_one_device(parsed)
    return parsed._replace(validation=held_out, spec=spec), layout


def _work(parsed: Arguments) -> dict[str, Any]:
    """What the hosts must agree on, but a fit that goes on from a checkpoint may change."""
    solver = parsed.method.solver
    mixed = solver.mixed_precision
    return {
        "epochs": parsed.spec.epochs,
        "use of observed": parsed.spec.has_gaps,
        "solver": type(solver).__name__,
        "mixed_precision": mixed,
        "acceleration": parsed.method.acceleration is not None,
    }
