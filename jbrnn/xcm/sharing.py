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
    tau = jnp.maximum(tau, least)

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
    centers, total = clusters.centers * prescale, clusters.sizes.sum()
    shares, variance = clusters.sizes / total, clusters.inertia / total * prescale * prescale
    centers -= (shares @ centers)[None]
    if len(clusters.history.tau):
        tau = clusters.history.tau[-1] * prescale
    else:

        def spacing(own: Array) -> Array:
            return packed_least(squared_distances(centers, own), 2).squares[1]

        squares = rows.each(spacing, centers, chunk=chunk_size(centers)) if len(centers) > 1 else 1
        margin = shares @ jnp.broadcast_to(
            jnp.sqrt(variance + squares) - jnp.sqrt(variance), shares.shape
        )
        tau = jnp.minimum(jnp.sqrt(variance), margin) / 16
    # Each far centre takes about (tau / its gap)^2 / 4 of a row, which must stay little in all.
    spread = jnp.sqrt(variance + shares @ jnp.sum(centers**2, axis=1))
    return jnp.minimum(tau, spread / (8 * len(centers) ** 0.5))
