"""The quadratic model that a step minimises, and the inverse of its Hessian."""

import abc
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import linalg
from jbrnn.core.jacobian import Jacobian, inner
from jbrnn.core.parts import TracedPart
from jbrnn.core.trees import pytree
from jbrnn.lm.problem import Loss


class Covariance(TracedPart):
    """H^-1, for H = J'J + diag(precision). A subclass gives `matvec` and `sample`."""

    _name: ClassVar[str] = "custom"

    @abc.abstractmethod
    def matvec(self, vector: Array) -> Array:
        """H^-1 vector, (m,)."""

    @abc.abstractmethod
    def sample(self, key: Array) -> Array:
        """A normal vector of mean 0 with this covariance, (m,)."""

    def _of_outputs(self, jacobian: Jacobian) -> Array:
        """J H^-1 J' for each row, (n, q, q)."""
        return inner(jax.vmap(jax.vmap(self.matvec))(jacobian.dense()), jacobian.dense())

    def _between(self, rows: Array) -> Array:
        """J H^-1 J' for these rows of J, (k, m)."""
        return jax.vmap(self.matvec)(rows) @ rows.T

    def _row_width(self, m: int) -> int:
        """About how many numbers `_of_outputs` works with for each row and output."""
        return 2 * m

    def _given(self, rows: Array, residuals: Array) -> tuple["Covariance", Array]:
        """With more rows in J, (k, m), and the step that fits their residuals, (k,)."""
        solved = jax.vmap(self.matvec)(rows)
        root = linalg.inverse_root(solved @ rows.T, jnp.ones_like(residuals))
        found = Updated(self, root @ rows, root @ solved, root)
        return found, (root @ residuals) @ found.gain


class Updated(Covariance):
    """A covariance V after more rows J: V - gain' gain, where root' root = (I + J V J')^-1."""

    _name: ClassVar[str] = "with rows added"
    base: Covariance
    whitened: Array  # root J
    gain: Array  # root J V
    root: Array

    def matvec(self, vector: Array) -> Array:
        return self.base.matvec(vector) - (self.gain @ vector) @ self.gain

    def sample(self, key: Array) -> Array:
        first, second = jax.random.split(key)
        noise = self.root @ jax.random.normal(second, (len(self.root),), self.root.dtype)
        return (drawn := self.base.sample(first)) - (self.whitened @ drawn + noise) @ self.gain

    def _of_outputs(self, jacobian: Jacobian) -> Array:
        taken = jnp.moveaxis(jax.vmap(jacobian.times)(self.gain), 0, 2)
        return self.base._of_outputs(jacobian) - inner(taken, taken)

    def _row_width(self, m: int) -> int:
        return self.base._row_width(m) + 2 * self.root.shape[-1]


class Inverse(NamedTuple):
    """What follows from inverting H = J'J + A, for a diagonal A. It is NaN where that failed.

    Attributes:
        covariance: H^-1.
        effective: The diagonal of H^-1 J'J, (m,). Its sum is the effective number of parameters.
        log_det: log|H| - log|A|.
        by_output: That sum's share for each of a row's residuals, (q,). None means equal shares.
    """

    covariance: Covariance
    effective: Array
    log_det: Array
    by_output: Array | None = None


class Curvature(Protocol):
    """J'J, in the primal or the dual form."""

    def matvec(self, vector: Array) -> Array: ...

    def diagonal(self) -> Array: ...

    def solve(self, scores: Array, offsets: Array, precision: Array, damping: Array) -> Array:
        """(J'J + diag(precision + damping))^-1 (scores - offsets), by row, or NaN."""

    def invert(self, precision: Array | None) -> Inverse: ...


@pytree
class Linearization:
    """The objective near `params`, with the Gauss-Newton Hessian H = J'J + diag(precision).

    Attributes:
        params, precision: (m,).
        loss: The `Loss` there.
    """

    params: Array
    precision: Array
    loss: Loss
    _curvature: Curvature
    _scores: Array  # J' times each of `Linear.sides`.
    _border: tuple[Array, Array] | None

    @property
    def objective(self) -> Array:
        """The loss plus the penalty."""
        return self.loss.value + self.precision @ self.params**2 / 2

    @property
    def gradient(self) -> Array:
        """The objective's, (m,)."""
        score = jnp.concatenate([self._scores[0], *(self._border or ())[1:]])
        return self.precision * self.params - score

    def matvec(self, vector: Array) -> Array:
        """H vector, (m,)."""
        main, rest = jnp.split(vector, [self._scores.shape[1]])
        product, coupling = self._curvature.matvec(main), self._scores[1:]
        if self._border is not None:
            product = jnp.r_[product + rest @ coupling, coupling @ main + self._border[0] @ rest]
        return product + self.precision * vector

    def diagonal(self) -> Array:
        """H's diagonal, (m,)."""
        corner = map(jnp.diagonal, (self._border or ())[:1])
        squares = self._curvature.diagonal().astype(self.params.dtype)
        return jnp.concatenate([squares, *corner]) + self.precision

    def _solve(self, damping: Array) -> Array:
        """The exact step. A border is eliminated through its Schur complement."""
        coupling, m = self._scores[1:], self._scores.shape[1]
        main, rest = jnp.split(damping, [m]) if damping.ndim else (damping, damping)
        offsets = jnp.vstack([(self.precision * self.params)[:m], jnp.zeros_like(coupling)])
        solved = self._curvature.solve(self._scores, offsets, self.precision[:m], main)
        if self._border is None:
            return solved[0]
        (corner, score), alone, responses = self._border, solved[0], solved[1:]
        rest += linalg.jitter(jnp.diagonal(corner))
        border = linalg.solve(corner - coupling @ responses.T, rest, score - coupling @ alone)
        return jnp.concatenate([alone - border @ responses, border])
