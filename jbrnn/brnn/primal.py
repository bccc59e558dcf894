"""The primal form: m x m matrices, added up over chunks of rows so that J never exists whole."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import gram
from jbrnn.brnn.curvature import Linear, Posterior
from jbrnn.brnn.likelihoods import Misfit
from jbrnn.core import device, linalg
from jbrnn.core.jacobian import Jacobian
from jbrnn.core.rows import Rows, total
from jbrnn.core.trees import pytree, static


@pytree
class Primal:
    method: gram.Gram = static()

    @classmethod
    def prepare(cls, jacobian: Jacobian) -> "Primal":
        return cls(method=gram.choose(_bordered(jacobian, jacobian.rest[:, 0])))

    @staticmethod
    def working_size(jacobian: Jacobian) -> int:
        """About how many numbers a fit holds at once, besides its data."""
        return 6 * jacobian.parameters**2

    def curvature(self, linearize: Callable[[Rows], Linear], rows: Rows) -> "PrimalCurvature":
        def sums(chunk: Rows) -> tuple[list[Array], Misfit]:
            jacobian, residuals, misfit = linearize(chunk)
            return self.method.parts(_bordered(jacobian, residuals)), misfit

        chunk = device.chunk_rows(self.method.row_width() * rows.x.dtype.itemsize)
        parts, misfit = total(sums, rows, chunk=chunk)
        product = self.method.assemble(parts)
        return PrimalCurvature(information=product[:-1, :-1], score=product[-1, :-1], misfit=misfit)


def _bordered(jacobian: Jacobian, residuals: Array) -> Jacobian:
    """[S e], whose Gram matrix holds S'e beside S'S."""
    return jacobian._replace(rest=jnp.column_stack([jacobian.rest, residuals]))


@pytree
class PrimalCurvature:
    information: Array  # S'S
    score: Array
    misfit: Misfit

    def step(self, theta: Array, precision: Array, mu: Array) -> Array:
        damped = precision + mu + self._jitter()
        return linalg.solve(self.information, damped, self.score - precision * theta)

    def posterior(self, precision: Array) -> Posterior:
        # The jitter counts as prior, so that gamma leaves out what rounding has hidden.
        inverse = linalg.invert(self.information, precision, self._jitter())
        return Posterior(PrimalCovariance(root=inverse.root), inverse.shares, inverse.log_det)

    def _jitter(self) -> Array:
        return linalg.jitter(jnp.diagonal(self.information))


@pytree
class PrimalCovariance:
    form: ClassVar[str] = "primal"
    root: Array  # H^-1 = root' root

    def variance(self, jacobian: Jacobian) -> Array:
        return jnp.sum((jacobian.dense() @ self.root.T) ** 2, axis=1)

    def row_width(self) -> int:
        return 2 * len(self.root)
