"""Predictive variances from inducing rows, by the deterministic training conditional.

For the covariances k of a new row with the inducing rows Z,

    variance = |F k'|^2 + max(0, K(x, x) - k K(Z, Z)^-1 k' - absorbed).

The first part is the uncertainty of the values at Z, and the second is what Z leaves open. The
training rows' average of that is already in the learned noise, and so is not added again.
"""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import numerics
from jbrnn.kernels.terms import Terms
from jbrnn.latent import reduction
from jbrnn.latent.reduction import JointPrior, PriorCovariances, Reduction, Update
from jbrnn.likelihoods.sites import AnySites
from jbrnn.runtime import device


class InducingReduction(Reduction):
    """The reduction.

    Attributes:
        prior_factors: The inverse Cholesky factors of K(Z, Z), (c, M, M).
        factors: Each output's F, (q, M, M).
        absorbed: The variance that the noise has absorbed, (c,).
    """

    prior_factors: Array
    factors: Array
    absorbed: Array

    is_exact: ClassVar[bool] = False

    def describe(self) -> str:
        size = self.factors.shape[-1]
        return f"{size:,} inducing row{'s' * (size != 1)} and a kernel learned on a sample"

    def by_row(self, terms: Terms, prior: PriorCovariances, q: int) -> tuple[Array, Array]:
        spanned = reduction.explained_variances(terms, prior, self.prior_factors)
        left_open = reduction.remaining_variances(terms, prior, spanned, q)
        variances = reduction.explained_variances(terms, prior, self.factors)
        return linalg.diagonal_matrices(variances), jnp.maximum(left_open - self.absorbed[None], 0)

    def fitted_weights(self, values: Array, normals: Array) -> Array:
        interpolating = (values[:, None] @ self.prior_factors.mT) @ self.prior_factors
        return (interpolating - normals[:, None] @ self.factors)[:, 0]

    def apart_from_rows(self) -> Self:
        return self.replace(absorbed=jnp.zeros_like(self.absorbed))

    def between(self, prior: JointPrior) -> Array:
        """What Z leaves open keeps its correlations, and shrinks to the variances of `by_row`."""
        spanned = prior.cross @ self.prior_factors.mT
        left_open = prior.among - spanned @ spanned.mT
        variances = jnp.diagonal(left_open, axis1=1, axis2=2)
        variances = jnp.maximum(variances, jnp.finfo(variances.dtype).tiny)
        shrinkage = numerics.safe_sqrt(jnp.maximum(1 - self.absorbed[:, None] / variances, 0))
        loadings = prior.cross @ self.factors.mT
        return shrinkage[:, :, None] * left_open * shrinkage[:, None] + loadings @ loadings.mT

    def with_rows(self, prior: JointPrior, sites: AnySites) -> Update:
        """The new rows tell of the values at Z, which stay the only centres."""
        loadings = prior.cross @ self.factors.mT
        whitening = prior.whitening(loadings @ loadings.mT, sites)
        scaled = sites.sqrt_precision.T[:, :, None] * loadings
        ones = jnp.ones_like(self.factors[:, 0])
        shrinkage = device.batch(linalg.inverse_factor, scaled.mT @ scaled, ones)
        gains = whitening @ loadings @ self.factors
        return Update(self.replace(factors=shrinkage @ self.factors), whitening, gains.mT)
