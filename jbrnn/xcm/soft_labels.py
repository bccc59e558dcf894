"""Memberships: how the smoothing divides each row among the centres."""

import jax.numpy as jnp
from jax import Array

from jbrnn.core import rows
from jbrnn.xcm import metrics, smooth
from jbrnn.xcm.points import chunk_size, exact_chunk_size, packed_least, squared_distances
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.scaling import prescale_of
from jbrnn.xcm.smoothed_distance import Smoothing


def memberships(clusters: Clusters, x: Array, tau: Array | None) -> Array:
    """Returns the memberships, (n, k). An unusable row, or a tau of 0 or less, gives NaN."""
    if not len(x):
        return jnp.zeros_like(clusters.centers, shape=(0, len(clusters.centers)))
    dtype = clusters.centers.dtype
    prescale = prescale_of(clusters.centers)
    centers = clusters.centers * prescale
    if tau is None:
        tau = _default_tau(clusters, prescale)
    else:
        tau = jnp.where(tau > 0, tau.astype(dtype) * prescale, jnp.nan)
    min_length = float(jnp.finfo(dtype).tiny) ** 0.4  # Its square does not underflow.
    tau = tau.clip(min_length, 1 / min_length)
    smoothing = Smoothing(4 * tau, tau, tau / 100)

    def per_chunk(part: Array) -> Array:
        usable = metrics.usable(part, clusters.metric).astype(dtype)
        harmless = rows.mask(metrics.read(part, dtype), usable, 1)
        prescaled = metrics.read(harmless, dtype, clusters.metric) * prescale
        squares = squared_distances(centers, prescaled, exact=True)
        return rows.mask(smooth.memberships(squares, smoothing).T, usable, jnp.nan)

    return rows.each(per_chunk, x, chunk=exact_chunk_size(centers))


def _default_tau(clusters: Clusters, prescale: Array) -> Array:
    """Returns the fit's last tau times `prescale`, or about what that would have been."""
    sizes = clusters.sizes
    variance = clusters.inertia / sizes.sum() * prescale * prescale
    centers = clusters.centers * prescale
    centers -= jnp.median(centers, axis=0, keepdims=True)

    def median_over_rows(by_cluster: Array) -> Array:
        """Returns the median by the clusters' sizes, which a far outlier's cluster cannot move."""
        order = jnp.argsort(by_cluster)
        half = jnp.full(1, 0.5, sizes.dtype)
        return rows.at_quantiles(by_cluster[order], sizes[order], half, None)[0]

    def squared_spacings(some: Array) -> Array:
        return packed_least(squared_distances(centers, some), 2).squares[1]

    if len(clusters.history.tau):
        tau = clusters.history.tau[-1] * prescale
    else:
        squared_spacing = jnp.ones_like(variance)
        if len(centers) > 1:
            spacings = rows.each(squared_spacings, centers, chunk=chunk_size(centers))
            squared_spacing = median_over_rows(spacings)
        radius = jnp.sqrt(variance)
        margin = jnp.sqrt(variance + squared_spacing) - radius
        tau = jnp.minimum(radius, margin) / 16
    # Each far centre takes about (tau / its gap)^2 / 4 of a row, which must stay little in all.
    deviation = jnp.sqrt(variance + median_over_rows(jnp.sum(centers**2, axis=1)))
    return jnp.minimum(tau, deviation / (8 * len(centers) ** 0.5))
