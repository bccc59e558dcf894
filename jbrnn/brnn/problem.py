"""All that stays fixed during a fit, and the objective F that it gives `lm` to minimise."""

from typing import TYPE_CHECKING, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.brnn.config import Config
from jbrnn.core import cells, columns, rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, Unravel, static
from jbrnn.core.warping import Units
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.likelihoods.classes import Classes
from jbrnn.lm.problem import Linear
from jbrnn.networks import fixed
from jbrnn.networks.constant import CONSTANT, Constant
from jbrnn.priors.partition import FIXED, Partition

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
    counts: Array  # The same, or with empty cells the number in each column of y.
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
        return self.counts * (columns // self.noise.beta.size)

    @property
    def log_unit(self) -> Array:
        """How much lower one row's log density is in y's own units than in scaled ones."""
        return jnp.sum(self.counts / self.count * jnp.log(self.y_scaling.scale))

    @property
    def validation_log_slope(self) -> Array | float:
        """What a transform of y adds to that, for a validation row."""
        return 0.0

    @property
    def has_network(self) -> bool:
        return not isinstance(fixed.bare(self.config.network), Constant)

    @property
    def has_constant(self) -> bool:
        """Whether a constant with a flat prior stands in the network's place."""
        return not self.has_network

    def with_flat(self, alpha: Array) -> Array:
        """With an all but flat prior for such a constant and for any fixed effects.

        It is narrower for classes, of which one may have no rows, and for a network's dual form.
        """
        least = 1e-8 if not self.has_network else 1e-2 if alpha.dtype == jnp.float32 else 1e-6
        flat = least / jnp.maximum(self.spread.scale.max() ** 2, 1)
        flat = jnp.maximum(flat, 1e-3) if isinstance(self.config.likelihood, Classes) else flat
        return self.partition.replaced(alpha, dict.fromkeys(self._flat_sizes, flat))

    def log_normalizer(self, alpha: Array) -> Array:
        """The part of the log evidence that the weights do not move.

        A flat prior counts as having a density of 1, as in REML.
        """
        named = self.partition.by_name(alpha)
        flat = sum(size * jnp.log(jnp.pi / named[name]) for name, size in self._flat_sizes.items())
        return self.config.likelihood.log_normalizer(self.noise.beta, self.counts) + flat / 2

    def targets(self, f: Array, part: Rows) -> Array:
        """y, with the outputs themselves in its empty cells, which so add nothing to the loss."""
        return cells.filled(part.y, f) if self.config.has_gaps else part.y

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
        return self.y_scaling.scale * jnp.sqrt(loss.aux.squared / self.counts)

    def _loss(self, params: Array, part: Rows) -> lm.Loss:
        f = self.outputs(params, part.x)
        at = f, self.targets(f, part), part.weights, self.noise_at(params)
        return lm.Loss(*self.config.likelihood._loss(*at))

    def _linear(self, params: Array, part: Rows) -> Linear:
        f, jacobian = self.config.network.linearize(self.unravel(params), part.x)
        likelihood = self.config.likelihood
        at = f, self.targets(f, part), part.weights, self.noise_at(params)
        if self.config.has_gaps:
            jacobian = jacobian.mix(lambda a: jnp.where(jnp.isnan(part.y)[:, :, None], 0, a))
        whiten, sides, border = likelihood._quadratic(*at)
        return Linear(jacobian.mix(whiten), sides, lm.Loss(*likelihood._loss(*at)), border)

    @property
    def _flat_sizes(self) -> dict[str, Array | int]:
        """The groups with a flat prior, and how many of their weights the rows can move."""
        network, sizes = self.config.network, dict[str, Array | int]()
        if self.has_constant:
            sizes[CONSTANT] = network.outputs
        if own := fixed.columns_of(network):
            varying = jnp.sign(columns.take(self.x_scaling.scale, own))
            sizes[FIXED] = network.outputs * varying.sum()
        return {} if self.partition.improper else sizes

    @property
    def _by_output(self) -> bool:
        return self.config.by_output

    @property
    def _factored(self) -> bool:
        return self.partition.by_layer_or_input


def scaled(
    raw: Rows, x_scaling: Units, y_scaling: Units, likelihood: Likelihood, has_gaps: bool = False
) -> Rows:
    """Rows as the fit takes them, with zeros in those of weight 0."""
    if has_gaps:  # A NaN would reach the scaling's derivative.
        found = scaled(raw._replace(y=cells.filled(raw.y)), x_scaling, y_scaling, likelihood)
        return found._replace(y=jnp.where(jnp.isnan(raw.y), jnp.nan, found.y))
    x, y = (
        rows.mask(scaling.apply(rows.mask(values, raw.weights)), raw.weights)
        for scaling, values in ((x_scaling, raw.x), (y_scaling, raw.y))
    )
    return raw._replace(x=x, y=likelihood._targets(raw._replace(y=y)))
