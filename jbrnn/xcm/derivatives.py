"""Derivatives of a clustering in the rows and the weights, with the labels held.

Almost everywhere a small change moves no row to another cluster, and each centre is its rows' mean.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows
from jbrnn.core.axes import Axis
from jbrnn.runtime.precision import full_precision
from jbrnn.xcm import metrics
from jbrnn.xcm.result import Clusters

Sums = tuple[Array, Array, Array]  # The centres, the sizes and the inertia.


def attach(clusters: Clusters, x: Array, weights: Array, axis: Axis | None) -> Clusters:
    """Returns the same values, as differentiable functions of x (n, d) and the weights (n,)."""
    fitted = clusters.centers, clusters.sizes, clusters.inertia
    centers, sizes, inertia = _held(clusters.metric, axis, fitted, clusters.labels, x, weights)
    return dataclasses.replace(clusters, centers=centers, sizes=sizes, inertia=inertia)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _held(
    metric: str, axis: Axis | None, fitted: Sums, labels: Array, x: Array, weights: Array
) -> Sums:
    """Returns the fitted values, with the derivatives of `_sums`."""
    return fitted


@_held.defjvp
def _held_jvp(metric: str, axis: Axis | None, primals: tuple, tangents: tuple) -> tuple[Sums, Sums]:
    (centers, _, _), labels, x, weights = primals
    sums = functools.partial(_sums, metric, axis, lax.stop_gradient(centers), labels)
    _, sums_tangent = jax.jvp(sums, (x, weights), tangents[2:])
    return _held(metric, axis, *primals), sums_tangent


@full_precision
def _sums(
    metric: str, axis: Axis | None, near: Array, labels: Array, x: Array, weights: Array
) -> Sums:
    """Returns the clusters' means, sizes and inertia for fixed labels.

    They come from the offsets to centres that are `near` the means, so that no precision is lost.
    """
    k = len(near)
    usable = (labels < k).astype(weights.dtype)
    # A row of weight 0 keeps what values it safely can, for the derivative in its weight.
    is_small = abs(x.astype(near.dtype)).max(axis=1) < float(jnp.finfo(near.dtype).max) ** 0.4
    kept = jnp.where((weights != 0) | is_small, usable, 0)
    values = metrics.read(rows.mask(x, kept, 1), near.dtype, metric)
    offsets = rows.mask(values - near[labels], kept)
    moments = weights[:, None] * jnp.column_stack([usable, offsets])
    moments = axes.add(jax.ops.segment_sum(moments, labels, k), axis)
    sizes = moments[:, 0]
    shifts = moments[:, 1:] / jnp.where(sizes > 0, sizes, jnp.inf)[:, None]
    if metric == "cosine":
        shifts = metrics.unit(near + shifts) - near
    squares = jnp.sum(rows.mask(offsets - shifts[labels], kept) ** 2, axis=1)
    return near + shifts, sizes, rows.count(weights * squares, axis)
