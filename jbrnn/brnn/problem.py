"""All that stays fixed during a fit, and the objective F that it gives `lm` to minimise."""

from typing import TYPE_CHECKING, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jbrnn import lm
from jbrnn.brnn.config import Config
from jbrnn.core import cells, columns, rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, Unravel, static
from jbrnn.core.warping import Units
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.likelihoods.base import Quadratic
from jbrnn.likelihoods.classes import Classes
from jbrnn.lm.problem import Linear, Local
from jbrnn.networks import fixed, subset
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
    log_noise: Array | float  # What known variances take off a row's log density, beside beta's.
    trained: PyTree  # Weights that no step moves, or None.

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
        by_row = jnp.sum(self.counts / self.count * jnp.log(self.y_scaling.scale))
        return by_row + self.log_noise - self._log_flat_unit / self.count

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
        return self.config.likelihood.learns_beta and self.rows.noise is None

    def weights(self, params: Array) -> PyTree:
        """All of the network's."""
        if self.trained is None:
            return self.unravel(params)
        return subset.flat(self.config.network, self.trained)[1](params)

    def outputs(self, params: Array, x: Array) -> Array:
        """At scaled rows, (n, q)."""
        return self.config.network.apply(self.weights(params), x)

    def rmse(self, loss: lm.Loss) -> Array:
        return self.y_scaling.scale * jnp.sqrt(loss.aux.squared / self.counts)

    def loss_at(self, f: Array, part: Rows, noise: Noise) -> lm.Loss:
        """The likelihood's, at these outputs. Known variances do not weigh on its errors."""
        y, loss = self.targets(f, part), self.config.likelihood._loss
        value, errors = loss(f, y, part.weights, noise)
        if part.noise is not None:
            value = loss(f, y, cell_weights(part, noise.beta), noise)[0]
        return lm.Loss(value, errors)

    def whole(self, loss: lm.Loss) -> Array:
        """Minus the log-likelihood, but for the likelihood's `log_normalizer`."""
        return loss.value + self.config.likelihood._left_out(loss.aux, self.noise.beta)

    def _loss(self, params: Array, part: Rows) -> lm.Loss:
        return self.loss_at(self.outputs(params, part.x), part, self.noise_at(params))

    def _linear(self, params: Array, part: Rows) -> Linear:
        f, jacobian = self.config.network.linearize(self.weights(params), part.x)
        whiten, sides, border = self._quadratic(f, part, noise := self.noise_at(params))
        return Linear(jacobian.mix(whiten), sides, self.loss_at(f, part, noise), border)

    def _local(self, params: Array, part: Rows) -> Local:
        def outputs(at: Array) -> Array:
            return whiten(self.outputs(at, part.x)[:, :, None])[:, :, 0]

        f, noise = self.outputs(params, part.x), self.noise_at(params)
        whiten, sides, border = self._quadratic(f, part, noise)
        point = params[: self.unravel.size]
        return Local(point, outputs, sides, self.loss_at(f, part, noise), border)

    def _quadratic(self, f: Array, part: Rows, noise: Noise) -> Quadratic:
        weights = cell_weights(part, noise.beta)
        found = self.config.likelihood._quadratic(f, self.targets(f, part), weights, noise)
        if not self.config.has_gaps:
            return found
        empty = jnp.isnan(part.y)[:, :, None]
        return found._replace(whiten=lambda a: found.whiten(jnp.where(empty, 0, a)))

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
    def _log_flat_unit(self) -> Array:
        """The log of the volume, in the user's units, of a unit cube of weights with flat priors.

        A flat prior has a density of 1 in the user's units, so that the evidence does not depend on
        the scaling. A constant is in y's units, and a fixed effect in y's over its column's.
        """
        network = self.config.network
        of_outputs = jnp.sum(jnp.log(self.y_scaling.scale))
        total = jnp.zeros_like(of_outputs)
        if CONSTANT in self._flat_sizes:
            total += of_outputs
        if FIXED in self._flat_sizes:
            scales = columns.take(self.x_scaling.scale, fixed.columns_of(network))
            of_inputs = jnp.log(jnp.where(scales > 0, scales, 1))
            total += jnp.sum(jnp.where(scales > 0, of_outputs - network.outputs * of_inputs, 0))
        return total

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
        noise = None if raw.noise is None else jnp.where(jnp.isnan(raw.y), 1, raw.noise)
        whole = raw._replace(y=cells.filled(raw.y), noise=noise)
        found = scaled(whole, x_scaling, y_scaling, likelihood)
        return found._replace(y=jnp.where(jnp.isnan(raw.y), jnp.nan, found.y))
    x = rows.mask(x_scaling.apply(rows.mask(raw.x, raw.weights)), raw.weights)
    found = raw._replace(x=x, y=likelihood._targets(raw, y_scaling))
    if raw.noise is None:
        return found
    noise = rows.mask(raw.noise, raw.weights, 1) / y_scaling.scale.reshape(1, -1) ** 2
    return found._replace(noise=jnp.maximum(noise, least_noise(x.dtype)))


def least_noise(dtype: DTypeLike) -> float:
    """The floor of a noise's variance, as a share of y's."""
    return max(1e-8, 30 * float(jnp.finfo(dtype).eps))


def cell_weights(part: Rows, beta: Array) -> Array:
    """The rows' weights, or with known variances each cell's, beside a variance of 1 / (2 beta)."""
    if part.noise is None:
        return part.weights
    return part.weights[:, None] / (
        2 * beta.reshape(1, -1) * rows.mask(part.noise, part.weights, 1)
    )
