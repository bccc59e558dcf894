"""All that stays fixed during a fit, and the objective F that it gives `lm` to minimise."""

from typing import TYPE_CHECKING, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.brnn.config import Config
from jbrnn.core import rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, Unravel, static
from jbrnn.core.warping import Units
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.lm.problem import Linear
from jbrnn.priors.partition import Partition

if TYPE_CHECKING:
    from jbrnn.brnn.evidence import MacKay


class Hyperparameters(NamedTuple):
    alpha: Array  # Flat, group by group.
    beta: Array
    occam: Array  # The Occam precision that the steps add to the prior's, (m,).
    kernel: PyTree = None  # The state of any kernel terms.


class Problem(lm.Problem):
    """Its flat parameters are the network's m weights, and then the likelihood's thresholds."""

    validation: Rows | None
    count: Array  # n
    x_scaling: Units
    y_scaling: Units
    spread: Scaling  # Of y in the fit's units. The scale is 0 where it is not known.
    noise: Noise  # The thresholds give only their number.
    method: lm.Method
    evidence: "MacKay"
    config: Config
    partition: Partition = static()
    unravel: Unravel = static()
    working_bytes: int
    falls_back: bool

    def at(self, hyper: Hyperparameters) -> Self:
        precision = self.partition.precision(hyper.alpha) + hyper.occam
        precision = jnp.pad(precision, (0, len(self.noise.thresholds)))
        return self.replace(precision=precision, noise=self.noise._replace(beta=hyper.beta))

    def noise_at(self, params: Array) -> Noise:
        return self.noise._replace(thresholds=params[..., self.unravel.size :])

    @property
    def observations(self) -> Array:
        """How many targets each beta has."""
        columns = min(self.config.network.outputs, self.rows.y.shape[1])
        return self.count * (columns // self.noise.beta.size)

    @property
    def log_unit(self) -> Array:
        """How much lower one row's log density is in y's own units than in scaled ones."""
        return jnp.sum(jnp.log(self.y_scaling.scale))

    @property
    def validation_log_unit(self) -> Array:
        return self.log_unit

    def log_normalizer(self, alpha: Array) -> Array:
        """The part of the log evidence that the weights do not move."""
        return self.config.likelihood.log_normalizer(self.noise.beta, self.count)

    @property
    def other_gamma(self) -> Array | float:
        """The effective parameters besides the network's."""
        return 0.0

    @property
    def moves_beta(self) -> bool:
        """Whether each epoch updates beta."""
        return self.config.likelihood.learns_beta

    def outputs(self, params: Array, x: Array) -> Array:
        """At scaled rows, (n, q)."""
        return self.config.network.apply(self.unravel(params), x)

    def rmse(self, loss: lm.Loss) -> Array:
        return self.y_scaling.scale * jnp.sqrt(loss.aux.squared / self.count)

    def _loss(self, params: Array, part: Rows) -> lm.Loss:
        f = self.outputs(params, part.x)
        return lm.Loss(
            *self.config.likelihood._loss(f, part.y, part.weights, self.noise_at(params))
        )

    def _linear(self, params: Array, part: Rows) -> Linear:
        f, jacobian = self.config.network.linearize(self.unravel(params), part.x)
        likelihood, at = self.config.likelihood, (f, part.y, part.weights, self.noise_at(params))
        whiten, sides, border = likelihood._quadratic(*at)
        return Linear(jacobian.mix(whiten), sides, lm.Loss(*likelihood._loss(*at)), border)

    @property
    def _by_output(self) -> bool:
        return self.config.by_output

    @property
    def _factored(self) -> bool:
        return self.partition.by_layer_or_input


def scaled(raw: Rows, x_scaling: Units, y_scaling: Units, likelihood: Likelihood) -> Rows:
    """Rows as the fit takes them, with zeros in those of weight 0."""
    x, y = (
        rows.mask(scaling.apply(rows.mask(values, raw.weights)), raw.weights)
        for scaling, values in ((x_scaling, raw.x), (y_scaling, raw.y))
    )
    return raw._replace(x=x, y=likelihood._targets(raw._replace(y=y)))
