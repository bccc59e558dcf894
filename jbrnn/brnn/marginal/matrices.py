"""The covariances between traits as a fit's parameters, and Newton's step on them.

The parameters are the roots of each term's matrix, then those of the noise's, and then the logs of
any lengths.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.marginal import newton
from jbrnn.brnn.marginal.newton import UNIT, Newton, Roots
from jbrnn.core import linalg
from jbrnn.core.trees import pytree, static
from jbrnn.kernels import covariances

_LEAST = 1e-3  # A root of 0 has no slope, and could never grow again.
_LEAST_MU = 1e-6


@pytree
class Matrices:
    units: Array  # The deviations that each matrix is measured in, (terms + 1, q).
    least: Array  # What is added to the noise's diagonal, (q,).
    rank: int = static()

    @classmethod
    def starting(
        cls, variances: Array, correlations: Array, total: Array, rank: int
    ) -> tuple["Matrices", Array]:
        """With the roots of these matrices. `total` is each trait's whole variance."""
        units = variances.at[:-1].add(variances[-1:])
        rounding = max(1e-8, 300 * float(jnp.finfo(units.dtype).eps))
        roots = jnp.sqrt(variances / units)[:, :, None] * covariances.roots_near(correlations, rank)
        return cls(units=jnp.sqrt(units), least=rounding * total, rank=rank), roots / UNIT

    @property
    def are_free(self) -> bool:
        return self.rank == len(self.least)

    def split(self, params: Array) -> tuple[Array, Array]:
        """Into the roots and the lengths' logs."""
        shape = *self.units.shape, self.rank + (not self.are_free)
        roots, lengths = jnp.split(params, [math.prod(shape)])
        return roots.reshape(shape), lengths

    def at(self, params: Array) -> Array:
        """(terms + 1, q, q)"""
        found = covariances.of(UNIT * self.split(params)[0] * self.units[:, :, None], self.rank)
        return found.at[-1].add(jnp.diag(self.least))

    def with_noise(self, params: Array, variances: Array) -> Array:
        roots, lengths = self.split(params)
        factor = jnp.sqrt(variances / jnp.diagonal(self.at(params)[-1]))
        return jnp.r_[roots.at[-1].multiply(factor[:, None]).ravel(), lengths]

    def values(self, params: Array) -> Array:
        """What a step's quadratic model is in: free matrices' entries, or else the roots."""
        if not self.are_free:
            return params
        a, b = np.triu_indices(self.rank)
        entries = self.at(params)[:, a, b] / (UNIT * self.units[:, a] * self.units[:, b])
        return jnp.r_[entries.ravel(), self.split(params)[1]]

    def changes(self, params: Array) -> Array:
        """The matrices' derivatives in those values, without the lengths', (terms + 1, q, q, k)."""
        if not self.are_free:
            return jax.jacfwd(self.at)(params)[..., : self.split(params)[0].size]
        unit = UNIT * self.units[:, :, None, None] * self.units[:, None, :, None]
        return unit * covariances.entries(*self.units.shape).astype(params.dtype)

    def step(
        self,
        last: Newton,
        params: Array,
        slopes: Array,
        gradient: Array,
        hessian: Array,
        room: Array,
    ) -> tuple[Newton, Array]:
        """The step and the new parameters. `slopes` are in the matrices, the rest in `values`."""
        (roots, lengths), changes = self.split(params), self.changes(params)
        # The noise's own log-determinant has this curvature besides, so it never turns singular.
        noise, own = self.at(params)[-1:], changes[-1]
        inverse = linalg.solve_each(noise, linalg.diagonals(jnp.ones_like(noise[:, 0])))[0]
        barrier = jnp.einsum("ab,bci,cd,daj->ij", _rising(slopes[-1]), own, inverse, own)
        hessian += jnp.pad(linalg.unfolded(barrier), (0, len(lengths)))

        def bend(slopes: Array) -> Array:
            rising = jax.lax.map(_rising, slopes)
            return jax.hessian(lambda at: jnp.vdot(rising, self.at(at)))(params)

        if not self.are_free:
            step = newton.step(last, gradient, hessian + bend(slopes), 0 * hessian, room, _LEAST_MU)
            roots, lengths = self.split(params + step.step)
            roots = jnp.where(abs(roots) < _LEAST**2, _LEAST**2, roots)
            return step, jnp.r_[roots.ravel(), lengths]
        duals = changes / jnp.sum(changes**2, axis=(0, 1, 2), keepdims=True)
        values, vectors = jax.lax.map(linalg.eigenpairs, roots @ roots.mT)
        point = jnp.r_[jnp.ravel(vectors * jnp.sqrt(values + _LEAST**2)[:, None]), lengths]
        given = Roots(point, self.values, lambda slope: bend(duals @ slope[: duals.shape[3]]))
        room = room.at[:, roots.size :].set(room[:, roots.size :].clip(-1, 1))
        start = self.values(params)
        step, change = newton.bounded_step(last, start, gradient, hessian, given, room, _LEAST_MU)
        return step, point + change


def _rising(slopes: Array) -> Array:
    """A symmetric matrix without its negative eigenvalues."""
    values, vectors = linalg.eigenpairs(slopes)
    return (vectors * values[None]) @ vectors.T
