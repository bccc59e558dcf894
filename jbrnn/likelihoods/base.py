"""The interface of a likelihood, and all that follows from it by automatic differentiation."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jbrnn.core import checks, linalg, rows, scaling
from jbrnn.core.parts import Part
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.warping import Units


class Noise(NamedTuple):
    """A likelihood's own parameters.

    Attributes:
        beta: A scalar, or (q,) where each output has its own. It stays 1 unless it is learned.
        thresholds: (k - 1,) for ordered classes, and otherwise empty.
    """

    beta: Array
    thresholds: Array


class Errors(NamedTuple):
    """Sums over rows, by column of y."""

    squared: Array  # Of the residuals.
    for_beta: Array | None = None  # What beta's update needs, if not that.


class Quadratic(NamedTuple):
    """The loss near the outputs f, (n, q), as |e - R change|^2 / 2. R'R is the information."""

    whiten: Callable[[Array], Array]  # Multiplies (n, q, k) by R.
    sides: Array  # e, and then the thresholds' columns, with `border` as in `lm.problem.Linear`.
    border: tuple[Array, Array] | None = None

    @classmethod
    def diagonal(cls, root: Array, residuals: Array) -> "Quadratic":
        return cls(lambda slopes: root[:, :, None] * slopes, residuals[:, :, None])


