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
    """Returns (y + sqrt(y^2 + tau^2)) / 2 and its derivative, without cancelling for y < 0."""
    length = jnp.sqrt(y * y + tau * tau)
    value = jnp.maximum(y, 0) + (tau * tau / 2) / (length + abs(y))
    return value, value / length


def newton(
    left_side: Callable[[Array], tuple[Array, Array]],
    zeros: Array,
    smoothing: Smoothing,
    stride: int = 1,
) -> Array:
    """Solves for u = z - min_i theta_i, given the equation's left side and its derivative at u.

    That side is convex and increasing, so Newton's method converges monotonically from above. It
    starts at the root for the nearest centre alone. A step of d leaves an error under d^2 / tau,
    which is checked every `stride` steps.
    """
    epsilon, tau, _ = smoothing
    precision = float(jnp.finfo(zeros.dtype).eps)

    def iterate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, _, steps = carry
        for _ in range(stride):
            value, derivative = left_side(u)
            step = (value - epsilon) / derivative
            u -= step
        excess = step - 8 * precision * abs(u) - 10 * precision**0.5 * tau
        return u, jnp.max(excess), steps + stride

    def goes_on(carry: tuple[Array, Array, Array]) -> Array:
        _, excess, steps = carry
        return (excess > 0) & (steps < _MAX_STEPS)

    first = zeros + (epsilon - tau * tau / (4 * epsilon)), tau, jnp.int32(0)
    u, _, _ = trees.loop(goes_on, iterate, first)
    return u


def sum_over_centers(values: Array) -> Array:
    """Sums (k, n) to (n,). On a CPU a product is reliably fast, where a reduction is not."""
    if device.on_cpu():
        return jnp.ones_like(values[:, 0]) @ values
    return values.sum(axis=0)


@jax.custom_jvp
def root(gaps: Array, smoothing: Smoothing) -> Array:
    """Returns each point's z - min_i theta_i, (n,), from the gaps theta - min_i theta_i, (k, n)."""

    def left_side(u: Array) -> tuple[Array, Array]:
        return jax.tree.map(sum_over_centers, phi(u[None] - gaps, smoothing.tau))

    stride = 1
    if not device.on_cpu():  # A GPU loses more by checking for convergence than by an extra step.
        stride = 4
    return newton(left_side, jnp.zeros_like(gaps[0]), smoothing, stride)


@root.defjvp
def _root_jvp(
    primals: tuple[Array, Smoothing], tangents: tuple[Array, Smoothing]
) -> tuple[Array, Array]:
    """Differentiates implicitly: the equation's total derivative is 0, which gives du."""
    gaps, smoothing = primals
    dgaps, dsmoothing = tangents
    tau = smoothing.tau
    u = root(gaps, smoothing)
    y = u[None] - gaps
    _, by_y = phi(y, tau)
    by_tau = tau / (2 * jnp.sqrt(y * y + tau * tau))
    numerator = sum_over_centers(by_y * dgaps - by_tau * dsmoothing.tau) + dsmoothing.epsilon
    return u, numerator / sum_over_centers(by_y)
