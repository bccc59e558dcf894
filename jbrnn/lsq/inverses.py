"""What the errors and the learned noise need of H^-1, for H = J'J, and how a dense H gives it."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import trees
from jbrnn.linalg.jacobian import stacked
from jbrnn.lm import bounds, qr
from jbrnn.lsq import resolution
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.resolution import Resolution
from jbrnn.lsq.term import Term


class Marginals(NamedTuple):
    """Each parameter's variance, (m,), and the covariance of those without an index."""

    variances: Array
    covariance: Array

    def scaled(self, factors: Array, shared: np.ndarray) -> "Marginals":
        """Multiplies each variance by a factor. The covariance is of the `shared` positions."""
        scales = jnp.sqrt(factors[shared])
        return Marginals(factors * self.variances, scales[:, None] * self.covariance * scales[None])


class Inverse(Protocol):
    """H^-1 at some parameters. A list has an array for each function, by its q residuals."""

    @property
    def rank(self) -> Array:
        """How many directions of the parameters the residuals determine."""

    @property
    def linearization(self) -> lm.Linearization:
        """That of the problem at those parameters."""

    def times(self, vectors: Array) -> Array:
        """Returns H^-1 vectors, (m, r), as far as rounding allows."""

    def gram_times(self, vectors: Array) -> Array:
        """Returns J' (J vectors), (m, r), which does not have the rounding of J'J."""

    def leverages(self) -> list[Array]:
        """Returns the sums over the rows of the diagonal of J H^-1 J'."""

    def column_squares(self, number: int, is_chosen: Array) -> Array:
        """Returns the diagonal of J'J, (m,), for some of one function's q residuals."""

    def resolution(self) -> Resolution:
        """Returns what rounding has hidden from the inverse."""

    def marginals(self) -> Marginals:
        """Returns those of H^-1."""

    def sandwich(self, variances: list[Array], pooled: Array) -> Marginals:
        """Returns those of H^-1 J' diag(variances) J H^-1. A free direction takes `pooled`."""


def free_parameters(problem: Sum, params: Array) -> Array:
    """Returns 0 for each parameter that its bounds fix, and 1 for the others."""
    if problem.bounds is None:
        return jnp.ones_like(params)
    return (problem.bounds[0] < problem.bounds[1]).astype(params.dtype)


class DenseInverse(NamedTuple):
    """H^-1 as R'R, which inverts H + diag(rounding). A fixed parameter has a column of zeros."""

    problem: Sum
    linearization: lm.Linearization
    root: Array
    rounding: Array
    rank: Array

    @classmethod
    def at(cls, problem: Sum, solver: lm.Solver, params: Array) -> "DenseInverse":
        is_free = free_parameters(problem, params)
        solver = solver if isinstance(solver, lm.QR) else lm.Primal()
        linearization = solver.linearize(problem, params)
        limits = jnp.finfo(params.dtype)
        diagonal = lax.stop_gradient(linearization.diagonal())
        rounding = (16 * limits.eps) ** 2 * diagonal + float(limits.tiny) ** 0.5
        held = lax.stop_gradient(bounds.holding(is_free == 0, linearization))
        inverse = solver.invert(linearization, rounding + held)
        root = inverse.covariance.inverse_factor * is_free[None]  # type: ignore[attr-defined]
        rank = jnp.round(inverse.effective.sum())
        return cls(problem, linearization, root, rounding, rank)

    @property
    def params(self) -> Array:
        return self.linearization.params

    @property
    def is_from_qr(self) -> bool:
        """Whether R has the precision of J itself, and not that of J'J."""
        return isinstance(self.linearization.curvature, qr.QRCurvature)

    def times(self, vectors: Array) -> Array:
        return self.root.T @ (self.root @ vectors)

    def gram_times(self, vectors: Array) -> Array:
        def of_chunk(jacobian: Array) -> Array:
            return stacked(jacobian).T @ (stacked(jacobian) @ vectors)

        terms = self.problem.row_sets
        return trees.total(term.over_jacobian(of_chunk, self.params) for term in terms)

    def leverages(self) -> list[Array]:
        def of_chunk(jacobian: Array) -> Array:
            return jnp.sum((jacobian @ self.root.T) ** 2, axis=(0, 2))

        return [term.over_jacobian(of_chunk, self.params) for term in self.problem.row_sets]

    def column_squares(self, number: int, is_chosen: Array) -> Array:
        def of_chunk(jacobian: Array) -> Array:
            return jnp.sum(jnp.where(is_chosen[None, :, None], jacobian**2, 0), axis=(0, 1))

        return self.problem.row_sets[number].over_jacobian(of_chunk, self.params)

    def resolution(self) -> Resolution:
        held = lax.stop_gradient(self)
        draws = held.root.T @ resolution.white_noise(len(held.root), held.root.dtype)
        return resolution.of_inverse(draws, held.gram_times, held.times)

    def marginals(self) -> Marginals:
        return self._marginals_of(self.root.T @ self.root)

    def sandwich(self, variances: list[Array], pooled: Array) -> Marginals:
        def of_term(term: Term, its_variances: Array) -> Array:
            def of_chunk(jacobian: Array) -> Array:
                whitened = jacobian @ self.root.T
                return jnp.einsum("nqa,q,nqb->ab", whitened, its_variances, whitened)

            return term.over_jacobian(of_chunk, self.params)

        # R H R' is the identity, but for what no residual moves. That keeps the huge error of R'R.
        undetermined = (self.root * self.rounding[None]) @ self.root.T
        middle = pooled * undetermined + trees.total(map(of_term, self.problem.row_sets, variances))
        return self._marginals_of(self.root.T @ middle @ self.root)

    def _marginals_of(self, covariance: Array) -> Marginals:
        variances = jnp.diagonal(covariance)
        shared = self.problem.shared_positions()
        if self.problem.indexed:
            covariance = covariance[shared][:, shared]
        if self.is_from_qr and not self.problem.learns_noise:  # Learning goes up to the rounding.
            return Marginals(variances, covariance)
        return Marginals(variances, covariance).scaled(self.resolution().inflation, shared)
