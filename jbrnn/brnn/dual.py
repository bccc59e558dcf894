"""The dual form: n x n matrices, so that neither J nor an m x m matrix exists.

By Woodbury's identity, everything about H = S'S + A follows from C = I + S A^-1 S'. The
factored layer's share of S S' is (X X') * (D D') elementwise, and X X' is computed once for the
whole fit. That layer's weights must share one alpha.
"""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.curvature import Linear, Posterior
from jbrnn.brnn.likelihoods import Misfit
from jbrnn.core import linalg
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree


@pytree
class Dual:
    input_gram: Array  # X X'

    @classmethod
    def prepare(cls, jacobian: Jacobian) -> "Dual":
        return cls(input_gram=jacobian.inputs @ jacobian.inputs.T)

    @staticmethod
    def working_size(jacobian: Jacobian) -> int:
        """About how many numbers a fit holds at once, besides its data."""
        n, rest = jacobian.rest.shape
        return 7 * n**2 + 5 * n * rest + 10 * jacobian.parameters

    def curvature(self, linearize: Callable[[Rows], Linear], rows: Rows) -> "DualCurvature":
        jacobian, residuals, misfit = linearize(rows)
        return DualCurvature(
            jacobian=jacobian,
            residuals=residuals,
            layer_kernel=self.input_gram * (jacobian.slopes @ jacobian.slopes.T),
            score=jacobian.transpose_times(residuals),
            misfit=misfit,
        )


@pytree
class DualCurvature:
    jacobian: Jacobian
    residuals: Array
    layer_kernel: Array
    score: Array
    misfit: Misfit

    def step(self, theta: Array, precision: Array, mu: Array) -> Array:
        damped = precision + mu
        shrink = -precision / damped * theta  # The step that the prior alone would take.
        kernel, jitter = self._kernel(damped)
        dual = linalg.solve(kernel, 1 + jitter, self.residuals - self.jacobian.times(shrink))
        return shrink + self.jacobian.transpose_times(dual) / damped

    def posterior(self, precision: Array) -> Posterior:
        kernel, jitter = self._kernel(precision)
        root, leverages, log_det = linalg.invert(kernel, jnp.ones_like(jitter), jitter)
        factored = self.jacobian.factored
        rest = jnp.sum((root @ self.jacobian.rest) ** 2, axis=0) / precision[factored:]
        # Gamma is also the sum of the leverages. Giving the factored layer what the other
        # parameters leave of it saves forming C^-1.
        layer = jnp.full(factored, (leverages.sum() - rest.sum()) / max(factored, 1))
        covariance = DualCovariance(root=root, jacobian=self.jacobian, precision=precision)
        return Posterior(covariance, jnp.concatenate([layer, rest]), log_det)

    def _kernel(self, precision: Array) -> tuple[Array, Array]:
        """S A^-1 S' for a diagonal precision A, and the jitter that it needs."""
        rest = self.jacobian.rest
        scaled = rest / precision[None, self.jacobian.factored :]
        diagonal = jnp.diagonal(self.layer_kernel) / precision[0] + jnp.sum(scaled * rest, axis=1)
        return self.layer_kernel / precision[0] + scaled @ rest.T, linalg.jitter(diagonal)


@pytree
class DualCovariance:
    form: ClassVar[str] = "dual"
    root: Array  # C^-1 = root' root
    jacobian: Jacobian  # S, of the training rows
    precision: Array

    def variance(self, jacobian: Jacobian) -> Array:
        (x, d, rest), train = jacobian, self.jacobian
        scaled = rest / self.precision[None, train.factored :]
        own = jnp.sum(x**2, 1) * jnp.sum(d**2, 1) / self.precision[0] + jnp.sum(scaled * rest, 1)
        layer = (x @ train.inputs.T) * (d @ train.slopes.T) / self.precision[0]
        explained = jnp.sum(((layer + scaled @ train.rest.T) @ self.root.T) ** 2, axis=1)
        return jnp.maximum(own - explained, 0)

    def row_width(self) -> int:
        return 3 * len(self.root) + self.jacobian.rest.shape[1]
