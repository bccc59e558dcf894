"""The interface of a predictive distribution, and the normal one."""

import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from jbrnn.core import checks
from jbrnn.core.checks import Data, Values
from jbrnn.core.layout import Layout
from jbrnn.core.trees import pytree, static
from jbrnn.runtime import compiling, device, tuning

_ONLY_THE_FUNCTION = "This is y's distribution, row by row. Call predictive(model, x, noise=False)."


@pytree
class Predictive:
    """A distribution for each row's y, in y's units and shape: here a normal one.

    Attributes:
        mean: The prediction, (n,) or (n, outputs).
        std: Its standard deviation, from the noise and from the weights' uncertainty together.
        outside: Whether the row lies beyond the training rows' range in some input, (n,). The
            intervals promise little there. It is None for a model from an older file.
    """

    mean: Array
    std: Array
    outside: Array | None = None
    layout: Layout = static(default=Layout())  # Given to it outside the compiled program.

    @property
    def probs(self) -> Array | None:
        """Each class's probability, (n, k). It is None where y is a number."""
        return None

    def interval(self, level: float | Array = 0.95) -> tuple[Values, Values]:
        """Returns the lower and upper ends of the central interval, each like `mean`."""
        checks.within("level", level, 0, 1, ends=False)
        return _interval(self, checks.place(level, self.mean.dtype))

    def log_prob(self, y: Data) -> Array:
        """Returns the log density of each y, or the log probability of each row's class."""
        return _log_prob(self, checks.place(self.checked_targets(y), self.mean.dtype))

    def covariance(self) -> Array:
        """Returns the function's between the rows: (n, n), or (n, outputs, n, outputs)."""
        raise ValueError(_ONLY_THE_FUNCTION)

    def sample(self, key: Array, count: int = 100) -> Array:
        """Returns joint draws of the function, (count, n) or (count, n, outputs)."""
        raise ValueError(_ONLY_THE_FUNCTION)

    def checked_targets(self, y: Data) -> Values:
        """Returns a user's y as `log_density` takes it."""
        y = checks.as_numbers("y", self.layout.in_order(y))
        if y.shape != self.mean.shape:
            raise ValueError(f"y must have the predictions' shape {self.mean.shape}: {y.shape}.")
        return y

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        """Returns the quantiles that leave this probability on either side."""
        half_width = -special.ndtri(tail) * self.std
        return self.mean - half_width, self.mean + half_width

    def log_density(self, y: Array) -> Array:
        """Returns `log_prob` for targets that have been checked."""
        return normal_log_density(y, self.mean, self.std)


def normal_log_density(y: Array, mean: Array, std: Array) -> Array:
    """Standardises first, since the square of a very large or small unit would leave the dtype."""
    return stats.norm.logpdf((y - mean) / std) - jnp.log(std)


@device.of_data
@compiling.program(tuning=tuning.NETWORKS)
def _interval(distribution: Predictive, level: Array) -> tuple[Array, Array]:
    return distribution.central_quantiles((1 - level.astype(distribution.std.dtype)) / 2)


@device.of_data
@compiling.program(tuning=tuning.NETWORKS)
def _log_prob(distribution: Predictive, y: Array) -> Array:
    return distribution.log_density(y.astype(distribution.mean.dtype))
