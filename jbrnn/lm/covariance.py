"""The covariance H^-1 of Laplace's approximation, and its update for more rows.

With k more rows J in the Jacobian, Woodbury's identity gives

    (H + J'J)^-1 = H^-1 - G'G,   G = W J H^-1,   W'W = (I + J H^-1 J')^-1.
"""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.parts import TracedPart
from jbrnn.linalg.jacobian import Jacobian, inner


class Covariance(TracedPart):
    """H^-1, for H = J'J + diag(precision). A subclass gives `matvec` and `sample`."""

    form_name: ClassVar[str] = "custom"
    grows_with_rows: ClassVar[bool] = True

    @abc.abstractmethod
    def matvec(self, vector: Array) -> Array:
        """Returns H^-1 vector, (m,)."""

    @abc.abstractmethod
    def sample(self, key: Array) -> Array:
        """Returns a normal vector of mean 0 with this covariance, (m,)."""

    def of_outputs(self, jacobian: Jacobian) -> Array:
        """Returns J H^-1 J' for each row, (n, q, q)."""
        columns = jacobian.dense()
        return inner(jax.vmap(jax.vmap(self.matvec))(columns), columns)

    def between_rows(self, jacobian_rows: Array) -> Array:
        """Returns J H^-1 J', (k, k), for these rows of J, (k, m)."""
        return jax.vmap(self.matvec)(jacobian_rows) @ jacobian_rows.T

    def numbers_per_output(self, m: int) -> int:
        """Returns about how many numbers `of_outputs` works with for each row and output."""
        return 2 * m

    def with_rows(self, jacobian_rows: Array, residuals: Array) -> tuple["Covariance", Array]:
        """Adds rows to J, (k, m). It also returns the step that fits their residuals, (k,)."""
        updated = self.with_empty_rows(0, jacobian_rows[0])
        return updated.with_rows(jacobian_rows, residuals)

    def with_empty_rows(self, count: int, like: Array) -> "Covariance":
        """Returns the same covariance in the shapes that so many more rows of J would give it.

        Args:
            count: A negative one takes empty rows away again.
            like: Any array of a row's shape and dtype, (m,).
        """
        none = like[None][:0]
        return UpdatedCovariance(self, none, none, none[:, :0]).with_empty_rows(count, like)


class UpdatedCovariance(Covariance):
    """A covariance after more rows.

    Attributes:
        base: H^-1.
        whitened_rows: W J, (k, m).
        gain: G, (k, m).
        inverse_factor: W, (k, k).
    """

    form_name: ClassVar[str] = "with rows added"
    base: Covariance
    whitened_rows: Array
    gain: Array
    inverse_factor: Array

    def matvec(self, vector: Array) -> Array:
        return self.base.matvec(vector) - (self.gain @ vector) @ self.gain

    def sample(self, key: Array) -> Array:
        """Draws by Matheron's rule: from the base, less the fit to the rows that this implies."""
        base_key, noise_key = jax.random.split(key)
        drawn = self.base.sample(base_key)
        noise = jax.random.normal(noise_key, (len(self.gain),), self.gain.dtype)
        return drawn - (self.whitened_rows @ drawn + self.inverse_factor @ noise) @ self.gain

    def of_outputs(self, jacobian: Jacobian) -> Array:
        explained = jnp.moveaxis(jax.vmap(jacobian.times)(self.gain), 0, 2)
        return self.base.of_outputs(jacobian) - inner(explained, explained)

    def numbers_per_output(self, m: int) -> int:
        return self.base.numbers_per_output(m) + 2 * self.inverse_factor.shape[-1]

    def with_rows(self, jacobian_rows: Array, residuals: Array) -> tuple[Covariance, Array]:
        """The new rows extend W, as they would extend a Cholesky factor's inverse."""
        solved = jax.vmap(self.matvec)(jacobian_rows)
        whitening = linalg.inverse_factor(solved @ jacobian_rows.T, jnp.ones_like(residuals))
        on_old_rows = -whitening @ (jacobian_rows @ self.gain.T)
        whitened = whitening @ jacobian_rows + on_old_rows @ self.whitened_rows
        gain = whitening @ solved
        old_rows = jnp.pad(self.inverse_factor, ((0, 0), (0, len(residuals))))
        new_rows = jnp.hstack([on_old_rows @ self.inverse_factor, whitening])
        updated = UpdatedCovariance(
            base=self.base,
            whitened_rows=jnp.vstack([self.whitened_rows, whitened]),
            gain=jnp.vstack([self.gain, gain]),
            inverse_factor=jnp.vstack([old_rows, new_rows]),
        )
        return updated, (whitening @ residuals) @ gain

    def with_empty_rows(self, count: int, like: Array) -> Covariance:
        return UpdatedCovariance(
            base=self.base,
            whitened_rows=trees.pad_front(self.whitened_rows, count),
            gain=trees.pad_front(self.gain, count),
            inverse_factor=trees.pad_front(self.inverse_factor, count, count),
        )
