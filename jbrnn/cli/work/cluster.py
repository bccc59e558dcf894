"""`jbrnn cluster`"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import typer

import jbrnn
from jbrnn import Status, xcm
from jbrnn.cli import assignments, counts, devices, flags, report, writing
from jbrnn.cli.commands.cluster import Cluster
from jbrnn.cli.roles import encoder_of, row_weights
from jbrnn.core import checks, compiling, padding
from jbrnn.core.checks import Named
from jbrnn.tables import identifiers, learning, matching, matrices
from jbrnn.tables.encoder import Encoder
from jbrnn.tables.reading import table as read
from jbrnn.xcm import arguments


class _Rows(NamedTuple):
    x: np.ndarray
    weights: np.ndarray | None
    encoder: Encoder
    names: dict[str, np.ndarray]  # The identifiers, to carry to the output.


def cluster(args: Cluster) -> None:
    ks = args.ks
    count, told = devices.count(args.devices), report.Report()
    x, weights, encoder, names = _read(args, told)
    if ks[-1] > len(x):
        raise ValueError(f"-k can be at most the {len(x):,} rows of {args.data}, not {ks[-1]:,}.")
    checks.whole_number("-k", ks[-1], most=arguments.MAX_CLUSTERS)
    if args.memberships:
        assignments.require_room(len(x), ks[-1])
    watched = flags.wanted_bar(args.progress)
    named, counted = Named(x, encoder.features), weights
    if count == 1 and not matrices.is_large(x):  # A large array is not copied.
        named, counted = padding.table(named, np.ones(len(x)) if weights is None else weights)
    fit = functools.partial(
        functools.partial(jbrnn.distributed.cluster, devices=count) if count > 1 else xcm.fit,
        compiling.key(args.seed),
        named,
        weights=counted,
        metric=args.metric,
        options=xcm.Options.quick() if args.quick else xcm.Options(starts=args.starts),
        progress=watched,
    )
    compared: list[dict[str, Any]] = []
    for each in ks:
        if watched and len(ks) > 1:
            typer.echo(f"k = {each:,}", err=True)
        found = jax.device_get(fit(each))
        found = dataclasses.replace(found, labels=found.labels[: len(x)])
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
    if args.model:
        from jbrnn.cli import saved

        saved.save(args.model, saved.Saved(result, encoder))
    if args.out:
        writing.table(args.out, names, assignments.labels(result.labels, len(points)))
    if args.centers:
        by_feature = dict(zip(encoder.features, points.T, strict=True))
        writing.table(args.centers, {"cluster": np.arange(len(points))}, by_feature)
    if args.memberships:
        assignments.write_memberships(args.memberships, result, x, names)
    if args.plot:
        from jbrnn.cli import pictures

        if compared:
            pictures.of_counts(args.plot, compared, len(points))
        else:
            pictures.of_clusters(args.plot, result, x if weights is None else x[weights > 0])
    told.wrote(
        labels=args.out,
        centers=args.centers,
        memberships=args.memberships,
        model=args.model,
        picture=args.plot,
    )
    typer.echo(told.text(args.as_json))


def _read(args: Cluster, told: report.Report) -> _Rows:
    data, roles, reading, metric = args.data, args.roles, args.reading, args.metric
    as_it_is = roles == flags.InputRoles() and reading == flags.Reading() and not args.standardize
    x = matrices.mapped(data) if as_it_is else None
    if x is not None and (encoder := matrices.encoder_of(x, "auto")):
        assignments.require_directions(x, True, metric, lambda row: f"{data}, row {row + 1}")
        told.matrix(str(data), x, encoder)
        return _Rows(x, None, encoder, {"row": np.arange(1, len(x) + 1)})
    named = [*(roles.id or ()), *(roles.drop or ()), *filter(None, [roles.weights])]
    table = read(data, reading.dialect, named)
    rows = np.arange(len(table))
    weights = row_weights(table, matching.Match(table, rows), roles.weights, rows >= 0)
    others = [table.find(roles.weights, "--weights")] if roles.weights else []
    encoder = encoder_of(table, roles, others)
    encoder, x = learning.learn(encoder, table, rows, weights, plain=True)
    told.data(table, encoder, rows)
    if args.standardize:
        encoder = _standardized(encoder, x, weights)
        x = encoder.finished(x)
    how = ", once standardized," * args.standardize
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
