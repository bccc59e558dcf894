"""MacKay's (1998) periodic kernel.

    k(a, b) = exp(-2 sum over columns of sin^2(pi (a - b) / period) / length^2)

That is a Gaussian kernel between the points (cos t, sin t) of the phases t = 2 pi x / period, so a
matrix takes one sine for each row, and not one for each pair.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import checks, rows
from jbrnn.core.trees import PyTree
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.stationary import Gaussian

_DAMPING = 10.0  # A period's curvature, for each unit of the phases' variance.


class Periodic(Kernel):
    """Functions that repeat themselves. It reads its columns in their own units.

    Attributes:
        period: Where a fit starts: a number, or one for each column. The evidence has many maxima
            in it, so start near the right one. `hold="period"` keeps it.
        length: How smooth the function is within a period, which is about 2 pi lengths long.

    >>> print(Periodic(period=12)([[0.0]], [[6.0], [12.0]]).round(2))
    [[0.14 1.  ]]
    """

    period: Any
    length: Any = 1.0
    scaled: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("period", "length"):
            if isinstance(getattr(self, name), list | tuple):
                object.__setattr__(self, name, checks.as_numbers(name, getattr(self, name)))

    def check_fields(self) -> None:
        super().check_fields()
        if self.period is None or self.length is None:
            raise ValueError("Periodic needs a period and a length to start from, not None.")

    def step_damping(self, x: Inputs, weights: Array) -> Array | None:
        """The evidence has a maximum for each further turn of the phase across the rows."""
        if "period" in self.hold or self.has_bulk:
            return None
        _, variances = rows.moments(self.columns_of(x), weights)
        of_periods = _DAMPING * variances * (2 * math.pi / self.period) ** 2
        if not jnp.ndim(self.period):
            of_periods = of_periods.sum(keepdims=True)
        return jnp.pad(of_periods, (self.parameter_count() - len(of_periods), 0))

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.covariance_matrix(a[None], b[None])[0, 0]

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        return Gaussian().covariance_matrix(self._on_circles(a, b), self._on_circles(b, b))

    def covariance_diagonal(self, a: Array) -> Array:
        return jnp.ones_like(a[:, 0])

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
        return Gaussian().draw_function(key, self._on_circles(a, anchors), anchors)

    def _on_circles(self, x: Array, others: Array) -> Array:
        """Returns the points, (n, d, 2). Phases count from another row, which saves digits."""
        checks.shaped("Periodic's period", self.period, (), x.shape[1:])
        checks.shaped("Periodic's length", self.length, (), x.shape[1:])
        periods = (x - lax.stop_gradient(others[:1])) / jnp.reshape(self.period, (1, -1))
        phases = 2 * math.pi * periods
        points = jnp.stack([jnp.cos(phases), jnp.sin(phases)], axis=2)
        return points / jnp.reshape(self.length, (1, -1, 1))
