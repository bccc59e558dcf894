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
from jbrnn.xcm.points import Points
from jbrnn.xcm.problem import Problem
from jbrnn.xcm.result import Clusters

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
        """The rows as (n, d), with weights. Rows of half precision keep their dtype."""
        dtype = checks.working_dtype(self.x)
        x = self.x.astype(checks.stored_dtype(self.x)).reshape(len(self.x), -1)
        weights = jnp.ones_like(x, dtype, len(x)) if self.weights is None else self.weights
        return Points(x, weights.astype(dtype), axis=self.axis)

    def problem(self, key: Array | None = None) -> Problem:
        """Call it inside the compiled program. Under `shard_map`, it varies as the key does."""
        data = self.points()
        dtype = data.weights.dtype
        centers = self.centers
        centers = None if centers is None else centers.astype(dtype).reshape(self.k, -1)
        inputs = (
            data._replace(x=metrics.stored(data.x)),
            centers,
            settings.cast(self.options, dtype),
        )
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
    """`shard_rows` is for an x that only stands in for the table."""
    names, k = checks.column_names(x), checks.whole_number("k", k)
    checks.choice("metric", metric, metrics.NAMES)
    placed, placed_weights = checks.points(x, weights, keep_half=True)
    if shard_rows is None:
        metrics.require_directions("x", x, weights, metric)
    axis, d = axes.named(axis_name, len(placed)), placed.size // len(placed)
    if k > (n := axes.length(placed, axis)):
        whole = n, *placed.shape[1:]
        raise ValueError(f"k can be at most the number of rows: k is {k} and x has shape {whole}.")
    checks.whole_number("k", k, most=MAX_CLUSTERS)
    shape = settings.Shape(padding.rows_of(x, n), d, shard_rows or len(placed))
    options = settings.checked(options, checks.working_dtype(placed), shape, k)
    _require_memory(placed, k, options)
    given = None if centers is None else placed_centers(centers, placed, names, k)
    if centers is not None:
        metrics.require_directions("centers", centers, None, metric)
    return Arguments(
        x=placed,
        weights=placed_weights,
        axis=axis,
        centers=given,
        options=options,
        k=k,
        metric=metric,
    )


def placed_centers(centers: Data, x: Array, columns: Names, k: int | None = None) -> Array:
    """Checks centres against the rows. In one dimension they may be flat."""
    if isinstance(centers, Clusters):
        raise ValueError("centers must be an array. Pass clusters.centers.")
    d = x.size // len(x)
    centers = checks.as_numbers("centers", checks.in_order("centers", centers, columns, d))
    k = k or max(1, len(centers) if centers.ndim else 0)
    shape = (k,) if d == 1 and centers.ndim == 1 else (k, d)
    return checks.place(checks.array("centers", centers, *shape), checks.working_dtype(x))


def new_rows(clusters: Clusters, x: Data) -> Array:
    """Checks a result, and the rows to use it on."""
    if not isinstance(clusters, Clusters):
        kind = type(clusters).__name__
        raise ValueError(f"clusters must be the result of xcm.fit, not a {kind}.")
    checks.single(clusters.status, "clusters")
    checks.held(clusters.dtype)
    d, names = clusters.centers.shape[1], clusters.columns
    checked = checks.new_rows(x, d, names, clusters.centers.dtype, keep_half=True)
    metrics.require_directions("x", checks.in_order("x", x, names, d), None, clusters.metric)
    return checks.place_new_rows(checked, clusters.centers.dtype)


def _require_memory(x: Array, k: int, options: Options) -> None:
    n, d, size = len(x), x.size // len(x), checks.working_dtype(x).itemsize
    stored, remedy = checks.stored_dtype(x).itemsize, "Use fewer rows or clusters."
    if options.search == "genetic":
        parallel = 1 if device.on_cpu() else options.starts
        by_row = 4 * d * stored + 8 * (1 if options.sketch else parallel) * size
        others = options.starts * 8 * k * d + options.relocation * parallel * 16 * k * k
        remedy = 'Use fewer rows, clusters or starts, or Options(search="split-merge").'
    else:
        by_row, others = d * (stored + 2) + 12 * size, 24 * k * d
    device.require_memory(
        n * by_row + others * size, f"Finding {k:,} clusters in {n:,} x {d:,} values", remedy
    )
