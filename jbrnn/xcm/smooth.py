"""The smoothed sum of squares, f = sum_j weight_j z_j^2, and its derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jbrnn.core import axes, rows
from jbrnn.xcm import roots, smooth_kernel
from jbrnn.xcm.points import Points, chunk_size, squared_distances
from jbrnn.xcm.roots import Smoothing
from jbrnn.xcm.scaled import AnyPoints, ScaledPoints

NEIGHBORS = 2  # More of a row's nearest centres cost more, and end no lower.


def value(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """f in any units, for JAX to differentiate."""
    implementation = fused if smooth_kernel.is_preferred(centers, points) else reference
    centers, smoothing = axes.common((centers, smoothing), points.axis)
    return axes.add(implementation(centers, points._replace(axis=None), smoothing), points.axis)


def value_and_gradient(
    centers: Array, points: AnyPoints, smoothing: Smoothing
) -> tuple[Array, Array]:
    """f and its gradient in the centres, in one pass. The points must be near the origin."""
    if isinstance(points, ScaledPoints):
        return over_neighbors(centers, points, smoothing)
    term = (
        smooth_kernel.value_and_gradient
        if smooth_kernel.is_preferred(centers, points)
        else closed_form
    )
    chunk = chunk_size(centers)
    return rows.total(lambda part: term(centers, part, smoothing), points, chunk=chunk)


def reference(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """f as it is defined. Reverse mode recomputes each chunk, rather than keeping them all."""

    def term(part: Points) -> Array:
        theta = jnp.sqrt(squared_distances(centers, part.x, exact=True) + smoothing.gamma**2)
        min_theta = lax.stop_gradient(theta).min(axis=0)  # z does not depend on the shift.
        z = min_theta + roots.root(theta - min_theta[None], smoothing)
        return jnp.sum(part.weights * z**2)

    chunk = chunk_size(centers)
    return rows.total(jax.checkpoint(term) if len(points.x) > chunk else term, points, chunk=chunk)


def closed_form(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    """df/dc_i = sum_j 2 weight_j z_j (phi'_ij / sum_l phi'_lj) (c_i - x_j) / theta_ij."""
    x, weights = points.x, points.weights
    squares = squared_distances(centers, x, exact=points.needs_exact)
    total, coefficients = _terms(squares, weights, smoothing)
    moments = coefficients @ jnp.column_stack([jnp.ones_like(weights), x])
    return total, moments[:, :1] * centers - moments[:, 1:]


def over_neighbors(
    centers: Array, points: ScaledPoints, smoothing: Smoothing
) -> tuple[Array, Array]:
    """`closed_form`, where only a row's few nearest centres take part in its equation."""
    labels, squares = points.nearest(centers, min(NEIGHBORS, len(centers)))
    total, coefficients = _terms(jnp.stack(squares), points.weights, smoothing)
    moments = points.sums([*coefficients], labels, len(centers))
    return axes.add(total, points.axis), moments[:, :1] * centers - moments[:, 1:]


def memberships(squares: Array, smoothing: Smoothing) -> Array:
    """dz_j / dtheta_ij, from the squared distances (k, n). Each column adds up to 1."""
    slope = _solved(squares, smoothing)[2]
    return slope / roots.sum_over_centers(slope)[None]


def _terms(squares: Array, weights: Array, smoothing: Smoothing) -> tuple[Array, Array]:
    """f, and what multiplies each c_i - x_j in its gradient."""
    theta, z, slope = _solved(squares, smoothing)
    coefficients = (2 * weights * z / roots.sum_over_centers(slope))[None] * slope / theta
    return jnp.sum(weights * z**2), coefficients


def _solved(squares: Array, smoothing: Smoothing) -> tuple[Array, Array, Array]:
    """theta, z, and phi's slopes at the root."""
    theta = jnp.sqrt(squares + smoothing.gamma**2)
    min_theta = theta.min(axis=0)
    gaps = theta - min_theta[None]
    u = roots.root(gaps, smoothing)
    return theta, min_theta + u, roots.phi(u[None] - gaps, smoothing.tau)[1]


# The kernel gives the value and its first derivative in the centres. The two rules below send
# every other derivative to the reference.


@jax.custom_jvp
def fused(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    return _first_order(centers, points, smoothing)[0]


@functools.partial(fused.defjvp, symbolic_zeros=True)
def _fused_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    def dense(tangent: Any) -> Array:
        zero = isinstance(tangent, SymbolicZero)
        return jnp.zeros(tangent.shape, tangent.dtype) if zero else tangent

    if all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents[1:])):
        total, gradient = _first_order(*primals)
        return total, jnp.sum(gradient * dense(tangents[0]))
    return jax.jvp(reference, primals, jax.tree.map(dense, tangents))


_first_order = jax.custom_jvp(value_and_gradient)
_first_order.defjvp(functools.partial(jax.jvp, jax.value_and_grad(reference)))
