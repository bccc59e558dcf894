"""Generalized least squares: the mean function's weights, with the latent term integrated out.

    loss = r' V^-1 r / 2 + constant,   r = z - m(x; weights)

The residuals and their Jacobian are whitened against V. The problem is then ordinary least squares,
so every solver, damping rule and prior applies.
"""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jbrnn import lm
from jbrnn.core.rows import Rows
from jbrnn.latent.interface import Factorization
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm.residuals import LinearResiduals
from jbrnn.networks.mean import Mean


class GeneralizedLeastSquares(lm.Problem):
    """The problem. Its rows are not independent, so they are taken all at once.

    Attributes:
        errors_of: From the parameters and the posterior's mean at the rows to the loss's `aux`.
    """

    factorization: Factorization
    mean: Mean
    errors_of: Partial

    @property
    def rows_per_chunk(self) -> int:
        return len(self.rows.weights)

    def loss_of_rows(self, params: Array, part: Rows) -> lm.Loss:
        residuals = self.residuals_of_rows(params)
        return self._loss(params, residuals, self.factorization.whiten(residuals))

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        columns = self.jacobian_and_residuals(params)
        jacobian, residuals = jnp.split(
            self.factorization.whiten(columns), [self.mean.size], axis=2
        )
        loss = self._loss(params, columns[:, :, -1:], residuals)
        linear = LinearResiduals(Jacobian.of(jacobian), residuals, loss)
        return linear.with_idle_parameters(len(params) - self.mean.size)

    def residuals_of_rows(self, params: Array) -> Array:
        """Returns r as a column, (n, q, 1)."""
        outputs = self.mean.outputs(params, self.rows.x)
        return (self.factorization.sites.targets - outputs)[:, :, None]

    def jacobian_and_residuals(self, params: Array) -> Array:
        """Returns [J r], (n, q, m + 1)."""
        outputs, jacobian = self.mean.linearize(params, self.rows.x)
        residuals = self.factorization.sites.targets - outputs
        return jnp.concatenate([jacobian.dense(), residuals[:, :, None]], axis=2)

    def _loss(self, params: Array, residuals: Array, whitened: Array) -> lm.Loss:
        value = jnp.sum(whitened**2) / 2 + self.factorization.sites.constant.sum()
        fitted = self.factorization.fitted(self.factorization.solve(residuals)[:, :, 0])
        return lm.Loss(value, self.errors_of(params, fitted))
