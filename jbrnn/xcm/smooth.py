"""The smoothed sum of squares, f = sum_j weight_j z_j^2, and its derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jbrnn.core import axes, rows
from jbrnn.xcm import smooth_kernel
from jbrnn.xcm.points import Points, chunk_size, squared_distances
from jbrnn.xcm.scaled import AnyPoints, ScaledPoints
from jbrnn.xcm.smoothed_distance import Smoothing, phi, root, sum_over_centers

NEIGHBORS = 2  # More of a row's nearest centres cost more, and end no lower.


def value(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """Returns f in any units, in a form that JAX can differentiate."""
    implementation: Callable[[Array, Points, Smoothing], Array] = reference
    if smooth_kernel.is_preferred(centers, points):
        implementation = fused
    centers, smoothing = axes.common((centers, smoothing), points.axis)
    return axes.add(implementation(centers, points._replace(axis=None), smoothing), points.axis)


def value_and_gradient(
    centers: Array, points: AnyPoints, smoothing: Smoothing
) -> tuple[Array, Array]:
    """Returns f and its gradient in the centres, from one pass over points near the origin."""
    if isinstance(points, ScaledPoints):
        return over_neighbors(centers, points, smoothing)
    term = closed_form
    if smooth_kernel.is_preferred(centers, points):
        term = smooth_kernel.value_and_gradient
    chunk = chunk_size(centers)
    return rows.total(lambda part: term(centers, part, smoothing), points, chunk=chunk)


def reference(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """Returns f as it is defined. Reverse mode recomputes each chunk, and does not keep them."""

    def term(part: Points) -> Array:
        theta = jnp.sqrt(squared_distances(centers, part.x, exact=True) + smoothing.gamma**2)
        min_theta = lax.stop_gradient(theta).min(axis=0)  # z does not depend on the shift.
        z = min_theta + root(theta - min_theta[None], smoothing)
        return jnp.sum(part.weights * z**2)

    chunk = chunk_size(centers)
    if len(points.x) > chunk:
        return rows.total(jax.checkpoint(term), points, chunk=chunk)
    return rows.total(term, points, chunk=chunk)


def closed_form(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    """Returns f and its gradient (k, d) for one chunk of points.

    df/dc_i = sum_j 2 weight_j z_j (phi'_ij / sum_l phi'_lj) (c_i - x_j) / theta_ij.
    """
    squares = squared_distances(centers, points.x, exact=points.needs_exact)
    total, coefficients = _terms(squares, points.weights, smoothing)
    moments = coefficients @ jnp.column_stack([jnp.ones_like(points.weights), points.x])
    return total, moments[:, :1] * centers - moments[:, 1:]


def over_neighbors(
    centers: Array, points: ScaledPoints, smoothing: Smoothing
) -> tuple[Array, Array]:
    """Returns `closed_form`, where only a row's few nearest centres take part in its equation."""
    # The barriers keep XLA from fusing the roots' arithmetic into the gathers of the sums.
    neighbors = points.nearest(centers, min(NEIGHBORS, len(centers)))
    labels, squares = lax.optimization_barrier(neighbors)
    total, coefficients = _terms(jnp.stack(squares), points.weights, smoothing)
    moments = points.sums(lax.optimization_barrier([*coefficients]), labels, len(centers))
    return axes.add(total, points.axis), moments[:, :1] * centers - moments[:, 1:]


def memberships(squares: Array, smoothing: Smoothing) -> Array:
    """Returns dz_j / dtheta_ij from the squared distances (k, n). Each column adds up to 1."""
    _, _, dphi = _solved(squares, smoothing)
    return dphi / sum_over_centers(dphi)[None]


def _terms(squares: Array, weights: Array, smoothing: Smoothing) -> tuple[Array, Array]:
    """Returns f, and what multiplies each c_i - x_j in its gradient, (k, n)."""
    theta, z, dphi = _solved(squares, smoothing)
    coefficients = (2 * weights * z / sum_over_centers(dphi))[None] * dphi / theta
    return jnp.sum(weights * z**2), coefficients


def _solved(squares: Array, smoothing: Smoothing) -> tuple[Array, Array, Array]:
    """Returns theta (k, n), z (n,), and phi's derivatives at the root (k, n)."""
    theta = jnp.sqrt(squares + smoothing.gamma**2)
    min_theta = theta.min(axis=0)
    gaps = theta - min_theta[None]
    u = root(gaps, smoothing)
    _, dphi = phi(u[None] - gaps, smoothing.tau)
    return theta, min_theta + u, dphi


# The kernel gives the value and its first derivative in the centres. The two rules below send
# every other derivative to the reference.


@jax.custom_jvp
def fused(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """Returns f from the kernel."""
    return _first_order(centers, points, smoothing)[0]


@functools.partial(fused.defjvp, symbolic_zeros=True)
def _fused_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    def dense(tangent: Any) -> Array:
        if isinstance(tangent, SymbolicZero):
            return jnp.zeros(tangent.shape, tangent.dtype)
        return tangent

    if all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents[1:])):
        total, gradient = _first_order(*primals)
        return total, jnp.sum(gradient * dense(tangents[0]))
    return jax.jvp(reference, primals, jax.tree.map(dense, tangents))


_first_order = jax.custom_jvp(value_and_gradient)
_first_order.defjvp(functools.partial(jax.jvp, jax.value_and_grad(reference)))
