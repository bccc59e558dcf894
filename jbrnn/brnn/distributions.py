"""What a model says about each row's y."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special, stats

from jbrnn.brnn.likelihoods.numbers import Numbers
from jbrnn.brnn.model import Layout
from jbrnn.core import checks
from jbrnn.core.checks import Data, Values
from jbrnn.core.labels import Labels
from jbrnn.core.trees import pytree, static


@pytree
class Predictive:
    """A distribution for each row's y, in y's units and shape: here a normal one.

    Attributes:
        mean: The prediction.
        std: Its standard deviation, from the noise and from the weights' uncertainty together.
    """

    mean: Array
    std: Array
    _layout: Layout = static(default=Layout())  # Given to it outside the compiled program.

    @property
    def probs(self) -> Array | None:
        """Each class's probability, (n, k). None where y is a number."""
        return None

    def interval(self, level: float | Array = 0.95) -> tuple[Values, Values]:
        """The lower and upper ends of the central interval that holds y with this probability."""
        checks.within("level", level, 0, 1, ends=False)
        return _interval(self, checks.place(level, self.mean.dtype))

    def log_prob(self, y: Data) -> Array:
        """The log density of each y, or the log probability of each row's class."""
        y = checks.as_numbers("y", self._layout.in_order(y))
        if y.shape != self.mean.shape:
            raise ValueError(f"y must have the predictions' shape {self.mean.shape}: {y.shape}.")
        return _log_prob(self, checks.place(y, self.mean.dtype))

    def _ends(self, tail: Array) -> tuple[Array, Array]:
        half = -special.ndtri(tail) * self.std
        return self.mean - half, self.mean + half

    def _log_density(self, y: Array) -> Array:
        return _normal_log_density(y, self.mean, self.std)


@pytree
class Mixture(Predictive):
    """A mixture of normals, over members and over heavy-tailed noise's levels.

    The private arrays have y's shape, and a last axis for the members.
    """

    _centers: Array
    _doubts: Array  # The standard deviation of the network's output.
    _scales: Array  # The noise's.
    _noise: Numbers = static()

    @classmethod
    def of(cls, centers: Array, doubts: Array, scales: Array, noise: Numbers) -> "Mixture":
        mean, unit = centers.mean(axis=-1), scales[..., :1]
        # In the noise's units, since the square of a very large or small unit would overflow.
        spread = ((centers - mean[..., None]) / unit) ** 2 + (doubts / unit) ** 2
        std = unit[..., 0] * jnp.sqrt(jnp.mean(spread + noise.variance * (scales / unit) ** 2, -1))
        return cls(
            mean=mean, std=std, _centers=centers, _doubts=doubts, _scales=scales, _noise=noise
        )

    def _ends(self, tail: Array) -> tuple[Array, Array]:
        centers, stds, log_shares = self._normals()
        unit = jnp.hypot(self._doubts, self._scales).mean(axis=-1)

        def end(sign: int) -> Array:
            def at(reach: Array) -> Array:
                return self.mean + sign * unit * jnp.sinh(reach)

            def excess(reach: Array) -> Array:
                beyond = special.ndtr(sign * (centers - at(reach)[..., None, None]) / stds)
                return jnp.sum(jnp.exp(log_shares) * beyond, axis=(-2, -1)) - tail

            return at(lax.custom_root(excess, jnp.zeros_like(unit), _bisect, _divide))

        return end(-1), end(1)

    def _log_density(self, y: Array) -> Array:
        centers, stds, log_shares = self._normals()
        terms = log_shares + _normal_log_density(y[..., None, None], centers, stds)
        return special.logsumexp(terms, axis=(-2, -1))

    def _normals(self) -> tuple[Array, Array, Array]:
        """Their means, deviations and log shares, with last axes for the members and levels."""
        levels, log_shares = (
            jnp.array(a, self.mean.dtype, ndmin=self._centers.ndim + 1)
            for a in self._noise.mixture()
        )
        stds = jnp.hypot(self._doubts[..., None], self._scales[..., None] * levels)
        return self._centers[..., None], stds, log_shares - math.log(self._centers.shape[-1])


@pytree
class Probabilities(Predictive):
    """The classes' probabilities, (n, k), as `mean`. `std` is how uncertain each of them is."""

    _logs: Array
    _ordered: bool = static()

    @property
    def _classes(self) -> Labels:
        assert self._layout.classes is not None
        return self._layout.classes

    @property
    def probs(self) -> Array:
        return self.mean

    def interval(self, level: float | Array = 0.95) -> tuple[Values, Values]:
        """The lowest and highest of the classes in the central interval."""
        if not self._ordered:
            raise ValueError("Only ordered classes have intervals. See probs.")
        low, high = super().interval(level)
        return self._classes.decode(low), self._classes.decode(high)

    def log_prob(self, y: Data) -> Array:
        codes = self._classes.encode(y, gaps=True)
        if codes.size != len(self.mean):
            raise ValueError(
                f"y must have a class for each of {len(self.mean)} rows: {codes.shape}."
            )
        return _log_prob(self, checks.place(codes, self.mean.dtype))

    def _ends(self, tail: Array) -> tuple[Array, Array]:
        def skipped(probs: Array) -> Array:
            return jnp.count_nonzero(jnp.cumsum(probs, axis=1) <= tail, axis=1)

        return skipped(self.mean), self.mean.shape[1] - 1 - skipped(self.mean[:, ::-1])

    def _log_density(self, y: Array) -> Array:
        codes = y.astype(jnp.int32).reshape(-1, 1)
        return jnp.where(
            y >= 0, jnp.take_along_axis(self._logs, codes, 1).reshape(y.shape), jnp.nan
        )


@jax.jit
def _interval(p: Predictive, level: Array) -> tuple[Array, Array]:
    return p._ends((1 - level.astype(p.std.dtype)) / 2)


@jax.jit
def _log_prob(p: Predictive, y: Array) -> Array:
    return p._log_density(y.astype(p.mean.dtype))


def _normal_log_density(y: Array, mean: Array, std: Array) -> Array:
    # Standardised first: the square of a very large or small unit would leave the dtype.
    return stats.norm.logpdf((y - mean) / std) - jnp.log(std)


def _bisect(falling: Callable[[Array], Array], middle: Array) -> Array:
    """The root within 32 of `middle`, elementwise."""

    def halve(i: Array, at: Array) -> Array:
        return at + jnp.sign(falling(at)) * jnp.exp2(4 - i.astype(at.dtype))

    return lax.fori_loop(0, jnp.finfo(middle.dtype).nmant, halve, middle)


def _divide(linear: Callable[[Array], Array], values: Array) -> Array:
    return values / linear(jnp.ones_like(values))
