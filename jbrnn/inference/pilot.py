"""A pilot fit on a few rows, for the length that a kernel starts from.

It takes the best of a grid of lengths and noise levels, by the evidence with the overall variance
profiled out: -(n log(y' C^-1 y) + log|C|) / 2, for C = I + K / noise. Without it, high frequencies
would be taken for noise.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import rows
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.stationary import Piecewise, Stationary
from jbrnn.kernels.terms import Terms
from jbrnn.runtime import device

_ROWS = 256
_STRETCHES = 1.0, 1 / 4, 1 / 16, 1 / 64  # Of the default length.
_NOISES = 0.003, 0.05, 0.5, 5.0  # As fractions of the kernel's variance.
_PRICE = 3.0  # The evidence that each unit of log stretch must bring.


class Best(NamedTuple):
    """The best point of the grid for each column of y, (c,). The evidence is for one row."""

    stretch: Array
    noise: Array
    log_evidence: Array


class Pilot(NamedTuple):
    """A few rows with a kernel on them.

    Attributes:
        y: The targets less their `center`, (n, c).
        is_counted: 1 for a row that counts, and else 0.
    """

    kernel: Kernel
    features: Array
    pairs: PyTree
    y: Array
    center: Array
    is_counted: Array

    @classmethod
    def of(cls, terms: Terms, data: Rows) -> "Pilot | None":
        """Returns the pilot for the first kernel whose length is ours to choose, if one is."""
        kernel = kernel_without_length(terms)
        if kernel is None:
            return None
        sample = rows.sample(data, _ROWS)
        inputs = terms.inputs(sample.x)
        if isinstance(kernel, Stationary):
            kernel = kernel.replace(ard=False)
        kernel = kernel.started_on(inputs, sample.weights)
        features = kernel.features_of(inputs)
        is_counted = jnp.sign(sample.weights)
        center = rows.mean(lambda part: part, sample.y, is_counted, None)
        y = is_counted[:, None] * (sample.y - center[None])
        return cls(kernel, features, kernel.reusable_pairs(features), y, center, is_counted)

    def matrix(self, stretch: Array) -> Array:
        """Returns K, for this multiple of the default length."""
        kernel = self.kernel.with_length_times(stretch)
        matrix = kernel.covariance_matrix(self.features, self.features, self.pairs)
        return self.is_counted[:, None] * matrix * self.is_counted[None]

    def best(self) -> Best:
        """Searches the grid. Each length's matrix serves all noise levels."""
        n = self.is_counted.sum()
        stretches = jnp.asarray(_STRETCHES, self.y.dtype)
        noises = jnp.asarray(_NOISES, self.y.dtype)

        def log_evidences(stretch: Array) -> Array:
            # What is factorized is K + noise I, which is noise times C.
            matrix = self.matrix(stretch)
            squares, log_dets = linalg.quadratic_forms(matrix, noises, self.y)
            log_dets -= len(matrix) * jnp.log(noises)
            evidences = -(n * jnp.log(noises[:, None] * squares) + log_dets[:, None]) / 2
            return evidences + _PRICE * jnp.log(stretch)

        evidences = device.batch(log_evidences, stretches).reshape(-1, self.y.shape[1])
        evidences = jnp.where(jnp.isnan(evidences), -jnp.inf, evidences)
        of_stretch, of_noise = divmod(lax.argmax(evidences, 0, jnp.int32), len(_NOISES))
        return Best(stretches[of_stretch], noises[of_noise], evidences.max(axis=0) / n)


def kernel_without_length(terms: Terms) -> Kernel | None:
    """Returns the first kernel whose length the user has left open, apart from piecewise ones."""
    for kernel in terms.multiplicands:
        if kernel.lacks_length and not isinstance(kernel, Piecewise):
            return kernel
    return None
