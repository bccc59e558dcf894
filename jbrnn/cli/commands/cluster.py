"""`jbrnn cluster`"""

import dataclasses
import functools
import pathlib
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import typer

from jbrnn import Status, distributed, xcm
from jbrnn.cli import assignments, counts, fitting, flags, report, saved, training, writing
from jbrnn.cli.flags import File, flag
from jbrnn.core import checks
from jbrnn.core.checks import Named
from jbrnn.tables import identifiers, learning, matching, matrices
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.reading import table as read
from jbrnn.xcm import arguments, metrics


class _Rows(NamedTuple):
    x: np.ndarray
    weights: np.ndarray | None
    encoder: Encoder
    names: dict[str, np.ndarray]  # The identifiers, to carry to the output.


@flags.grouped
def cluster(
    data: flags.Inputs,
    *,
    k: Annotated[
        str,
        flag(
            "How many clusters. 2-10 or 8,16,32 compares several.", "-k", "--clusters", metavar="K"
        ),
    ],
    out: Annotated[
        File, flag("Write each row's cluster, from 0, to a .csv.", metavar="FILE")
    ] = None,
    centers: Annotated[File, flag("Write the centres, to a .csv.", metavar="FILE")] = None,
    memberships: flags.Memberships = None,
    model: Annotated[
        File, flag("Save the clusters for predict, to a .npz.", metavar="FILE")
    ] = None,
    metric: Annotated[
        str, flag("euclidean, or cosine to cluster directions.", metavar="NAME", show_default=True)
    ] = "euclidean",
    standardize: Annotated[
        bool, flag("Give every column the same spread, if their units differ.", "--standardize")
    ] = False,
    quick: Annotated[bool, flag("Search only about as long as k-means does.", "--quick")] = False,
    starts: Annotated[
        int,
        flag(
            "How many starts to search a small problem from.", min=1, metavar="N", show_default=True
        ),
    ] = xcm.Options.starts,
    plot: flags.Plot = None,
    seed: flags.Seed = 0,
    devices: flags.Devices = None,
    progress: flags.Progress = None,
    as_json: flags.Json = False,
    roles: flags.Roles,
    reading: flags.Reading,
) -> None:
    """Find the k centres with the least sum of squared distances to a table's rows.

    \b
    jbrnn cluster points.tsp -k 25 --out labels.csv
    jbrnn cluster embeddings.npy -k 64,256,1024 --metric cosine --quick --plot k.png
    """
    ks = counts.parse(str(k))
    checks.choice("--metric", metric, metrics.NAMES)
    if quick and starts != xcm.Options.starts:
        raise ValueError("--quick has one start. Leave out --starts, or --quick.")
    tables = {"--out": out, "--centers": centers, "--memberships": memberships}
    more = {"--model": (model, writing.MODELS), "--plot": (plot, writing.PICTURES)}
    writing.check({name: (path, writing.TABLES) for name, path in tables.items()} | more, [data])
    count, told = fitting.device_count(devices), report.Report()
    x, weights, encoder, names = _read(data, roles, reading, standardize, metric, told)
    if ks[-1] > len(x):
        raise ValueError(f"-k can be at most the {len(x):,} rows of {data}, not {ks[-1]:,}.")
    checks.whole_number("-k", ks[-1], most=arguments.MAX_CLUSTERS)
    if memberships:
        assignments.require_room(len(x), ks[-1])
    watched = fitting.wanted_bar(progress)
    fit = functools.partial(
        functools.partial(distributed.cluster, devices=count) if count > 1 else xcm.fit,
        jax.random.key(seed),
        Named(x, encoder.features),
        weights=weights,
        metric=metric,
        options=xcm.Options.quick() if quick else xcm.Options(starts=starts),
        progress=watched,
    )
    compared: list[dict[str, Any]] = []
    for each in ks:
        if watched and len(ks) > 1:
            typer.echo(f"k = {each:,}", err=True)
        found = jax.device_get(fit(each))
        compared += [counts.row(found, x, weights)] if len(ks) > 1 else []
        if not compared or counts.best(compared) == each:
            result = found
        if found.status == Status.INTERRUPTED:
            break
    if compared:
        told.add(counts.table(compared), compared=compared)
    if 0 < len(compared) < len(ks):
        told.add(f"Interrupted: k from {ks[len(compared)]:,} up was not fitted.")
    points = _report(told, result, encoder)
    if model:
        saved.save(model, result, encoder)
    if out:
        writing.table(out, names, assignments.labels(result.labels, len(points)))
    if centers:
        by_feature = dict(zip(encoder.features, points.T, strict=True))
        writing.table(centers, {"cluster": np.arange(len(points))}, by_feature)
    if memberships:
        assignments.write_memberships(memberships, result, x, names)
    if plot:
        from jbrnn.cli import pictures

        if compared:
            pictures.of_counts(plot, compared, len(points))
        else:
            pictures.of_clusters(plot, result, x if weights is None else x[weights > 0])
    told.wrote(labels=out, centers=centers, memberships=memberships, model=model, picture=plot)
    typer.echo(told.text(as_json))


