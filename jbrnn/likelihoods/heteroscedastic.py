"""Normal noise whose level depends on the inputs."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.scipy import stats

from jbrnn.core import rows, scaling
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.likelihoods.base import Errors, Likelihood, Noise, Quadratic


class Heteroscedastic(Likelihood):
    """The outputs are each column's mean, and then the log of each one's standard deviation.

    The training residuals are smaller than the noise. So, as for a single variance, their squares
    count against n - gamma rows: the loss has beta = 1 - gamma / n times the log deviations.
    """

    learns_beta: ClassVar[bool] = True

    def __str__(self) -> str:
        return "normal, with a variance that depends on the inputs"

    def outputs(self, columns: int) -> int:
        return 2 * columns

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array:
        return stats.norm.logpdf(y, self.mean(f, noise), self.std(f, noise))

    def mean(self, f: Array, noise: Noise) -> Array:
        return jnp.split(f, 2)[0]

    def std(self, f: Array, noise: Noise) -> Array:
        return jnp.exp(jnp.split(f, 2)[1])

    def _scaling(self, usual: Scaler, data: Rows) -> Scaling:
        return usual(data.y, data.weights, data.axis)

    def _loss(self, f: Array, y: Array, weights: Array, noise: Noise) -> tuple[Array, Errors]:
        mean, logs = jnp.split(rows.mask(f, weights), 2, axis=1)
        squares = (y - mean) ** 2
        losses = (squares + _least(f)) * jnp.exp(-2 * logs) / 2 + noise.beta * logs + _CONSTANT
        loss, squared, logs = (rows.sums(a, weights) for a in (losses, squares, logs))
        return loss.sum(), Errors(squared.squeeze(), logs.sum())

    def _next_beta(self, beta: Array, errors: Errors, gamma: Array, n: Array) -> Array:
        return jnp.maximum(1 - gamma / n, 0.1)

    def _left_out(self, errors: Errors, beta: Array) -> Array:
        assert errors.for_beta is not None
        return (1 - beta) * errors.for_beta

    def _quadratic(self, f: Array, y: Array, weights: Array, noise: Noise) -> Quadratic:
        mean, logs = jnp.split(rows.mask(f, weights), 2, axis=1)
        unit, count = jnp.exp(-logs), scaling.root(weights)[:, None]
        excess = ((y - mean) ** 2 + _least(f)) * unit**2 - noise.beta
        root = jnp.hstack([unit, jnp.full_like(unit, math.sqrt(2))])
        sides = jnp.hstack([(y - mean) * unit, excess / math.sqrt(2)])
        return Quadratic.diagonal(count * root, count * sides)

    def _is_flat(
        self, loss: Array, errors: Errors, data: Rows, noise: Noise, center: Array
    ) -> Array:
        variance = scaling.standard(data.y, data.weights, data.axis).scale ** 2 + _least(data.y)
        level = jnp.sum(jnp.log(variance) / 2 + 1 / 2 + _CONSTANT)
        return (
            loss + self._left_out(errors, noise.beta)
            >= rows.count(data.weights, data.axis) * level - 0.25
        )


_CONSTANT = math.log(2 * math.pi) / 2


def _least(like: Array) -> float:
    """What is added to each squared error, so that the noise cannot vanish where a fit is exact."""
    return max(10 * float(jnp.finfo(like.dtype).eps), 1e-10)
