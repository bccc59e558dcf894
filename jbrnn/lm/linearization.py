"""The Gauss-Newton model of the objective, which a step minimises.

F(params + step) = F + g' step + step' H step / 2,   g = A params - J'e,   H = J'J + A

e, J   The whitened residuals and the Jacobian of what they are the errors of.
A      The penalty's diagonal precision.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core.trees import pytree
from jbrnn.lm.covariance import Covariance
from jbrnn.lm.residuals import Border, Loss


class Inverse(NamedTuple):
    """What follows from inverting H = J'J + A, for a diagonal A. It is NaN where that failed.

    Attributes:
        covariance: H^-1.
        effective: The diagonal of H^-1 J'J, (m,). Its sum is the effective number of parameters.
        log_det: log|H| - log|A|.
        by_output: That sum's part for each of a row's residuals, (q,). None means equal parts.
    """

    covariance: Covariance
    effective: Array
    log_det: Array
    by_output: Array | None = None


class Curvature(Protocol):
    """J'J, as one of the solvers holds it."""

    def matvec(self, vector: Array) -> Array:
        """Returns J'J vector, (m,)."""

    def diagonal(self) -> Array:
        """Returns the diagonal of J'J, (m,)."""

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        """Returns (J'J + diag(precision + damping))^-1 times each row of scores - offsets."""

    def invert(self, precision: Array | None) -> Inverse:
        """Inverts J'J + diag(precision). With None it adds only what rounding requires."""


class RowSums(NamedTuple):
    """What a solver adds up over the rows.

    Attributes:
        scores: J' times each right-hand side, (1 + r, m).
    """

    loss: Loss
    curvature: Curvature
    scores: Array
    border: Border | None


@pytree
class Linearization:
    """The objective near `params`, with the Gauss-Newton Hessian H = J'J + diag(precision).

    Attributes:
        params, precision: (m,), with any further parameters of the border at their end.
        loss: The `Loss` there.
        curvature, scores, border: The other `RowSums`.
    """

    params: Array
    precision: Array
    loss: Loss
    curvature: Curvature
    scores: Array
    border: Border | None

    @property
    def objective(self) -> Array:
        """The loss plus the penalty."""
        return self.loss.value + self.precision @ self.params**2 / 2

    @property
    def gradient(self) -> Array:
        """The objective's gradient, (m,)."""
        score = self.scores[0]
        if self.border is not None:
            score = jnp.concatenate([score, self.border.score])
        return self.precision * self.params - score

    def matvec(self, vector: Array) -> Array:
        """Returns H vector, (m,)."""
        main, further = jnp.split(vector, [self.scores.shape[1]])
        product = self.curvature.matvec(main)
        if self.border is not None:
            coupling = self.scores[1:]
            of_further = coupling @ main + self.border.information @ further
            product = jnp.concatenate([product + further @ coupling, of_further])
        return product + self.precision * vector

    def diagonal(self) -> Array:
        """Returns H's diagonal, (m,)."""
        squares = self.curvature.diagonal().astype(self.params.dtype)
        if self.border is not None:
            squares = jnp.concatenate([squares, jnp.diagonal(self.border.information)])
        return squares + self.precision

    def damped_step(self, damping: Array) -> Array:
        """Solves (H + diag(damping)) step = -g. A border goes through its Schur complement."""
        m = self.scores.shape[1]
        main_damping = border_damping = damping
        if damping.ndim:
            main_damping, border_damping = jnp.split(damping, [m])
        coupling = self.scores[1:]
        offsets = jnp.vstack([(self.precision * self.params)[:m], jnp.zeros_like(coupling)])
        solved = self.curvature.solve(self.scores, offsets, self.precision[:m], main_damping)
        if self.border is None:
            return solved[0]
        step_alone = solved[0]
        responses = solved[1:]
        complement = self.border.information - coupling @ responses.T
        border_damping += linalg.jitter(jnp.diagonal(self.border.information))
        border_score = self.border.score - coupling @ step_alone
        border_step = linalg.solve(complement, border_damping, border_score)
        return jnp.concatenate([step_alone - border_step @ responses, border_step])
