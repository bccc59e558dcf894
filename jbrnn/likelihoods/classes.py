"""Probabilities of classes. Their targets are indicator columns, (n, k)."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from jbrnn.core import checks, rows, scaling
from jbrnn.core.labels import MOST_CLASSES, Labels
from jbrnn.core.rows import Rows
from jbrnn.core.warping import Units
from jbrnn.likelihoods.base import Errors, Likelihood, Noise, Quadratic


class Classes(Likelihood):
    """Without `k` or `labels`, the classes are the distinct values of y."""

    k: int | None = None
    labels: Sequence[Any] | None = dataclasses.field(default=None, kw_only=True)
    ordered: ClassVar[bool] = False
    _liability_noise: ClassVar[float] = math.pi**2 / 3  # Its variance: here the logistic's.

    def __post_init__(self) -> None:
        k = self.k
        if isinstance(k, list | tuple):
            raise ValueError(f"k is the number of classes. To name them, pass labels={k!r}.")
        if self.labels is not None:
            labels = Labels.of(self.labels).values
            if len(set(labels)) != len(labels) or k not in (None, len(labels)):
                count = "" if k is None else f"{k} "
                raise ValueError(f"labels must be {count}distinct values, not {labels}.")
            object.__setattr__(self, "labels", labels)
            k = len(labels)
        if k is not None:
            object.__setattr__(self, "k", checks.whole_number("k", k, least=2, most=MOST_CLASSES))

    @abc.abstractmethod
    def log_probs(self, f: Array, thresholds: Array) -> Array:
        """Each class's log probability, (n, k)."""

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return y @ self.log_probs(f[None], noise.thresholds)[0]

    def mean(self, f: Array, noise: Noise) -> Array:
        return jnp.exp(self.log_probs(f[None], noise.thresholds)[0])

    def outputs(self, columns: int) -> int:
        return 1

    def _targets(self, raw: Rows, units: Units) -> Array:
        assert self.k is not None
        codes = rows.mask(raw.y, raw.weights).astype(jnp.int32)
        return jax.nn.one_hot(codes, self.k, dtype=raw.y.dtype)

    def _allows(self, raw: Rows) -> Array:
        return raw.y >= 0

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        logs = self.log_probs(f, noise.thresholds)
        brier = jnp.sum((y - jnp.exp(logs)) ** 2, axis=1) / 2
        return rows.sums(-jnp.sum(y * logs, axis=1), weights), Errors(rows.sums(brier, weights))

    def _is_flat(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        entropy = jnp.sum(special.entr(_shares(data)))
        return loss >= rows.count(data.weights, data.axis) * entropy - 0.25


class Bernoulli(Classes):
    """Two classes. The output is the log odds of the second."""

    k: int | None = dataclasses.field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k != 2:
            raise ValueError("Bernoulli has 2 classes. For more, use Categorical or Ordinal.")

    def log_probs(self, f: Array, thresholds: Array) -> Array:
        return jax.nn.log_sigmoid(jnp.concatenate([-f, f], axis=1))

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        no, yes, count = jax.nn.sigmoid(-f), jax.nn.sigmoid(f), scaling.root(weights)[:, None]
        root = _positive_root(no * yes)
        return Quadratic.diagonal(count * root, count * (y[:, 1:] * no - y[:, :1] * yes) / root)


class Categorical(Classes):
    """k classes in no order, with an output each and the softmax over them."""

    def outputs(self, columns: int) -> int:
        assert self.k is not None
        return self.k

    def log_probs(self, f: Array, thresholds: Array) -> Array:
        return jax.nn.log_softmax(f)

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        probs, count = jax.nn.softmax(f), scaling.root(weights)[:, None]
        root = _positive_root(probs)

        def whiten(slopes: Array) -> Array:
            centered = slopes - jnp.sum(probs[:, :, None] * slopes, axis=1, keepdims=True)
            return (count * root)[:, :, None] * centered

        return Quadratic(whiten, (count * (y - probs) / root)[:, :, None])


class Ordinal(Classes):
    """k ordered classes: which thresholds the output, plus standard normal noise, falls between."""

    ordered = True
    _liability_noise = 1.0

    def _targets(self, raw: Rows, units: Units) -> Array:
        """A class without rows gets half a row, spread over all, to keep its thresholds apart."""
        indicators = super()._targets(raw, units)
        absent = _shares(raw._replace(y=indicators)) == 0
        return indicators + jnp.where(absent, 0.5 / rows.count(raw.weights, raw.axis), 0)[None]

    def _start(self, data: Rows) -> Noise:
        """The thresholds that give each class its share of the rows when the output is 0."""
        shares = _shares(data)
        below = jnp.cumsum(shares)[:-1] / jnp.sum(shares)
        return super()._start(data)._replace(thresholds=special.ndtri(below))

    def log_probs(self, f: Array, thresholds: Array) -> Array:
        z = thresholds[None] - f
        below, above = special.log_ndtr(jnp.stack([z, -z]))
        # A middle class is a difference of two tails: those on the side where they are small.
        low = z[:, :-1] + z[:, 1:] < 0
        more = jnp.where(low, below[:, 1:], above[:, :-1])
        less = jnp.where(low, below[:, :-1], above[:, 1:])
        middle = more + jnp.log(-jnp.expm1(less - more))
        return jnp.concatenate([below[:, :1], middle, above[:, -1:]], axis=1)

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        logs = self.log_probs(f, noise.thresholds)
        log_density = stats.norm.logpdf(noise.thresholds[None] - f)
        # Raising a threshold raises the log probability of the class under it by `gain`, and lowers
        # that of the class over it by `loss`. Raising f is lowering every threshold.
        gain, loss = jnp.exp(log_density - logs[:, :-1]), jnp.exp(log_density - logs[:, 1:])
        by_f = jnp.pad(loss, ((0, 0), (1, 0))) - jnp.pad(gain, ((0, 0), (0, 1)))
        density, count = jnp.exp(log_density), scaling.root(weights)[:, None]
        root = _positive_root(jnp.sum(jnp.exp(logs) * by_f**2, axis=1, keepdims=True))
        score = jnp.sum(y * by_f, axis=1, keepdims=True)
        sides = jnp.concatenate([score, -density * jnp.diff(by_f, axis=1)], axis=1)
        beside = jnp.diag(rows.sums(density[:, :-1] * gain[:, 1:], weights), 1)
        corner = jnp.diag(rows.sums(density * (gain + loss), weights)) - beside - beside.T
        border = corner, rows.sums(y[:, :-1] * gain - y[:, 1:] * loss, weights)
        scale = (count * root)[:, :, None]
        return Quadratic(lambda slopes: scale * slopes, (count * sides / root)[:, None], border)


def _shares(data: Rows) -> Array:
    return rows.mean(lambda part: part, data.y, data.weights, data.axis)


def _positive_root(information: Array) -> Array:
    """A root that can be divided by. Multiplying by it again gives the exact score back."""
    return jnp.sqrt(jnp.maximum(information, jnp.finfo(information.dtype).eps ** 2))
