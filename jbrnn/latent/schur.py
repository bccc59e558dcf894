"""Generalized least squares beside inducing rows, by the Schur complement.

The mean function's weights and the inducing weights v have a joint least-squares problem, which is
a sum over rows. Eliminating v leaves

    J' V^-1 J = J'T J - C'C,   J' V^-1 r = J'T r - C'h,
    C = W Phi'T J,   h = W (Phi'T r - G^-1 v0),   r = z - m - Phi v0,

in the symbols of `inducing.py`. So J never exists whole. The residuals are taken about a v0 that is
near the best v, and then little cancels.
"""

import dataclasses

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg, lm
from jbrnn.core import rows
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.latent.inducing import Basis, WeightPosterior, Woodbury
from jbrnn.likelihoods.sites import Sites
from jbrnn.linalg import by_output
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm.primal import PrimalCurvature
from jbrnn.lm.residuals import LinearResiduals
from jbrnn.networks.mean import Mean


class SchurComplement(lm.Problem):
    """The problem. The `values` of its rows are the sites.

    Attributes:
        center: v0, (q, M).
        errors: The `aux` of the loss, which does not follow the parameters.
    """

    basis: Basis
    weights: WeightPosterior
    mean: Mean
    center: Array
    errors: PyTree

    @classmethod
    def of(
        cls, factorization: Woodbury, mean: Mean, center: Array, errors: PyTree
    ) -> "SchurComplement":
        chex.assert_equal_shape([center, factorization.weights.leverages])
        form = factorization.form
        data = form.by_row(factorization.data, factorization.sites)
        return cls(data, form.basis, factorization.weights, mean, center, errors)

    @property
    def rows_per_chunk(self) -> int:
        return self.basis.chunk_rows(len(self.center), self.mean.size)

    def loss(self, params: Array) -> lm.Loss:
        _, value = self.best_weights(params)
        return lm.Loss(value, self.errors)

    def best_weights(self, params: Array) -> tuple[Array, Array]:
        """Returns the best v for these parameters, and the loss there."""
        h, value = self._eliminated(*super().loss(params))
        return self.center + by_output.each(jnp.matmul, h, self.weights.inverse_factors), value

    def coupling(self, params: Array) -> Array:
        """Returns C, (q, M, m)."""

        def term(part: Rows) -> Array:
            _, jacobian = self.mean.linearize(params, part.x.x)
            return self._cross_with(jacobian, part)

        return self._whitened(rows.total(term, self.rows, chunk=self.rows_per_chunk))

    def loss_of_rows(self, params: Array, part: Rows) -> lm.Loss:
        """The loss is at v0, and its `aux` is K(Z, x) T r."""
        loss, _ = self._at_center(self.mean.outputs(params, part.x.x), part)
        return loss

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        """The loss's `aux` also has K(Z, x) T J."""
        outputs, jacobian = self.mean.linearize(params, part.x.x)
        loss, residuals = self._at_center(outputs, part)
        loss = loss._replace(aux=(loss.aux, self._cross_with(jacobian, part)))
        scale = _sites_of(part).sqrt_precision[:, :, None]
        linear = LinearResiduals(jacobian.mix(scale.__mul__), residuals[:, :, None], loss)
        return linear.with_idle_parameters(len(params) - self.mean.size)

    def completed(self, linearization: lm.Linearization) -> lm.Linearization:
        value, (with_residuals, with_jacobian) = linearization.loss
        h, value = self._eliminated(value, with_residuals)
        coupling = self._whitened(with_jacobian).reshape(h.size, -1)
        curvature = linearization.curvature
        assert isinstance(curvature, PrimalCurvature)
        complement = curvature.matrix - coupling.T @ coupling
        # Products with K are whitened only after they have been added up, which magnifies their
        # rounding. With a smooth kernel and slight noise, that can exceed the complement itself.
        prior = jnp.diag(linearization.precision[: len(complement)])
        jitter = linalg.enough_jitter(complement + prior, curvature.diagonal())
        return dataclasses.replace(
            linearization,
            loss=lm.Loss(value, self.errors),
            curvature=dataclasses.replace(curvature, matrix=complement + jnp.diag(jitter)),
            scores=linearization.scores.at[0].add(-h.ravel() @ coupling),
        )

    def _at_center(self, outputs: Array, part: Rows) -> tuple[lm.Loss, Array]:
        """Returns the loss at v0, and the whitened residuals."""
        sites = _sites_of(part)
        residuals = sites.whitened_residuals(outputs + self.basis.times(part.x, self.center))
        weighted = (sites.sqrt_precision * residuals)[:, :, None]
        with_residuals = self.basis.cross_transpose_times(part.x, weighted)[:, :, 0]
        return lm.Loss(jnp.sum(residuals**2) / 2 + sites.constant.sum(), with_residuals), residuals

    def _cross_with(self, jacobian: Jacobian, part: Rows) -> Array:
        weighted = _sites_of(part).precision[:, :, None] * jacobian.dense()
        return self.basis.cross_transpose_times(part.x, weighted)

    def _eliminated(self, value: Array, with_residuals: Array) -> tuple[Array, Array]:
        """Returns h, and the loss once v has moved from v0 to its best."""
        gains = self.weights.gains
        score = by_output.each(jnp.matmul, self.basis.whitening, with_residuals)
        h = by_output.each(jnp.matmul, self.weights.inverse_factors, score - self.center / gains)
        return h, value + (jnp.sum(self.center**2 / gains) - jnp.sum(h**2)) / 2

    def _whitened(self, values: Array) -> Array:
        """Returns W U values, (q, M, k)."""
        whitened = self.basis.whitened(values)
        return by_output.each(linalg.triangle_times, self.weights.inverse_factors, whitened)


def _sites_of(part: Rows) -> Sites:
    """Chunks overlap, and the rows that have been counted then have weight 0."""
    return jax.tree.map(lambda values: rows.mask(values, part.weights), part.x.values)
