"""Xavier's method: L-BFGS on a sequence of ever less smooth problems."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.xcm import lbfgs, smooth
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points, nearest_two, tally
from jbrnn.xcm.result import History
from jbrnn.xcm.roots import Smoothing

_TOLERANCE = 1e-4  # Of the first stage, as a share of the value. It halves at each stage.


def solve(centers: Array, points: Points, options: Options) -> tuple[Array, History]:
    """Runs every stage, each from the centres that the last one found."""
    info = jnp.finfo(centers.dtype)
    least = float(info.tiny) ** 0.4  # A length whose square does not underflow.
    radius, margin = _lengths(centers, points)
    # In many dimensions the margin is far the smaller, and smoothing over more than that merges
    # centres. Every far centre adds about tau^2 / 4 to a root's equation, so k tau is limited too.
    first = jnp.minimum(jnp.minimum(radius, margin) / 4, 2 / len(centers)) * options.smoothing

    def stage(centers: Array, index: Array) -> tuple[Array, History]:
        smoothing = Smoothing(
            epsilon=jnp.maximum(4 * first * options.epsilon_factor**index, least),
            tau=jnp.maximum(first * options.tau_factor**index, least),
            gamma=jnp.maximum(first / 100 * options.gamma_factor**index, least),
        )
        sizes = tally(centers, points).sizes
        # In these units the curvature is about 1 for every centre, large or small.
        units = lax.rsqrt(2 * jnp.where(sizes > 0, sizes, sizes.mean()))[:, None]

        def function(scaled: Array) -> tuple[Array, Array]:
            value, gradient = smooth.value_and_gradient(scaled * units, points, smoothing)
            return value, gradient * units

        tolerance = jnp.maximum(_TOLERANCE / 2**index, 4 * info.eps)
        reach = (radius / 2 + least) / units  # A longer step can fling a centre clear of all rows.
        found = lbfgs.minimise(function, centers / units, reach, tolerance, options.iterations)
        centers = found.position * units
        inertia = tally(centers, points).inertia
        epsilon, tau, gamma = smoothing
        return centers, History(epsilon, tau, gamma, found.value, inertia, found.evaluations)

    return lax.scan(stage, centers, jnp.arange(options.stages, dtype=centers.dtype))


def _lengths(centers: Array, points: Points) -> tuple[Array, Array]:
    """The clusters' radius, and the mean margin between a row's two nearest centres."""
    _, first, second = nearest_two(centers, points)
    by_row = jnp.column_stack([first, jnp.sqrt(second) - jnp.sqrt(first)])
    square, margin = rows.mean(lambda part: part, by_row, points.weights, points.axis)
    return jnp.sqrt(square), margin
