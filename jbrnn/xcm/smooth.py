"""The smoothed sum of squares, f = sum_j weight_j z_j^2, and its derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jbrnn.core import axes, rows
from jbrnn.xcm import kernel, roots
from jbrnn.xcm.points import Points, chunk, squared_distances
from jbrnn.xcm.roots import Smoothing


def value(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """f in any units, for JAX to differentiate."""
    own = fused if kernel.suits(centers, points) else plain
    centers, smoothing = axes.common((centers, smoothing), points.axis)
    return axes.add(own(centers, points._replace(axis=None), smoothing), points.axis)


def value_and_gradient(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    """f and its gradient in the centres, in one pass over points that lie about the origin."""
    term = kernel.value_and_gradient if kernel.suits(centers, points) else by_formula
    return rows.total(lambda part: term(centers, part, smoothing), points, chunk=chunk(centers))


def plain(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    """f as it is defined. Reverse mode recomputes each chunk, rather than keep them all."""

    def term(part: Points) -> Array:
        theta = jnp.sqrt(squared_distances(centers, part.x, exact=True) + smoothing.gamma**2)
        least = lax.stop_gradient(theta).min(axis=0)  # z does not depend on the shift.
        return jnp.sum(part.weights * (least + roots.root(theta - least[None], smoothing)) ** 2)

    most = chunk(centers)
    return rows.total(jax.checkpoint(term) if len(points.x) > most else term, points, chunk=most)


def by_formula(centers: Array, points: Points, smoothing: Smoothing) -> tuple[Array, Array]:
    """df/dc_i = sum_j 2 weight_j z_j (phi'_ij / sum_l phi'_lj) (c_i - x_j) / theta_ij."""
    x, weights = points.x, points.weights
    theta = jnp.sqrt(squared_distances(centers, x, exact=points.delicate) + smoothing.gamma**2)
    least = theta.min(axis=0)
    gaps = theta - least[None]
    u = roots.root(gaps, smoothing)
    z, slope = least + u, roots.phi(u[None] - gaps, smoothing.tau)[1]
    pulls = (2 * weights * z / roots.over_centers(slope))[None] * slope / theta
    moments = pulls @ jnp.column_stack([jnp.ones_like(z), x])
    return jnp.sum(weights * z**2), moments[:, :1] * centers - moments[:, 1:]


# The kernel gives the value and its first derivative in the centres. The two rules below send
# every other derivative to the plain version.


@jax.custom_jvp
def fused(centers: Array, points: Points, smoothing: Smoothing) -> Array:
    return _first_order(centers, points, smoothing)[0]


@functools.partial(fused.defjvp, symbolic_zeros=True)
def _slope(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    def dense(tangent: Any) -> Array:
        zero = isinstance(tangent, SymbolicZero)
        return jnp.zeros(tangent.shape, tangent.dtype) if zero else tangent

    if all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents[1:])):
        total, gradient = _first_order(*primals)
        return total, jnp.sum(gradient * dense(tangents[0]))
    return jax.jvp(plain, primals, jax.tree.map(dense, tangents))


_first_order = jax.custom_jvp(value_and_gradient)
_first_order.defjvp(functools.partial(jax.jvp, jax.value_and_grad(plain)))
