"""The posterior of a model's kernel terms, as a Gaussian process given the network's weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import device, rows
from jbrnn.core.trees import PyTree, pytree
from jbrnn.core.warping import Units, Warped
from jbrnn.kernels.base import Inputs
from jbrnn.kernels.terms import Terms


def inputs(units: Units, x: Array) -> Inputs:
    """Scaled rows, as kernels take them."""
    return Inputs(x, units.affine(x) if isinstance(units, Warped) else x)


def times(cross: Array, values: Array) -> Array:
    """Each output's matrix, or the one for all, (c, n, M), times its values, (q, M, ...)."""
    if len(cross) > 1:
        return jnp.einsum("qnm,qm...->nq...", cross, values)
    return jnp.einsum("nm,qm...->nq...", cross[0], values)


class Conditional(NamedTuple):
    """The terms' sum at some rows, (n, q), given the network's weights."""

    mean: Array
    variance: Array
    missed: Array  # More variance, which the inducing rows cannot lower.
    slopes: Array  # How the mean moves with the weights, (n, q, m).


@pytree
class Process:
    """With k = K(x, self.x), the mean is k (weights - coupling @ change), for a change of the
    network's weights, and the variance is K(x, x) - |root k|^2 + |spread k|^2.
    """

    terms: Terms
    x: Array  # The training rows or the inducing rows, scaled, (M, p).
    weights: Array  # (q, M)
    coupling: Array  # (q, M, m)
    root: Array  # (q, M, M), or (1, M, M) for all outputs.
    calibration: Array  # What multiplies a number's variances, or the means of a class's outputs.
    offset: Array  # A constant that is added to the outputs, (q,).
    beta: Array  # The fit's own, before any calibration.
    share: Array  # What the rows' weights were multiplied by.
    noise: Array | None = None  # The sites' deviations, (q, M), in the exact form.
    spread: Array | None = None  # (q, M, M), with inducing rows.
    missed: Array | None = None  # The part of `Conditional.missed` that the noise has taken in.

    @staticmethod
    def mean_of(terms: Terms, z: Inputs, weights: Array) -> Callable[[Inputs], Array]:
        features, chunk = (
            terms.features(z),
            device.chunk_rows(2 * weights.size * weights.dtype.itemsize),
        )

        def mean(x: Inputs) -> Array:
            return times(terms.matrix(terms.features(x), features), weights)

        return lambda x: rows.each(mean, x, chunk=chunk)

    def mean(self, units: Units, x: Array) -> Array:
        """With the offset, which `at` leaves out."""
        mean = self.mean_of(self.terms, inputs(units, self.x), self.weights)
        return self.offset[None] + mean(inputs(units, x))

    def at(self, units: Units, x: Array) -> Conditional:
        own, features = self._features(units, x), self._features(units, self.x)
        cross = self.terms.matrix(own, features)
        mean = times(cross, self.weights)

        def squares(root: Array) -> Array:
            return jnp.sum(times(cross, root.mT) ** 2, axis=2)

        left = jnp.maximum(self.terms.diagonal(own).T - squares(self.root), 0) + jnp.zeros_like(
            mean
        )
        slopes = -times(cross, self.coupling)
        if self.spread is None or self.missed is None:
            return Conditional(mean, left, 0 * left, slopes)
        return Conditional(
            mean, squares(self.spread), jnp.maximum(left - self.missed[None], 0), slopes
        )

    def drawn(self, units: Units, x: Array) -> Callable[[Array, Array], Array]:
        """From a key and a change of the weights to a draw's departure from the mean, (n, q).

        By Matheron's rule, that is a draw from the prior less the fit to the data that it implies.
        """
        own, features = self._features(units, x), self._features(units, self.x)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), features, own)
        cross = self.terms.matrix(own, features)

        def departure(key: Array, change: Array) -> Array:
            first, second = jax.random.split(key)
            prior = self.terms.draw(first, both, features, len(self.weights))
            known, new = jnp.split(prior, [len(self.x)], axis=1)
            normals = jax.random.normal(second, known.shape, known.dtype)
            weights = self.coupling @ change
            if self.noise is not None:
                known += self.noise * normals
            if self.spread is not None:
                weights -= (normals[:, None] @ self.spread)[:, 0]
            weights += ((known[:, None] @ self.root.mT) @ self.root)[:, 0]
            return new.T - times(cross, weights)

        return departure

    def _features(self, units: Units, x: Array) -> PyTree:
        return self.terms.features(inputs(units, x))
