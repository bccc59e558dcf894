"""Counts. The output is the log of their mean, less that of the exposure and of the usual rate.

Within a fit their targets are (n, 2 c): the counts, and then those offsets.
"""

import abc
import dataclasses
import numbers
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from jbrnn.core import axes, rows, scaling
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.warping import Units
from jbrnn.likelihoods.base import Errors, Likelihood, Noise, Quadratic


class Counts(Likelihood):
    """Numbers of events, which may be 0 and need not be whole.

    Attributes:
        exposure: The column of x, by position or name, that the mean is in proportion to, such as
            the time observed. It is no input to the network or the kernels.
    """

    exposure: int | str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.exposure, numbers.Integral | str | None):
            raise ValueError(
                "exposure is the position or the name of a column of x, so that new rows bring "
                "their own. Add the exposures to x as a column."
            )

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return -self._losses(f[None], y[None], noise)[0]

    def mean(self, f: Array, noise: Noise) -> Array:
        return jnp.exp(f)

    @abc.abstractmethod
    def _dispersion(self, noise: Noise) -> Array | float:
        """The variance is mean + dispersion mean^2. It is (1, c), or a number."""

    @abc.abstractmethod
    def _losses(self, logs: Array, y: Array, noise: Noise) -> Array:
        """Minus the log probabilities, (n, c), with what the logs move kept apart from the rest."""

    def _offsets(self, units: Units, x: Array) -> Array:
        return units.center.reshape(1, -1) + jnp.log(self._exposures(x))

    def _allows(self, raw: Rows) -> Array:
        y = raw.y.reshape(len(raw.y), -1)
        return jnp.all((y >= 0) & (self._exposures(raw.x) > 0), axis=1)

    def _scaling(self, usual: Scaler, data: Rows) -> Scaling:
        """Its centre is the log of the usual rate."""
        both = data.y, self._exposures(data.x)[:, 0]
        counts, exposure = (rows.mean(lambda a: a, a, data.weights, data.axis) for a in both)
        least = 0.5 / rows.count(data.weights, data.axis)
        return Scaling(jnp.log(jnp.maximum(counts, least) / exposure), jnp.ones_like(counts))

    def _targets(self, raw: Rows, units: Units) -> Array:
        y = rows.mask(raw.y.reshape(len(raw.y), -1), raw.weights)
        offsets = self._offsets(units, rows.mask(raw.x, raw.weights, 1))
        return jnp.hstack([y, offsets + jnp.zeros_like(y)])

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        logs, y = _unpacked(f, y, weights)
        squared = rows.sums((y - jnp.exp(logs)) ** 2, weights)
        return rows.sums(self._losses(logs, y, noise), weights).sum(), Errors(squared.squeeze())

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        logs, y = _unpacked(f, y, weights)
        mean = jnp.maximum(jnp.exp(logs), jnp.finfo(f.dtype).eps ** 2)
        root = scaling.root(weights[:, None] * mean / (1 + self._dispersion(noise) * mean))
        return Quadratic.diagonal(root, root * (y - mean) / mean)

    def _is_flat(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        y, offsets = jnp.split(data.y, 2, axis=1)
        sums = rows.sums(y, data.weights), rows.sums(jnp.exp(offsets), data.weights)
        counts, expected = axes.add(sums, data.axis)
        f = jnp.zeros_like(y) + jnp.log(jnp.maximum(counts, 0.01) / expected)[None]
        return loss >= axes.add(self._loss(f, data.y, data.weights, noise)[0], data.axis) - 0.25

    def _exposures(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        return jnp.ones_like(x[:, :1]) if self.exposure is None else x[:, self.exposure, None]


class Poisson(Counts):
    """Counts whose variance is their mean. It takes an `exposure`, which is a column of x."""

    def _dispersion(self, noise: Noise) -> float:
        return 0.0

    def _losses(self, logs: Array, y: Array, noise: Noise) -> Array:
        change = logs - jnp.log(jnp.where(y > 0, y, 1))
        deviance = jnp.where(y > 0, y * (jnp.expm1(change) - change), jnp.exp(logs))
        return deviance + (special.gammaln(y + 1) - y * (logs - change) + y)


class NegativeBinomial(Counts):
    """Counts of variance mean + mean^2 / beta, with beta learned. It takes an `exposure` too."""

    learns_beta: ClassVar[bool] = True

    def __str__(self) -> str:
        return "negative binomial"

    def _start(self, data: Rows) -> Noise:
        beta = jnp.ones(data.y.shape[1] // 2, data.y.dtype).squeeze()
        return super()._start(data)._replace(beta=beta)

    def _dispersion(self, noise: Noise) -> Array:
        return 1 / jnp.reshape(noise.beta, (1, -1))

    def _losses(self, logs: Array, y: Array, noise: Noise) -> Array:
        return -log_probability(y, logs, jnp.reshape(noise.beta, (1, -1)))

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        """For the dispersion, it adds up the loss's slope, its information, and H's log slope."""
        (value, errors), (logs, y) = super()._loss(f, y, weights, noise), _unpacked(f, y, weights)
        beta = noise.beta
        slopes = jax.jvp(lambda b: self._losses(logs, y, noise._replace(beta=b)), [beta], [-beta])
        shares = jax.nn.sigmoid(logs + jnp.log(self._dispersion(noise)))  # All are in its log.
        sums = [rows.sums(a, weights) for a in (slopes[1], shares**2 / 2, shares)]
        return value, errors._replace(for_beta=jnp.stack(sums).reshape(3, *beta.shape))

    def _next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        """A step of Fisher's scoring on the evidence, in 1 / beta."""
        assert errors.for_beta is not None
        slope, information, shares = errors.for_beta
        rise = (gamma / 2 * shares / n - slope) / information
        return jnp.minimum(beta / jnp.clip(1 + _STEP * rise, 1 / 4, 4), 1e8)


_STEP = 0.7  # The information is a normal distribution's, and a whole step can overshoot.


def log_probability(y: Array, logs: Array, size: Array) -> Array:
    """The negative binomial's, at a mean of exp(logs), without cancellation at large counts."""
    own = jnp.log(jnp.where(y > 0, y, 1))
    excess = jnp.where(y > 0, y * jnp.expm1(logs - own), jnp.exp(logs))
    changes = size * jnp.expm1(jnp.where(y > 0, own - logs, 0)), excess
    least = jnp.finfo(logs.dtype).eps - 1
    for_y, for_size = (jnp.log1p(jnp.maximum(a / (y + size), least)) for a in changes)
    deviance = y * for_y + size * for_size
    ways = jnp.where(y > 0, -special.betaln(size, jnp.where(y > 0, y, 1)) - own, 0)
    return (ways - y * jnp.log1p(size / jnp.exp(own)) - size * jnp.log1p(y / size)) - deviance


def at_most(y: Array, mean: Array, size: Array) -> Array:
    """The negative binomial's distribution function, for whole y.

    The incomplete beta function loses its digits at large arguments. There Paulson's cube root of
    the F distribution, which is then all but normal, stands in for it.
    """
    count, limit = jnp.maximum(y, 0) + 1, 1e3 if y.dtype == jnp.float32 else 1e6
    size = jnp.where(count < 30, jnp.minimum(size, limit - 31), size)  # Poisson's, either way.
    is_small = size + count < limit
    a, b = (jnp.where(is_small, each, 1) for each in (size, count))
    ratio, first, second = jnp.cbrt(count / mean), 1 / (9 * size), 1 / (9 * count)
    z = ((1 - second) * ratio - (1 - first)) / jnp.sqrt(first + second * ratio**2)
    exact = special.betainc(a, b, size / (size + mean))
    return jnp.where(
        y < 0, 0, jnp.where(mean > 0, jnp.where(is_small, exact, stats.norm.cdf(z)), 1)
    )


def _unpacked(f: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The log means, and the counts."""
    counts, offsets = jnp.split(y, 2, axis=1)
    return rows.mask(f + offsets, weights), counts
