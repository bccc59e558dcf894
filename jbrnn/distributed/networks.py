"""The entry points for `jbrnn.fit` and `jbrnn.cross_validate` on several devices or a stream."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, cross_validation, driver, plan
from jbrnn.brnn.cross_validation import CrossValidation
from jbrnn.brnn.request import Arguments
from jbrnn.core import cells, checks
from jbrnn.core.checks import Data, Named, Table
from jbrnn.core.labels import Labels
from jbrnn.core.layout import Layout
from jbrnn.distributed import checkpoints
from jbrnn.distributed.network_checkpoints import NetworkRunner, has_inducing_rows, identity
from jbrnn.distributed.processes import AXIS, Devices, Processes, explaining_lost_processes
from jbrnn.distributed.reader import Reader
from jbrnn.distributed.row_summaries import Expectations
from jbrnn.distributed.runner import require_host
from jbrnn.distributed.shards import DeviceGroup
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
    """Runs `jbrnn.fit` on several devices and hosts, or on a stream. The model is the same.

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
    rows, rows_with_gaps = processes.attempt(lambda: _apply_mask(Piece(x, y, weights), observed))
    has_gaps = rows_with_gaps is not None
    runner = NetworkRunner(processes, rows, over, checkpoint, checkpoint_seconds)
    expected = processes.attempt(lambda: _expectations(settings, progress))
    representative = runner.check_rows(expected)

    # A fit goes on in the form that its checkpoint has.
    had_inducing_rows = has_inducing_rows(runner.checkpoint.saved_identity())
    settings["may_use_blocks"] = not (runner.source.is_stream or had_inducing_rows)
    parsed, layout = processes.attempt(
        lambda: _parse(key, representative, runner, settings, has_gaps=has_gaps)
    )
    processes.require_same(lambda: _changeable_settings(parsed))

    source = runner.source
    if rows_with_gaps is not None:
        source = Source(rows_with_gaps, has_targets=True)
    table = parsed.table
    shapes = {"x": table.x.shape[1:], "y": table.y.shape[1:], "weights": ()}
    reader = Reader(source, runner.lengths, representative.naming(layout), shapes, table.dtype)
    fit_identity = {}
    if checkpoint is not None or not processes.is_alone:
        fit_identity = processes.attempt(lambda: identity(parsed))
    placed = parsed._replace(table=Table(**runner.place_rows(reader, fit_identity)))

    needs_slices = bool(progress) or checkpoint is not None or runner.source.is_stream
    (runner.sliced,) = processes.anywhere(lambda: [needs_slices])
    return jax.block_until_ready(driver.run(placed, layout, progress, runner))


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
    """Runs `jbrnn.cross_validate` with the folds dealt out to devices. Each host passes all rows.

    Args:
        key, x, y, folds, **settings: As in `jbrnn.cross_validate`, with x of shape (n, p).
        devices: How many to use on each host, or which. The default is all.

    Returns:
        A `CrossValidation`, with scores of shape (folds,).
    """
    require_host(key)
    if isinstance(x, Stream):
        raise ValueError("Each device holds all rows while it fits its folds, so pass arrays.")
    processes = Processes.of(devices)
    parsed, layout = processes.attempt(lambda: arguments.parse(key, x, y, **settings))
    split, names = processes.attempt(lambda: cross_validation.checked(parsed, folds))

    def describe_call() -> dict[str, Any]:
        return {
            **identity(parsed),
            **_changeable_settings(parsed),
            "folds": (split.count, split.train, split.test),
            "rows": checkpoints.hash_of_arrays((parsed.table, split)),
        }

    processes.require_same(describe_call)
    group = DeviceGroup(processes)
    dealt_out = dataclasses.replace(split, workers=AXIS)
    results = group.call(driver.compiled(cross_validation.run), parsed, dealt_out)
    return cross_validation.named(group.fetch(results), layout, names)


def _expectations(settings: dict[str, Any], progress: Progress) -> Expectations:
    """Returns what the settings say of the rows. A misspelt one is refused before any is read."""
    host.check(progress)
    inspect.signature(arguments.parse).bind_partial(**settings)
    if "axis_name" in settings:
        raise ValueError("jbrnn.distributed makes its own axis. Pass axis_name to jbrnn.fit.")
    if settings.get("noise") is not None:
        raise ValueError("Known variances need one device, or jbrnn.fit with an axis_name.")
    start = settings.get("start")
    if start is not None:
        members.count(start, "start")
        if row_format_of(start.mean_function) is not None:
            raise ValueError("Rows that are no table need one device, or fit's own axis_name.")
        return Expectations(start.layout, has_classes=start.classes is not None)
    likelihood = settings.get("likelihood")
    if not isinstance(likelihood, Classes):
        return Expectations()
    if likelihood.labels is None:
        return Expectations(has_classes=True)
    return Expectations(Layout(classes=Labels.of(likelihood.labels)), has_classes=True)


def _apply_mask(rows: Piece, observed: Data | None) -> tuple[Piece, Piece | None]:
    """Returns the rows to check, and other rows to fit if `observed` is a mask of cells.

    In those, y has NaN wherever it is not observed. A mask of whole rows only changes the weights.
    """
    if observed is None:
        return rows, None
    if isinstance(rows.x, Stream):
        raise ValueError(
            "A Stream has no `observed`. Give whole rows the weight 0, or pass arrays."
        )
    x, y, weights = rows.checked()
    is_observed = np.asarray(cells.mask(observed, y))
    filled_y, weights, _ = cells.split(is_observed, y, weights)
    filled = Piece(x, filled_y, weights)
    if is_observed.size == len(is_observed):
        return filled, None
    with_gaps: Data = np.where(is_observed, checks.as_numbers("y", y), np.nan)
    names = checks.column_names(y)
    if names:
        with_gaps = Named(with_gaps, names)
    return filled, filled._replace(y=with_gaps)


def _parse(
    key: Array,
    representative: Piece,
    runner: NetworkRunner,
    settings: dict[str, Any],
    *,
    has_gaps: bool,
) -> tuple[Arguments, Layout]:
    """Checks and plans a fit as `jbrnn.fit` does, with representative rows for the table."""
    x, y, weights = representative
    if isinstance(x, np.ndarray) and settings.get("network") is not None:
        x = Named(x, ())  # The rows are read as a table, whatever the network does with integers.
    if has_gaps:  # A mask on the device is taken as it is, though it leaves nothing out.
        settings = settings | {"observed": jax.device_put(np.ones_like(np.asarray(y), bool))}
    parsed, layout = arguments.parse(key, x, y, weights=weights, axis_name=runner.axis, **settings)
    if parsed.validation is not None:  # Every device has all of these rows.
        parsed = parsed._replace(validation=parsed.validation._replace(axis=None))
    if runner.splits_rows:
        return parsed, layout
    if parsed.spec.members == 1:
        raise ValueError('over="members" needs an ensemble. Pass members too.')
    # Each device has all rows for its own members, and so shares no blocks.
    parsed = plan.on_one_device(parsed)
    return parsed._replace(spec=dataclasses.replace(parsed.spec, workers=runner.workers)), layout


def _changeable_settings(parsed: Arguments) -> dict[str, Any]:
    """Returns what the hosts must agree on, but a fit that goes on from a checkpoint may change."""
    solver = parsed.method.solver
    return {
        "epochs": parsed.spec.epochs,
        "use of observed": parsed.spec.has_gaps,
        "solver": type(solver).__name__,
        "mixed_precision": solver.mixed_precision,
        "acceleration": parsed.method.acceleration is not None,
    }
