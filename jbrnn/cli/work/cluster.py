"""`jbrnn cluster`"""

from typing import Any

import numpy as np
import typer

from jbrnn import xcm
from jbrnn.cli import assignments, counts, devices, flags, writing
from jbrnn.cli.commands.cluster import Cluster
from jbrnn.cli.report import Report, statuses
from jbrnn.core import checks
from jbrnn.core.status import Status
from jbrnn.pipeline import columns
from jbrnn.pipeline.table_clusters import Points, TableClusters
from jbrnn.tables import identifiers
from jbrnn.tables.encoding import learning, matrices
from jbrnn.tables.encoding.matching import Match
from jbrnn.tables.io import reading
from jbrnn.xcm import arguments


def cluster(args: Cluster) -> None:
    device_count = devices.count(args.devices)
    report = Report()
    points, names = _large_array(args, report) or _table(args, report)
    most = args.ks[-1]
    if most > len(points.x):
        rows = f"{len(points.x):,} rows of {args.data}"
        raise ValueError(f"-k can be at most the {rows}, not {most:,}.")
    checks.whole_number("-k", most, most=arguments.MAX_CLUSTERS)
    if args.memberships:
        assignments.require_room(len(points.x), most)
    fitted, compared = _best(args, points, device_count)
    if compared:
        report.add(counts.table(compared), compared=compared)
    if 0 < len(compared) < len(args.ks):
        report.add(f"Interrupted: k from {args.ks[len(compared)]:,} up was not fitted.")
    _describe(report, fitted)

    clusters = fitted.clusters
    k = len(clusters.centers)
    if args.model:
        from jbrnn.pipeline import model_files

        model_files.save(args.model, fitted)
    if args.out:
        writing.table(args.out, names, assignments.labels(np.asarray(clusters.labels), k))
    if args.centers:
        by_feature = dict(zip(fitted.encoder.features, fitted.centers.T, strict=True))
        writing.table(args.centers, {"cluster": np.arange(k)}, by_feature)
    if args.memberships:
        assignments.write_memberships(args.memberships, clusters, points.x, names)
    if args.plot:
        from jbrnn.cli import pictures

        if compared:
            pictures.of_counts(args.plot, compared, k)
        else:
            counted = points.x if points.weights is None else points.x[points.weights > 0]
            pictures.of_clusters(args.plot, clusters, counted)
    report.wrote(
        labels=args.out,
        centers=args.centers,
        memberships=args.memberships,
        model=args.model,
        picture=args.plot,
    )
    typer.echo(report.text(args.as_json))


def _large_array(args: Cluster, report: Report) -> tuple[Points, dict[str, np.ndarray]] | None:
    """Takes a large .npy file of narrow floats as it is, unless a flag changes its columns."""
    if args.roles != flags.InputRoles() or args.reading != flags.Reading() or args.standardize:
        return None
    x = matrices.mapped(args.data)
    encoder = matrices.encoder_of(x, "auto")
    if x is None or encoder is None:
        return None
    assignments.require_directions(x, True, args.metric, lambda row: f"{args.data}, row {row + 1}")
    report.matrix(str(args.data), x, encoder)
    return Points(encoder, x, None), {"row": np.arange(1, len(x) + 1)}


def _table(args: Cluster, report: Report) -> tuple[Points, dict[str, np.ndarray]]:
    """Returns the table's points, and the columns that name them."""
    roles = args.roles.of_inputs
    table = reading.table(args.data, args.reading.dialect, roles.used)
    roles = roles.by_name(table)
    weights = columns.row_weights(table, Match.of(table), roles.weights, np.ones(len(table), bool))
    encoder = columns.inputs_of(table, roles, roles.auxiliary)
    learning.require_inputs(encoder, table)
    points = Points.of(table, encoder, weights, standardize=args.standardize)
    rows = np.arange(len(table))
    report.data(table, points.encoder, rows)
    remark = ", once standardized," if args.standardize else ""
    assignments.require_directions(
        points.x, weights > 0, args.metric, lambda row: table.row_place(row) + remark
    )
    return points, identifiers.carried(table, encoder.identifiers, rows)


def _best(
    args: Cluster, points: Points, device_count: int
) -> tuple[TableClusters, list[dict[str, Any]]]:
    """Returns the clusters of the best k, and if there are several, a row for each."""
    is_watched = flags.wanted_bar(args.progress)
    options = xcm.Options.quick() if args.quick else xcm.Options(starts=args.starts)
    settings: dict = {"seed": args.seed, "metric": args.metric, "options": options}
    compared: list[dict[str, Any]] = []
    for k in args.ks:
        if is_watched and len(args.ks) > 1:
            typer.echo(f"k = {k:,}", err=True)
        fitted = TableClusters.fit(points, k, progress=is_watched, devices=device_count, **settings)
        if len(args.ks) > 1:
            compared.append(counts.row(fitted.clusters, points.x, points.weights))
        if not compared or counts.best(compared) == k:
            best = fitted
        if fitted.clusters.status == Status.INTERRUPTED:
            break
    return best, compared


def _describe(report: Report, fitted: TableClusters) -> None:
    clusters = fitted.clusters
    k = len(clusters.centers)
    status = Status(int(clusters.status))
    sizes = f"{clusters.sizes.min():,.8g} to {clusters.sizes.max():,.8g}"
    inertia = f"{float(clusters.inertia):.10g}"
    if fitted.encoder.scales is not None:
        inertia += ", standardized"
    if clusters.metric == "cosine":
        inertia += ", of unit rows"
    report.add(
        f"{k:,} {'clusters' if k > 1 else 'cluster'}, of {sizes} rows\n"
        f"  sum of squares   {inertia}",
        k=k,
        metric=clusters.metric,
        status=statuses(status),
        inertia=float(clusters.inertia),
        sizes=clusters.sizes.tolist(),
        features=fitted.encoder.features,
        centers=fitted.centers.tolist(),
    )
    if status != Status.CONVERGED:
        report.add(status.advice)
