"""What the loop asks of a likelihood. Outputs f are (n, q), and targets have a row for each."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling

Learner: TypeAlias = Callable[[Array, Array, Axis | None], Scaling]  # From values and weights.


class Noise(NamedTuple):
    """A likelihood's own parameters."""

    beta: Array  # () or (q,), set by the evidence. For classes it stays 1.
    cuts: Array  # (r,), which step with the weights. Only ordered classes have any.


class Misfit(NamedTuple):
    """A likelihood's sums over rows."""

    loss: Array  # The data's term in F.
    error: Array  # E_D, the sum of squared residuals, in beta's shape.
    robust: Array | None = None  # The same with outliers counted less.


class Cuts(NamedTuple):
    """The cuts' Fisher information (r, r) and score (r,), which add up over rows."""

    information: Array
    score: Array


class Local(NamedTuple):
    """The loss near f. Its Fisher information is R'R, with R = diag(root) (I - 1 center')."""

    root: Array  # (n, q)
    sides: Array  # (n, q, 1 + r). R' times them: the score, then the information with each cut.
    cuts: Cuts
    center: Array | None = None  # (n, q)

    @classmethod
    def of(cls, root: Array, residuals: Array, center: Array | None = None) -> "Local":
        """For a likelihood without cuts."""
        none = Cuts(jnp.zeros_like(root, shape=(0, 0)), jnp.zeros_like(root, shape=(0,)))
        return cls(root, residuals[:, :, None], none, center)

    def whiten(self, slopes: Array) -> Array:
        """R slopes, for (n, q, k)."""
        if self.center is not None:
            slopes = slopes - jnp.sum(self.center[:, :, None] * slopes, axis=1, keepdims=True)
        return self.root[:, :, None] * slopes


class Likelihood(abc.ABC):
    """A hashable description, with no numbers of its own."""

    def __str__(self) -> str:
        return type(self).__name__

    @abc.abstractmethod
    def outputs(self, columns: int) -> int:
        """q, for a y of this many columns."""

    @abc.abstractmethod
    def scaling(self, usual: Learner, data: Rows) -> Scaling:
        """The units that y is fitted in."""

    @abc.abstractmethod
    def targets(self, data: Rows) -> Array:
        """Scaled y as the other methods take it."""

    @abc.abstractmethod
    def start(self, data: Rows) -> Noise: ...

    @abc.abstractmethod
    def misfit(self, f: Array, y: Array, weights: Array, noise: Noise) -> Misfit: ...

    @abc.abstractmethod
    def local(self, f: Array, y: Array, weights: Array, noise: Noise) -> Local: ...

    @abc.abstractmethod
    def log_normalizer(self, beta: Array, n: Array) -> Array:
        """The log-likelihood plus the loss: the part that the weights do not move."""

    @abc.abstractmethod
    def update(self, misfit: Misfit, beta: Array, gamma: Array, n: Array) -> Array:
        """The beta at which the evidence is stationary. gamma has beta's shape."""

    @abc.abstractmethod
    def flat(self, misfit: Misfit, data: Rows, noise: Noise) -> Array:
        """Whether the fit explains less of y than a parameter would by chance."""
