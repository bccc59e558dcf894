"""Logistic, softmax and ordered probit likelihoods. Their targets are indicator columns, (n, k).

    Bernoulli     p(second class) = sigmoid(f)
    Categorical   p(class j) = softmax(f)_j
    Ordinal       p(class j) = Phi(t_j - f) - Phi(t_(j-1) - f), for rising thresholds t

Beside an exact latent term their sites come from expectation propagation. The sites that follow
from the marginals alone are variational: they have the loss's expected gradient and curvature.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special, stats

from jbrnn import linalg
from jbrnn.core import checks, labels, numerics, quadrature, rows
from jbrnn.core.checks import Data
from jbrnn.core.labels import MOST_CLASSES, Labels
from jbrnn.core.layout import Layout
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.warping import Units
from jbrnn.likelihoods import expectation_propagation
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.expectation_propagation import Tilted
from jbrnn.likelihoods.noise import Errors, Noise, OutputPosterior, Quadratic, ThresholdScore
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.compound import NODES
from jbrnn.likelihoods.predictive.probabilities import Probabilities
from jbrnn.likelihoods.sites import Marginals, Sites, floored

_VARIATIONAL_NODES = 32


class Classes(Likelihood):
    """Without `k` or `labels`, the classes are the distinct values of y."""

    k: int | None = None
    labels: Sequence[Any] | None = dataclasses.field(default=None, kw_only=True)
    ordered: ClassVar[bool] = False
    has_known_scale: ClassVar[bool] = True
    is_separable: ClassVar[bool] = True
    _liability_noise: ClassVar[float] = math.pi**2 / 3  # The logistic distribution's variance.
    # The variance that the kernel terms start with. It falls faster than it rises.
    _first_variance: ClassVar[float] = 100.0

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
        """Returns each class's log probability, (n, k)."""

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return y @ self.log_probs(f[None], noise.thresholds)[0]

    def mean(self, f: Array, noise: Noise) -> Array:
        return jnp.exp(self.log_probs(f[None], noise.thresholds)[0])

    def outputs(self, columns: int) -> int:
        return 1

    def with_classes_of(self, y: Data, weights: Data | None) -> tuple[Self, Labels]:
        """The labels stay outside the compiled fit, which knows only their number."""
        if self.labels is None:
            classes = labels.find(y, weights, self.k, ordered=self.ordered)
        else:
            classes = Labels.of(self.labels)
        return self.replace(k=len(classes.values), labels=None), classes

    def encoded_targets(self, raw: Rows, y_scaling: Units) -> Array:
        assert self.k is not None
        codes = rows.mask(raw.y, raw.weights).astype(jnp.int32)
        return jax.nn.one_hot(codes, self.k, dtype=raw.y.dtype)

    def possible_rows(self, raw: Rows) -> Array:
        return raw.y >= 0

    def loss_of_rows(
        self, f: Array, y: Array, weights: Array, noise: Noise
    ) -> tuple[Array, Errors]:
        """The squared error is half of Brier's score."""
        log_probs = self.log_probs(f, noise.thresholds)
        squares = jnp.sum((y - jnp.exp(log_probs)) ** 2, axis=1) / 2
        loss = rows.sums(-jnp.sum(y * log_probs, axis=1), weights)
        return loss, Errors(rows.sums(squares, weights))

    def explains_nothing(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        entropy = jnp.sum(special.entr(_frequencies(data)))
        return loss >= rows.count(data.weights, data.axis) * entropy - 0.25

    def local_sites(self, marginals: Marginals, data: Rows, noise: Noise) -> Sites:
        nodes, weights = marginals.nodes(_VARIATIONAL_NODES)
        expansions = lax.map(lambda f: self.local_expansion(f, data, noise), nodes)
        precision, score, loss = (jnp.tensordot(weights, part, 1) for part in expansions)
        precision = floored(precision, score, data.weights[:, None])
        loss_at_mean = loss - jnp.sum(precision * marginals.variance, axis=1) / 2
        return Sites.expanded(marginals.mean, precision, score, loss_at_mean)

    def expected_loss(self, marginals: Marginals, data: Rows, noise: Noise) -> Array:
        nodes, weights = marginals.nodes(_VARIATIONAL_NODES)
        losses = lax.map(lambda f: self.loss_of_rows(f, data.y, data.weights, noise)[0], nodes)
        return weights @ losses

    def first_site_state(self, prior: Marginals, data: Rows, noise: Noise) -> Sites:
        laplace = self.local_sites(Marginals.at(prior.mean), data, noise)
        losses = self.loss_by_row(prior.mean, data, noise)
        return expectation_propagation.first_sites(laplace, prior.mean, losses, data.weights)

    def sites_of_state(self, state: Sites, data: Rows, noise: Noise) -> Sites:
        return state

    def next_site_state(
        self, state: Sites, marginals: Marginals, data: Rows, noise: Noise
    ) -> Sites:
        return expectation_propagation.step(self._log_probs_under(noise), state, marginals, data)

    def recovered_sites(self, marginals: Marginals, data: Rows, noise: Noise) -> Sites:
        guess = self.local_sites(marginals, data, noise)
        log_probs = self._log_probs_under(noise)
        return expectation_propagation.recovered_sites(log_probs, guess, marginals, data)

    def log_predictive(self, marginals: Marginals, data: Rows, noise: Noise) -> Array:
        return data.weights @ Tilted.of(self._log_probs_under(noise), marginals, data.y).log_mass

    def latent_start(
        self, outputs: int, data: Rows, noise: Noise, y_moments: Scaling
    ) -> tuple[Array, Array]:
        constant = self.best_constant(outputs, data, noise)
        return constant, jnp.full_like(constant[:1], self._first_variance)

    def noise_on_outputs(self, beta: Array) -> float:
        return self._liability_noise

    def numbers_per_summary(self, outputs: int) -> int:
        assert self.k is not None
        nodes, _ = quadrature.standard(outputs, NODES)
        return len(nodes) * self.k

    def member_summary(
        self, f: OutputPosterior, noise: Noise, y_scaling: Units
    ) -> tuple[Array, Array]:
        """Returns the log of each class's mean probability, and that probability's variance."""
        nodes, weights = quadrature.about(f.mean, linalg.cholesky_each(f.covariance), NODES)
        log_probs = jax.vmap(self._log_probs_under(noise))(nodes)
        log_means = special.logsumexp(log_probs + jnp.log(weights)[:, None, None], axis=0)
        log_means = jnp.minimum(log_means, 0)  # The weights add up to 1 only within rounding.
        deviations = jnp.exp(log_probs) - jnp.exp(log_means)[None]
        return log_means, jnp.tensordot(weights, deviations**2, 1)

    def mixed_predictive(self, summaries: Sequence[Array], layout: Layout, c: int) -> Predictive:
        return Probabilities.of(*summaries, are_ordered=self.ordered)

    def _log_probs_under(self, noise: Noise) -> Callable[[Array], Array]:
        return lambda f: self.log_probs(f, noise.thresholds)


class Bernoulli(Classes):
    """Two classes. The output is the log odds of the second."""

    k: int | None = dataclasses.field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k != 2:
            raise ValueError("Bernoulli has 2 classes. For more, use Categorical or Ordinal.")

    def log_probs(self, f: Array, thresholds: Array) -> Array:
        return jax.nn.log_sigmoid(jnp.concatenate([-f, f], axis=1))

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        first = jax.nn.sigmoid(-f)
        second = jax.nn.sigmoid(f)
        score = y[:, 1:] * first - y[:, :1] * second
        deviation = _positive_sqrt(first * second)
        sqrt_weights = numerics.safe_sqrt(weights)[:, None]
        return Quadratic.diagonal(sqrt_weights * deviation, sqrt_weights * score / deviation)


class Categorical(Classes):
    """k classes in no order, with an output each and the softmax over them."""

    def outputs(self, columns: int) -> int:
        assert self.k is not None
        return self.k

    def log_probs(self, f: Array, thresholds: Array) -> Array:
        return jax.nn.log_softmax(f)

    def recentered(
        self, state: Sites, thresholds: Array, f: Array, intercept: Array
    ) -> tuple[Sites, Array]:
        """The softmax ignores what all outputs have in common."""
        return state.moved(-f.mean(axis=1, keepdims=True)), thresholds

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        """The information is diag(p) - p p', which has the factor diag(sqrt(p)) (I - 1 p')."""
        probs = jax.nn.softmax(f)
        sqrt_probs = _positive_sqrt(probs)
        sqrt_weights = numerics.safe_sqrt(weights)[:, None]

        def whiten(values: Array) -> Array:
            centered = values - jnp.sum(probs[:, :, None] * values, axis=1, keepdims=True)
            return (sqrt_weights * sqrt_probs)[:, :, None] * centered

        return Quadratic(whiten, (sqrt_weights * (y - probs) / sqrt_probs)[:, :, None])


class Ordinal(Classes):
    """k ordered classes: which thresholds the output, plus standard normal noise, falls between."""

    ordered = True
    _liability_noise = 1.0
    _first_variance = 2.0

    @property
    def threshold_count(self) -> int:
        assert self.k is not None
        return self.k - 1

    def log_probs(self, f: Array, thresholds: Array) -> Array:
        z = thresholds[None] - f
        below, above = special.log_ndtr(jnp.stack([z, -z]))
        # A middle class is a difference of two tails: those on the side where they are small.
        is_low = z[:, :-1] + z[:, 1:] < 0
        larger = jnp.where(is_low, below[:, 1:], above[:, :-1])
        smaller = jnp.where(is_low, below[:, :-1], above[:, 1:])
        middle = larger + jnp.log(-jnp.expm1(smaller - larger))
        return jnp.concatenate([below[:, :1], middle, above[:, -1:]], axis=1)

    def encoded_targets(self, raw: Rows, y_scaling: Units) -> Array:
        """A class without rows gets half a row, spread over all, to keep its thresholds apart."""
        indicators = super().encoded_targets(raw, y_scaling)
        is_absent = _frequencies(raw._replace(y=indicators)) == 0
        return indicators + jnp.where(is_absent, 0.5 / rows.count(raw.weights, raw.axis), 0)[None]

    def first_noise(self, data: Rows) -> Noise:
        """The thresholds give each class its frequency when the output is 0."""
        frequencies = _frequencies(data)
        cumulative = jnp.cumsum(frequencies)[:-1] / jnp.sum(frequencies)
        return super().first_noise(data)._replace(thresholds=special.ndtri(cumulative))

    def quadratic_model(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        log_probs = self.log_probs(f, noise.thresholds)
        log_density = stats.norm.logpdf(noise.thresholds[None] - f)
        density = jnp.exp(log_density)
        # Raising a threshold raises the log probability of the class under it by `gain`, and lowers
        # that of the class over it by `loss`. Raising f is lowering every threshold.
        gain = jnp.exp(log_density - log_probs[:, :-1])
        loss = jnp.exp(log_density - log_probs[:, 1:])
        class_scores = jnp.pad(loss, ((0, 0), (1, 0))) - jnp.pad(gain, ((0, 0), (0, 1)))

        information = jnp.sum(jnp.exp(log_probs) * class_scores**2, axis=1, keepdims=True)
        score = jnp.sum(y * class_scores, axis=1, keepdims=True)
        with_thresholds = -density * jnp.diff(class_scores, axis=1)
        sqrt_information = _positive_sqrt(information)
        sqrt_weights = numerics.safe_sqrt(weights)[:, None]
        rhs = sqrt_weights * jnp.concatenate([score, with_thresholds], axis=1) / sqrt_information

        neighbours = jnp.diag(rows.sums(density[:, :-1] * gain[:, 1:], weights), 1)
        diagonal = jnp.diag(rows.sums(density * (gain + loss), weights))
        thresholds = ThresholdScore(
            information=diagonal - neighbours - neighbours.T,
            score=rows.sums(y[:, :-1] * gain - y[:, 1:] * loss, weights),
        )
        factors = (sqrt_weights * sqrt_information)[:, :, None]
        return Quadratic(lambda values: factors * values, rhs[:, None], thresholds)

    def recentered(
        self, state: Sites, thresholds: Array, f: Array, intercept: Array
    ) -> tuple[Sites, Array]:
        """The thresholds can take the intercept's place."""
        return state.moved(-intercept), thresholds - intercept[0]

    def threshold_score(
        self, marginals: Marginals, data: Rows, noise: Noise, *, are_cavities: bool
    ) -> ThresholdScore:
        """The mean is over the marginals, or if they are cavities over the tilted distributions."""

        def at_node(node: tuple[Array, Array]) -> ThresholdScore | None:
            f, weight = node
            return self.quadratic_model(f, data.y, data.weights * weight, noise).thresholds

        if are_cavities:
            tilted = Tilted.of(self._log_probs_under(noise), marginals, data.y)
            nodes = tilted.nodes, tilted.weights
        else:
            nodes = marginals.nodes(_VARIATIONAL_NODES)
        return jax.tree.map(lambda by_node: by_node.sum(axis=0), lax.map(at_node, nodes))


def _frequencies(data: Rows) -> Array:
    return rows.mean(lambda part: part, data.y, data.weights, data.axis)


def _positive_sqrt(information: Array) -> Array:
    """Returns a root that can be divided by. Multiplying by it gives the exact score back."""
    return jnp.sqrt(jnp.maximum(information, jnp.finfo(information.dtype).eps ** 2))