def _read(
    data: pathlib.Path,
    roles: flags.Roles,
    reading: flags.Reading,
    standardize: bool,
    metric: str,
    told: report.Report,
) -> _Rows:
    as_it_is = roles == flags.Roles() and reading == flags.Reading() and not standardize
    x = matrices.mapped(data) if as_it_is else None
    if x is not None and (encoder := matrices.encoder_of(x, "auto")):
        assignments.require_directions(x, True, metric, lambda row: f"{data}, row {row + 1}")
        told.matrix(str(data), x, encoder)
        return _Rows(x, None, encoder, {"row": np.arange(1, len(x) + 1)})
    named = [*(roles.id or ()), *(roles.drop or ()), *filter(None, [roles.weights])]
    table = read(data, reading.dialect, named)
    rows = np.arange(len(table))
    weights = training.row_weights(table, matching.Match(table, rows), roles.weights, rows >= 0)
    others = [table.find(roles.weights, "--weights")] if roles.weights else []
    encoder = training.encoder_of(table, roles, others)
    encoder, x = learning.learn(encoder, table, rows, weights, indicate=False)
    told.data(table, encoder, rows)
    if standardize:
        encoder = _standardized(encoder, x, weights)
        x = encoder.finished(x)
    how = ", once standardized," * standardize
    assignments.require_directions(
        x, weights > 0, metric, lambda row: f"{data}, {table.unit} {table.line(row)}{how}"
    )
    names = identifiers.carried(table, encoder.identifiers, rows)
    return _Rows(x, weights if roles.weights else None, encoder, names)


def _report(told: report.Report, result: xcm.Clusters, encoder: Encoder) -> np.ndarray:
    """Gives the centres in the table's units."""
    status, sizes, points = Status(int(result.status)), result.sizes, np.array(result.centers)
    k, remarks = len(points), ", of unit rows" * (result.metric == "cosine")
    if encoder.scales is not None:
        points = points * np.array(encoder.scales) + np.array(encoder.means)
        remarks = f", standardized{remarks}"
    told.add(
        f"{k:,} cluster{'s' * (k > 1)}, of {sizes.min():,.8g} to {sizes.max():,.8g} rows\n"
        f"  sum of squares   {float(result.inertia):.10g}{remarks}",
        k=k,
        metric=result.metric,
        status=report.statuses(status),
        inertia=float(result.inertia),
        sizes=sizes.tolist(),
        features=encoder.features,
        centers=points.tolist(),
    )
    if status != Status.CONVERGED:
        told.add(status.advice)
    return points


def _standardized(encoder: Encoder, x: np.ndarray, weights: np.ndarray) -> Encoder:
    squares = (x - np.array(encoder.means)) ** 2
    spread = np.sqrt(weights @ squares / (weights.sum() or 1))
    return dataclasses.replace(encoder, scales=np.where(spread > 0, spread, 1).tolist())