class Likelihood(Part):
    """How one row's target y, (c,), scatters about the network's outputs f, (q,).

    A subclass gives `log_prob` and `mean`, and gets y in its own units. Its fields are compiled in.

    Attributes:
        learns_beta: Whether the evidence sets `noise.beta`, which grows as the noise falls.
    """

    learns_beta: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        changed = {"log_prob", "mean", "information", "std", "cdf"}.intersection(vars(cls))
        if changed and cls._loss is not Likelihood._loss and cls.__module__[:6] != "jbrnn.":
            raise TypeError(
                f"The built-in likelihoods use closed forms in place of {min(changed)}. Let "
                f"{cls.__name__} subclass jbrnn.likelihoods.Likelihood itself."
            )
        if not callable(cls.outputs):
            raise TypeError("outputs is a method: def outputs(self, columns): return 2")

    def __str__(self) -> str:
        return type(self).__name__

    @abc.abstractmethod
    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        """The log density of y: of each column, (c,), or of all together."""

    @abc.abstractmethod
    def mean(self, f: Array, noise: Noise) -> Array:
        """The mean of y, (c,)."""

    def outputs(self, columns: int) -> int:
        """q, for a y of c columns."""
        return columns

    def information(self, y: Array, f: Array, noise: Noise) -> Array:
        """The Fisher information about f, (q, q).

        The default is the curvature where y is at its mean, which is exact in an exponential
        family. An output with no curvature there, such as a scale, takes its squared score.
        """
        mean, near = self._mean(f, noise), self._near_mean(f, noise)
        second = jax.hessian(self._total, 1)
        hessian, change = jax.jvp(lambda y: second(y, f, noise), [near], [mean - near])
        curvature = -hessian - jnp.where(jnp.any(near != mean), change, 0)
        curved = (jnp.diagonal(curvature) > 0) & jnp.isfinite(jnp.diagonal(curvature))
        squares = jnp.diag(jax.grad(self._total, 1)(y, f, noise) ** 2)
        return jnp.where(curved[:, None] & curved[None], curvature, squares)

    def std(self, f: Array, noise: Noise) -> Array:
        """The standard deviation of y, (c,). The default is exact in an exponential family."""
        slopes = jax.jacfwd(self._mean)(f, noise)
        information = _definite(self.information(self._near_mean(f, noise), f, noise))
        solved = linalg.solve_each(information[None], slopes.T[None])[0]
        return scaling.root(jnp.sum(slopes * solved.T, axis=1))

    def cdf(self, y: Array, f: Array, noise: Noise) -> Array:
        """Each column's probability of y or less, (c,), for intervals. By default a normal's."""
        return special.ndtr((y - self._mean(f, noise)) / self.std(f, noise))

    # The rest works on many rows, with weights (n,). The built-in likelihoods have closed forms.

    def log_normalizer(self, beta: Array, n: Array) -> Array:
        """The log-likelihood plus the loss: any part of it that the loss leaves out."""
        return jnp.zeros_like(n)

    def _left_out(self, errors: Errors, beta: Array) -> Array | float:
        """Any part of minus the log-likelihood that the outputs move and the loss leaves out."""
        return 0.0

    def _scaling(self, usual: Scaler, data: Rows) -> Scaling:
        """The units that y is fitted in."""
        return scaling.identity(data.y, data.weights)

    def _targets(self, raw: Rows, units: Units) -> Array:
        """y as the other methods take it, (n, c), with zeros in the rows of weight 0."""
        y = rows.mask(units.apply(rows.mask(raw.y, raw.weights)), raw.weights)
        return y.reshape(len(y), -1)

    def _offsets(self, units: Units, x: Array) -> Array | float:
        """What the outputs for unscaled rows lack of the f that `mean` takes."""
        return 0.0

    def _allows(self, raw: Rows) -> Array | None:
        """Which rows are possible, where that is known before the fit."""
        return None

    def _start(self, data: Rows) -> Noise:
        return Noise(jnp.ones((), data.y.dtype), jnp.zeros(0, data.y.dtype))

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        f, y, means = self._in_support(f, y, weights, noise)

        def loss(beta: Array) -> Array:
            return -weights @ jax.vmap(self._total, (0, 0, None))(y, f, noise._replace(beta=beta))

        def slope(beta: Array) -> Array:
            return jax.jvp(loss, [beta], [beta])[1]  # In log beta.

        slopes = jnp.stack(jax.jvp(slope, [noise.beta], [noise.beta])) if self.learns_beta else None
        return loss(noise.beta), Errors(jnp.squeeze(rows.sums((y - means) ** 2, weights)), slopes)

    def _next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        """A Newton step towards where the loss falls by gamma / 2 for each unit of log beta."""
        assert errors.for_beta is not None
        excess, curvature = errors.for_beta[0] + gamma / 2, errors.for_beta[1]
        ratio = jnp.where(curvature > 0, 1 - excess / curvature, 2 ** -jnp.sign(excess))
        return beta * jnp.maximum(ratio, 0.1)

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        f, y, _ = self._in_support(f, y, weights, noise)
        scores = jax.vmap(jax.grad(self._total, 1), (0, 0, None))(y, f, noise)
        information = jax.vmap(self.information, (0, 0, None))(y, f, noise)
        checks.shaped(f"{self}.information", information[0], (f.shape[1], f.shape[1]))
        information = jax.vmap(_definite)(information)
        roots = scaling.root(weights)[:, None, None] * linalg.square_root(information).mT
        sides = roots @ linalg.solve_each(information, scores[:, :, None])
        return Quadratic(lambda slopes: roots @ slopes, sides)

    def _is_flat(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        """Whether the fit explains less of y than a parameter would by chance."""
        _, y, weights, axis, _ = data
        mean = rows.mean(lambda part: part, y, weights, axis)
        variance = rows.mean(lambda part: (part - mean[None]) ** 2, y, weights, axis)
        return jnp.all(errors.squared >= (rows.count(weights, axis) - 0.5) * variance)

    def _in_support(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, ...]:
        """f, y and the means, with values in the rows of weight 0 that cannot give NaN."""
        f = rows.mask(f, weights, 1)
        means = jax.vmap(self._mean, (0, None))(f, noise)
        checks.shaped(f"{self}.mean", means[0], y.shape[1:])
        filler = jax.lax.stop_gradient(jax.vmap(self._near_mean, (0, None))(f, noise))
        return f, jnp.where(weights[:, None] > 0, y, filler), means

    def _near_mean(self, f: Array, noise: Noise) -> Array:
        """The mean, or the nearest whole number if the density is only for those."""
        mean = self._mean(f, noise)
        return jnp.where(jnp.isfinite(self._total(mean, f, noise)), mean, mean.round())

    def _mean(self, f: Array, noise: Noise) -> Array:
        return jnp.atleast_1d(self.mean(f, noise))

    def _total(self, y: Array, f: Array, noise: Noise) -> Array:
        logs = self.log_prob(y, f, noise)
        checks.shaped(f"{self}.log_prob", logs, y.shape, ())
        return jnp.sum(logs)


def _definite(information: Array) -> Array:
    """With enough added to its diagonal that it can be factorized and inverted."""
    eps, diagonal = jnp.finfo(information.dtype).eps, jnp.diagonal(information)
    return information + jnp.diag(jnp.full_like(diagonal, 8 * eps * diagonal.sum() + eps**2))
