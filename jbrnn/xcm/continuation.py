"""Xavier's continuation method: L-BFGS on a sequence of ever less smooth problems."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.xcm import lbfgs, metrics, smooth
from jbrnn.xcm.metrics import Sphere
from jbrnn.xcm.options import Options
from jbrnn.xcm.result import History
from jbrnn.xcm.scaled import AnyPoints, ScaledPoints
from jbrnn.xcm.smoothed_distance import Smoothing

# The first stage's tolerance is relative to the value, and it halves at each stage. A start only
# has to come near a minimum, but smoothing after relocation gains by creeping down long valleys.
_START_TOLERANCE = 1e-4
_LATE_TOLERANCE = 5e-6


def solve(
    centers: Array, points: AnyPoints, options: Options, sphere: Sphere | None
) -> tuple[Array, History]:
    """Runs every stage, each from the last one's centres. Returns the centres and the history."""
    if not options.stages:
        return centers, History.empty(centers.dtype)
    info = jnp.finfo(centers.dtype)
    min_length = float(info.tiny) ** 0.4  # This is a length whose square does not underflow.
    radius, margin = _radius_and_margin(centers, points)
    if isinstance(points, ScaledPoints):
        terms = min(len(centers), smooth.NEIGHBORS)
        first_tolerance = _LATE_TOLERANCE
    else:
        terms = len(centers)
        first_tolerance = _START_TOLERANCE
    # In many dimensions the margin is far the smaller, and smoothing over more than that merges
    # centres. Every far centre adds about tau^2 / 4 to a root's equation, so k tau is limited too.
    initial_tau = jnp.minimum(jnp.minimum(radius, margin) / 4, 2 / terms) * options.smoothing

    def stage(centers: Array, index: Array) -> tuple[Array, History]:
        smoothing = Smoothing(
            epsilon=jnp.maximum(4 * initial_tau * options.epsilon_factor**index, min_length),
            tau=jnp.maximum(initial_tau * options.tau_factor**index, min_length),
            gamma=jnp.maximum(initial_tau / 100 * options.gamma_factor**index, min_length),
        )
        sizes = points.stats(centers).on(sphere, centers).sizes
        # This diagonal preconditioner makes the curvature about 1 for every centre.
        scale = lax.rsqrt(2 * jnp.where(sizes > 0, sizes, sizes.mean()))[:, None]

        def centers_at(position: Array) -> Array:
            return metrics.project(position * scale, sphere)

        def objective(position: Array) -> tuple[Array, Array]:
            trial, pull_back = jax.vjp(centers_at, position)
            value, gradient = smooth.value_and_gradient(trial, points, smoothing)
            return value, pull_back(gradient)[0]

        tolerance = jnp.maximum(first_tolerance / 2**index, 4 * info.eps)
        # A longer step can leave a centre far from all rows.
        max_step = (radius / 2 + min_length) / scale
        result = lbfgs.minimise(objective, centers / scale, max_step, tolerance, options.iterations)
        centers = centers_at(result.position)
        inertia = points.stats(centers).inertia
        epsilon, tau, gamma = smoothing
        return centers, History(epsilon, tau, gamma, result.value, inertia, result.evaluations)

    return lax.scan(stage, centers, jnp.arange(options.stages, dtype=centers.dtype))


def _radius_and_margin(centers: Array, points: AnyPoints) -> tuple[Array, Array]:
    """Returns the clusters' radius, and the mean margin between a row's two nearest centres."""
    _, first, second = points.nearest_two(centers)
    by_row = jnp.column_stack([first, jnp.sqrt(second) - jnp.sqrt(first)])
    square, margin = rows.mean(lambda part: part, by_row, points.weights, points.axis)
    return jnp.sqrt(square), margin
