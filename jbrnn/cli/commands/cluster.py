"""`jbrnn cluster`"""

import dataclasses
import functools
from typing import Annotated

import jax
import numpy as np
import typer

from jbrnn import Status, distributed, xcm
from jbrnn.cli import fitting, flags, report, saved, training, writing
from jbrnn.cli.flags import File, flag
from jbrnn.core.checks import Named
from jbrnn.tables import identifiers, learning, matching
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.reading import table as read


@flags.grouped
def cluster(
    data: flags.Inputs,
    *,
    k: Annotated[int, flag("How many clusters.", "-k", "--clusters", min=1, metavar="K")],
    out: Annotated[
        File, flag("Write each row's cluster, from 0, to a .csv.", metavar="FILE")
    ] = None,
    centers: Annotated[File, flag("Write the centres, to a .csv.", metavar="FILE")] = None,
    model: Annotated[
        File, flag("Save the clusters for predict, to a .npz.", metavar="FILE")
    ] = None,
    standardize: Annotated[
        bool, flag("Give every column the same spread, if their units differ.", "--standardize")
    ] = False,
    starts: Annotated[
        int, flag("How many starts to search from.", min=1, metavar="N", show_default=True)
    ] = xcm.Options.starts,
    plot: flags.Plot = None,
    seed: flags.Seed = 0,
    devices: flags.Devices = None,
    as_json: flags.Json = False,
    roles: flags.Roles,
    reading: flags.Reading,
) -> None:
    """Find the k centres with the least sum of squared distances to a table's rows.

    \b
    jbrnn cluster points.tsp -k 25 --out labels.csv
    """
    outputs = {"--out": (out, writing.TABLES), "--centers": (centers, writing.TABLES)}
    more = {"--model": (model, writing.MODELS), "--plot": (plot, writing.PICTURES)}
    writing.check(outputs | more, [data])
    count = fitting.device_count(devices)
    named = [*(roles.id or ()), *(roles.drop or ()), *filter(None, [roles.weights])]
    table, told = read(data, reading.dialect, named), report.Report()
    if k > len(table):
        raise ValueError(f"-k can be at most the {len(table):,} rows of {data}, not {k:,}.")
    rows = np.arange(len(table))
    weights = training.row_weights(table, matching.Match(table, rows), roles.weights, rows >= 0)
    others = [table.find(roles.weights, "--weights")] if roles.weights else []
    encoder = training.encoder_of(table, roles, others)
    encoder, x = learning.learn(encoder, table, rows, weights, indicate=False)
    told.data(table, encoder, rows)
    if standardize:
        encoder = _standardized(encoder, x, weights)
        x = encoder.finished(x)
    options = xcm.Options(starts=starts)
    counts = weights if roles.weights else None
    shared = functools.partial(distributed.cluster, devices=count)
    result = (shared if count > 1 else xcm.fit)(
        jax.random.key(seed), Named(x, encoder.features), k, weights=counts, options=options
    )
    status = Status(int(result.status))
    sizes, points = np.array(result.sizes), np.array(result.centers)
    if encoder.scales is not None:
        points = points * np.array(encoder.scales) + np.array(encoder.means)
    told.add(
        f"{k:,} cluster{'s' * (k > 1)}, of {sizes.min():,.7g} to {sizes.max():,.7g} rows\n"
        f"  sum of squares   {float(result.inertia):.10g}{', standardized' * standardize}",
        status=report.statuses(status),
        inertia=float(result.inertia),
        sizes=sizes.tolist(),
        features=encoder.features,
        centers=points.tolist(),
    )
    if status != Status.CONVERGED:
        told.add(status.advice)
    if model:
        saved.save(model, result, encoder)
    if out:
        names = identifiers.carried(table, encoder.identifiers, rows)
        writing.table(out, names, {"cluster": np.array(result.labels)})
    if centers:
        by_feature = dict(zip(encoder.features, points.T, strict=True))
        writing.table(centers, {"cluster": np.arange(k)}, by_feature)
    if plot:
        from jbrnn.cli import pictures

        pictures.of_clusters(plot, result, x)
    told.wrote(labels=out, centers=centers, model=model, picture=plot)
    typer.echo(told.text(as_json))


def _standardized(encoder: Encoder, x: np.ndarray, weights: np.ndarray) -> Encoder:
    squares = (x - np.array(encoder.means)) ** 2
    spread = np.sqrt(weights @ squares / (weights.sum() or 1))
    return dataclasses.replace(encoder, scales=np.where(spread > 0, spread, 1).tolist())
