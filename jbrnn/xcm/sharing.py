"""How the smoothing shares each row among the centres."""

import jax.numpy as jnp
from jax import Array

from jbrnn.core import rows
from jbrnn.xcm import metrics, smooth
from jbrnn.xcm.points import chunk_size, exact_chunk_size, packed_least, squared_distances
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.roots import Smoothing
from jbrnn.xcm.scaling import prescale_of


def memberships(clusters: Clusters, x: Array, tau: Array | None) -> Array:
    """(n, k). An unusable row, or a tau that is not positive, gives NaN."""
    if not len(x):
        return jnp.zeros_like(clusters.centers, shape=(0, len(clusters.centers)))
    prescale, dtype = prescale_of(clusters.centers), clusters.centers.dtype
    centers, least = clusters.centers * prescale, float(jnp.finfo(dtype).tiny) ** 0.4
    if tau is None:
        tau = _default_tau(clusters, prescale)
    else:
        tau = jnp.where(tau > 0, tau.astype(dtype) * prescale, jnp.nan)
    tau = tau.clip(least, 1 / least)

    def per_chunk(part: Array) -> Array:
        usable = metrics.usable(part, clusters.metric).astype(dtype)
        own = rows.mask(metrics.read(part, dtype), usable, 1)
        own = metrics.read(own, dtype, clusters.metric) * prescale
        squares = squared_distances(centers, own, exact=True)
        return rows.mask(
            smooth.memberships(squares, Smoothing(4 * tau, tau, tau / 100)).T, usable, jnp.nan
        )

    return rows.each(per_chunk, x, chunk=exact_chunk_size(centers))


def _default_tau(clusters: Clusters, prescale: Array) -> Array:
    """The fit's last tau, or without smoothing about what that would have been."""
    centers, sizes = clusters.centers * prescale, clusters.sizes
    variance = clusters.inertia / sizes.sum() * prescale * prescale
    centers -= jnp.median(centers, axis=0, keepdims=True)

    def typical(values: Array) -> Array:
        """The median over the rows, which a far outlier's cluster does not move."""
        order = jnp.argsort(values)
        return rows.at_quantiles(values[order], sizes[order], jnp.full(1, 0.5, sizes.dtype), None)[
            0
        ]

    def spacing(own: Array) -> Array:
        return packed_least(squared_distances(centers, own), 2).squares[1]

    if len(clusters.history.tau):
        tau = clusters.history.tau[-1] * prescale
    else:
        square = (
            typical(rows.each(spacing, centers, chunk=chunk_size(centers)))
            if len(centers) > 1
            else 1
        )
        radius = jnp.sqrt(variance)
        tau = jnp.minimum(radius, jnp.sqrt(variance + square) - radius) / 16
    # Each far centre takes about (tau / its gap)^2 / 4 of a row, which must stay little in all.
    spread = jnp.sqrt(variance + typical(jnp.sum(centers**2, axis=1)))
    return jnp.minimum(tau, spread / (8 * len(centers) ** 0.5))
