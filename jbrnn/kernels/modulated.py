"""The kernel of the automatic model's second member: `Deep`, with an amplitude and a noise by row.

One layer of tanh neurons h reads the inputs x and their piecewise encoding. It gives the features g
that `Deep` appends to the inputs, and together with x the logarithms of two variances.

    k(a, b) = s(a) s(b) (smooth([a, g(a)], [b, g(b)]) + steps(a, b))

    s^2   The amplitude: what multiplies the function's variance at a row.
    The other logarithm is that of what multiplies the noise's variance there.

As in `Deep`, each layer's sums are divided by the root of its number of inputs.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core.trees import PyTree
from jbrnn.kernels import deep
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.fields import Declaration, field
from jbrnn.kernels.stationary import Piecewise

_NEURONS = 32
_FEATURES = 8
_GAIN_OF_PIECES = 0.5  # Steps are less likely than slopes to be what a neuron should see.
_FIRST_FEATURES = 0.2  # The size of their first weights, so that the kernel starts as it was.
_LARGEST_LOG = 4.0  # Of an amplitude or of a factor on the noise.


class Weights(NamedTuple):
    """The network's weights, for d inputs of b pieces each and H neurons.

    Attributes:
        of_inputs, of_pieces, biases: The neurons', (d, H), (d b, H) and (H,).
        to_features: (H, features).
        to_logs: From the neurons and the inputs to the two logarithms, (H + d, 2).
    """

    of_inputs: Array
    of_pieces: Array
    biases: Array
    to_features: Array
    to_logs: Array


class _Encoded(NamedTuple):
    """What the two kernels see of some rows, and the rows' s and factor on the noise, (n,)."""

    smooth: PyTree
    steps: Array
    amplitudes: Array
    noise_factors: Array


class Modulated(Kernel):
    """The kernel. The library builds it from the terms of a fit, and it is learned on blocks.

    Attributes:
        smooth: A stationary kernel with a length for each input.
        steps: Its variance is relative to that of `smooth`, and its heights are learned.
        has_noise: Whether the likelihood has a noise for it to vary.
    """

    smooth: Any
    steps: Any = field(prior_sd=1.5)
    weights: Any = field(positive=False, prior_sd=1.0)
    has_noise: bool = True

    @classmethod
    def of(cls, key: Array, smooth: Kernel, steps: Piecewise, *, has_noise: bool) -> Self:
        """Returns the kernel that starts as about the sum of two that a fit has learned."""
        assert steps.heights is not None
        d, pieces = steps.heights.shape
        dtype = steps.heights.dtype
        sizes = [d, d * pieces, 1, _FEATURES]
        normals = jax.random.normal(key, (sum(sizes), _NEURONS), dtype)
        of_inputs, of_pieces, biases, to_features = jnp.split(
            normals, [d, d + d * pieces, d + d * pieces + 1]
        )
        weights = Weights(
            of_inputs=of_inputs,
            of_pieces=of_pieces,
            biases=biases[0],
            to_features=_FIRST_FEATURES * to_features.T,
            to_logs=jnp.zeros((_NEURONS + d, 2), dtype),
        )
        return cls(
            columns=smooth.columns,
            smooth=smooth.replace(columns=None),
            steps=steps.replace(columns=None).with_learned_heights(),
            weights=weights,
            has_noise=has_noise,
        )

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.covariance_matrix(a[None], b[None])[0, 0]

    def declaration(self, name: str) -> Declaration:
        return super().declaration(name)._replace(in_bulk=name != "smooth")

    @property
    def learned_lengths(self) -> Any:
        return self.smooth.learned_lengths

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        left = self._encoded(a)
        right = left if b is a else self._encoded(b)
        of_smooth = self._smooth_with_features(a).covariance_matrix(left.smooth, right.smooth)
        of_steps = self.steps.variance * self.steps.covariance_matrix(left.steps, right.steps)
        return left.amplitudes[:, None] * (of_smooth + of_steps) * right.amplitudes[None]

    def covariance_diagonal(self, a: Array) -> Array:
        return self._encoded(a).amplitudes ** 2 * (1 + self.steps.variance)

    def coordinates(self, a: Array) -> Array:
        encoded = self._encoded(a)
        of_smooth = self._smooth_with_features(a).coordinates(encoded.smooth)
        of_steps = jnp.sqrt(self.steps.variance) * self.steps.coordinates(encoded.steps)
        return jnp.hstack([of_smooth, of_steps])

    def noise_factors(self, a: Array) -> Array | None:
        if not self.has_noise:
            return None
        return self._encoded(a).noise_factors

    def _smooth_with_features(self, x: Array) -> Kernel:
        return deep.with_lengths_for_features(self.smooth, x, _FEATURES)

    def _encoded(self, x: Array) -> _Encoded:
        n, d = x.shape
        weights = self.weights
        pieces = self.steps.features_of(Inputs.as_they_are(x))
        centered_pieces = (pieces - self.steps.heights[None] / 2).reshape(n, -1)
        sums = x @ weights.of_inputs + _GAIN_OF_PIECES * centered_pieces @ weights.of_pieces
        neurons = jnp.tanh(sums / math.sqrt(d) + weights.biases[None]) / math.sqrt(_NEURONS)
        with_features = jnp.hstack([x, neurons @ weights.to_features])
        logs = jnp.hstack([neurons, x / math.sqrt(d)]) @ weights.to_logs
        logs = _LARGEST_LOG * jnp.tanh(logs / _LARGEST_LOG)
        return _Encoded(
            smooth=self.smooth.features_of(Inputs.as_they_are(with_features)),
            steps=pieces,
            amplitudes=jnp.exp(logs[:, 0] / 2),
            noise_factors=jnp.exp(logs[:, 1]),
        )
