"""Checks the arguments of a clustering, and places them on the device."""

import dataclasses
from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, padding
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data, Names
from jbrnn.core.trees import pytree, static
from jbrnn.runtime import device
from jbrnn.xcm import metrics
from jbrnn.xcm import options as settings
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import LOW_DIMENSION, Points
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.state import Problem

MAX_CLUSTERS = 2**16  # `points.packed_argmin` stores a label in float32's 23-bit mantissa.


@pytree
class Arguments:
    """Checked arguments on the device, in the shapes and dtypes that they came in."""

    x: Array
    weights: Array | None
    axis: Axis | None
    centers: Array | None
    options: Options
    k: int = static()
    metric: str = static()
    workers: str | None = static(default=None)
    fast_only: bool = static(default=False)

    def points(self) -> Points:
        """Returns the rows as (n, d), with weights. Rows of half precision keep their dtype."""
        dtype = checks.working_dtype(self.x)
        x = self.x.astype(checks.stored_dtype(self.x)).reshape(len(self.x), -1)
        weights = self.weights
        if weights is None:
            weights = jnp.ones_like(x, dtype, len(x))
        return Points(x, weights.astype(dtype), axis=self.axis)

    @property
    def has_products(self) -> bool:
        """Whether the rows are so wide that their distances come from a matrix product."""
        return self.x.size > LOW_DIMENSION * len(self.x)

    def problem(self, key: Array | None = None) -> Problem:
        """Returns what stays fixed during the fit. Call it inside the compiled program.

        Under `shard_map`, it varies over the axes that the key does.
        """
        data = self.points()
        data = data._replace(x=metrics.stored(data.x))
        dtype = data.weights.dtype
        centers = self.centers
        if centers is not None:
            centers = centers.astype(dtype).reshape(self.k, -1)
        inputs = data, centers, settings.cast(self.options, dtype)
        inputs = axes.varying_like(inputs, (inputs, key), self.axis)
        problem = Problem.of(*inputs, self.k, self.metric, self.workers)
        return dataclasses.replace(problem, fast_only=self.fast_only)


def parse(
    x: Data,
    k: int,
    weights: Data | None,
    centers: Data | None,
    metric: str,
    options: Options,
    axis_name: Hashable | None,
    shard_rows: int | None = None,
) -> Arguments:
    """Checks and places the arguments of `xcm.fit`.

    Where x is only a few rows that stand for the table, `shard_rows` says how many a shard has.
    """
    columns = checks.column_names(x)
    k = checks.whole_number("k", k)
    checks.choice("metric", metric, metrics.NAMES)
    placed, placed_weights = checks.points(x, weights, keep_half=True)
    if shard_rows is None:
        metrics.require_directions("x", x, weights, metric)
    axis = axes.named(axis_name, len(placed))
    n = axes.length(placed, axis)
    d = placed.size // len(placed)
    if k > n:
        whole = n, *placed.shape[1:]
        raise ValueError(f"k can be at most the number of rows: k is {k} and x has shape {whole}.")
    checks.whole_number("k", k, most=MAX_CLUSTERS)
    if centers is not None:  # The noise of mini-batches could end above them.
        options = settings.without_mini_batches(options)
    shape = settings.Shape(padding.rows_of(x, n), d, shard_rows or len(placed))
    options = settings.checked(options, checks.working_dtype(placed), shape, k)
    _require_memory(placed, k, options)
    initial_centers = None
    if centers is not None:
        initial_centers = placed_centers(centers, placed, columns, k)
        metrics.require_directions("centers", centers, None, metric)
    return Arguments(
        x=placed,
        weights=placed_weights,
        axis=axis,
        centers=initial_centers,
        options=options,
        k=k,
        metric=metric,
    )


def placed_centers(centers: Data, x: Array, columns: Names, k: int | None = None) -> Array:
    """Checks centres against the rows, and places them. In one dimension they may be flat."""
    if isinstance(centers, Clusters):
        raise ValueError("centers must be an array. Pass clusters.centers.")
    d = x.size // len(x)
    centers = checks.as_numbers("centers", checks.in_order("centers", centers, columns, d))
    if k is None:
        k = max((1, *centers.shape[:1]))
    shape: tuple[int, ...] = (k, d)
    if d == 1 and centers.ndim == 1:
        shape = (k,)
    return checks.place(checks.array("centers", centers, *shape), checks.working_dtype(x))


def new_rows(clusters: Clusters, x: Data) -> Array:
    """Checks a result, and the rows to use it on."""
    if not isinstance(clusters, Clusters):
        kind = type(clusters).__name__
        raise ValueError(f"clusters must be the result of xcm.fit, not a {kind}.")
    checks.single(clusters.status, "clusters")
    checks.held(clusters.dtype)
    d = clusters.centers.shape[1]
    names = clusters.columns
    checked = checks.new_rows(x, d, names, clusters.centers.dtype, keep_half=True)
    metrics.require_directions("x", checks.in_order("x", x, names, d), None, clusters.metric)
    return checks.place_new_rows(checked, clusters.centers.dtype)


def _require_memory(x: Array, k: int, options: Options) -> None:
    """Refuses a fit that the device cannot hold, from an estimate of its search's arrays."""
    n = len(x)
    d = x.size // n
    working_bytes = checks.working_dtype(x).itemsize
    stored_bytes = checks.stored_dtype(x).itemsize
    if options.search == "genetic":
        parallel_starts = options.starts
        if device.on_cpu():
            parallel_starts = 1
        starts_on_all_rows = parallel_starts
        if options.sketch:
            starts_on_all_rows = 1
        bytes_per_row = 4 * d * stored_bytes + 8 * starts_on_all_rows * working_bytes
        other_values = options.starts * 8 * k * d
        if options.relocation:
            other_values += parallel_starts * 16 * k * k
        remedy = 'Use fewer rows, clusters or starts, or Options(search="split-merge").'
    else:
        bytes_per_row = d * (stored_bytes + 2) + 12 * working_bytes
        other_values = 24 * k * d
        remedy = "Use fewer rows or clusters."
    needed = n * bytes_per_row + other_values * working_bytes
    device.require_memory(needed, f"Finding {k:,} clusters in {n:,} x {d:,} values", remedy)
