"""Each point's smoothed distance z, the root of sum_i phi(z - theta_i) = epsilon."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees
from jbrnn.runtime import device

_MAX_STEPS = 100  # Far from the root, each step doubles the distance covered.


class Smoothing(NamedTuple):
    """The smoothing parameters. As they go to 0, z goes to the nearest centre's distance."""

    epsilon: Array
    tau: Array
    gamma: Array


def phi(y: Array, tau: Array) -> tuple[Array, Array]:
    """(y + sqrt(y^2 + tau^2)) / 2 and its slope, in a form that does not cancel for y < 0."""
    length = jnp.sqrt(y * y + tau * tau)
    value = jnp.maximum(y, 0) + (tau * tau / 2) / (length + abs(y))
    return value, value / length


def newton(
    left_side: Callable[[Array], tuple[Array, Array]],
    zeros: Array,
    smoothing: Smoothing,
    stride: int = 1,
) -> Array:
    """Solves for u = z - min_i theta_i, given the equation's left side and its slope at any u.

    That side is convex and increasing, so Newton's method converges monotonically from above. It
    starts at the root for the nearest centre alone. A step of d leaves an error under d^2 / tau,
    which is checked every `stride` steps.
    """
    epsilon, tau, _ = smoothing
    precision = float(jnp.finfo(zeros.dtype).eps)

    def iterate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, _, steps = carry
        for _ in range(stride):
            value, slope = left_side(u)
            step = (value - epsilon) / slope
            u -= step
        excess = step - 8 * precision * abs(u) - 10 * precision**0.5 * tau
        return u, jnp.max(excess), steps + stride

    first = zeros + (epsilon - tau * tau / (4 * epsilon)), tau, jnp.int32(0)
    return trees.loop(lambda carry: (carry[1] > 0) & (carry[2] < _MAX_STEPS), iterate, first)[0]


def sum_over_centers(values: Array) -> Array:
    """Sums (k, n) to (n,). On a CPU a product is reliably fast, where a reduction is not."""
    return jnp.ones_like(values[:, 0]) @ values if device.on_cpu() else values.sum(axis=0)


@jax.custom_jvp
def root(gaps: Array, smoothing: Smoothing) -> Array:
    """Each point's z - min_i theta_i, (n,), from the gaps theta - min_i theta_i, (k, n)."""

    def left_side(u: Array) -> tuple[Array, Array]:
        return jax.tree.map(sum_over_centers, phi(u[None] - gaps, smoothing.tau))

    # A GPU loses more by checking for convergence than by an extra step.
    return newton(left_side, jnp.zeros_like(gaps[0]), smoothing, 1 if device.on_cpu() else 4)


@root.defjvp
def _root_jvp(
    primals: tuple[Array, Smoothing], tangents: tuple[Array, Smoothing]
) -> tuple[Array, Array]:
    """Implicit differentiation: the equation's total derivative is 0, which gives du."""
    (gaps, smoothing), (dgaps, dsmoothing) = primals, tangents
    u = root(gaps, smoothing)
    y, tau = u[None] - gaps, smoothing.tau
    slope, by_tau = phi(y, tau)[1], tau / (2 * jnp.sqrt(y * y + tau * tau))
    numerator = sum_over_centers(slope * dgaps - by_tau * dsmoothing.tau) + dsmoothing.epsilon
    return u, numerator / sum_over_centers(slope)
