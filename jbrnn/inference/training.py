"""All that stays fixed during a fit: the scaled rows, the mean function and the weights' prior.

An intercept and fixed effects have a flat prior, as in REML. It is a normal one of a tiny alpha,
and counts in the evidence as a density of 1 in the user's units.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import columns, numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import pytree, static
from jbrnn.core.warping import Units
from jbrnn.inference.observations import Observations
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Errors, Noise
from jbrnn.networks import fixed
from jbrnn.networks.intercept import CONSTANT
from jbrnn.networks.mean import Mean
from jbrnn.priors.base import Broad
from jbrnn.priors.partition import FIXED, Partition, Run


@pytree
class Training:
    """The training problem, in scaled units.

    Attributes:
        count: The rows' total weight, n.
        counts: The same, or with empty cells that of each column of y.
        y_moments: y's centre and deviation in scaled units. The scale is 0 where it is not known.
        variance_for_effects: How much wider a flat prior must be to span the fixed effects, or 1.
        log_jacobian: What a row's log density loses to y's transform and to known variances, beside
            its scale and beta. `validation_log_jacobian` is the same for the validation rows.
        noise: The likelihood's parameters at the start.
        is_held: Whether the hyperparameters stay as they started.
        is_standardized: Whether the rows are of unit size.
    """

    rows: Rows
    validation: Rows | None
    count: Array
    counts: Array
    x_scaling: Units
    y_scaling: Units
    y_moments: Scaling
    variance_for_effects: Array | float
    log_jacobian: Array | float
    validation_log_jacobian: Array | float
    observations: Observations
    noise: Noise
    mean: Mean
    partition: Partition = static()
    method: lm.Method
    is_held: Array
    is_standardized: bool = static()

    @property
    def likelihood(self) -> Likelihood:
        return self.observations.likelihood

    @property
    def outputs(self) -> int:
        """q"""
        return self.mean.function.outputs

    @property
    def targets_per_beta(self) -> Array:
        """How many targets each beta has."""
        columns = min(self.outputs, self.rows.y.shape[1])
        return self.counts * (columns // self.noise.beta.size)

    @property
    def learns_beta(self) -> bool:
        return self.likelihood.learns_beta and self.rows.noise is None

    def on_rows(self, data: Rows) -> Self:
        """Returns the problem of other scaled rows, without validation."""
        count = rows.count(data.weights, data.axis)
        counts = self.observations.counts(data)
        return dataclasses.replace(self, rows=data, validation=None, count=count, counts=counts)

    def linear_part(self, point: Point, *, holds_network: bool) -> tuple[Self, Point]:
        """Returns the problem of `Mean.linear_part`, and its point."""
        mean = self.mean.linear_part(point.params if holds_network else None)
        runs = [Run(CONSTANT, (self.outputs,), ())]
        if mean.effects:
            runs.append(Run(FIXED, (mean.effects,), ()))
        partition = Partition(tuple(runs), Broad())
        linear = dataclasses.replace(self, mean=mean, partition=partition)
        alpha = linear.with_flat_priors(jnp.ones_like(point.hyper.alpha, shape=len(runs)))
        if mean.effects and not self.partition.improper:
            alpha = alpha.at[-1].set(point.hyper.alpha[-1])
        params = self.mean.linear_params(point.params)
        hyper = point.hyper._replace(alpha=alpha, occam=jnp.zeros_like(params, shape=mean.size))
        return linear, Point(params, hyper)

    def noise_at(self, point: Point) -> Noise:
        return Noise(point.hyper.beta, point.params[..., self.mean.size :])

    def precision(self, hyper: Hyperparameters) -> Array:
        """Returns the penalty of the steps. Thresholds have none."""
        precision = self.partition.precision(hyper.alpha) + hyper.occam
        return jnp.pad(precision, (0, len(self.noise.thresholds)))

    def errors(self, beta: Array, params: Array, f: Array) -> Errors:
        """Returns the errors of these outputs at all rows."""
        noise = Noise(beta, params[self.mean.size :])
        return self.observations.loss_with_errors_in_y(f, self.rows, noise, self.y_scaling).aux

    def rmse(self, errors: Errors) -> Array:
        """Returns the root-mean-square error in y's units."""
        return self.y_scaling.scale * jnp.sqrt(errors.squared / self.counts)

    def with_flat_priors(self, alpha: Array) -> Array:
        """Returns alpha with the value of a flat prior in the groups that have one.

        That is larger beside a network, for the dual form's stability, and for classes, of which
        one may have no rows.
        """
        least = 1e-8
        if self.mean.has_network:
            least = 1e-2 if alpha.dtype == jnp.float32 else 1e-6
        flat = least / jnp.maximum(self.y_moments.scale.max() ** 2, self.variance_for_effects)
        if self.likelihood.is_separable:
            flat = jnp.maximum(flat, 1e-3)
        return self.partition.replaced(alpha, dict.fromkeys(self._flat_groups, flat))

    def log_normalizer(self, hyper: Hyperparameters) -> Array:
        """Returns the part of the log evidence that neither the weights nor the kernels move."""
        normalizer = self.likelihood.log_normalizer(hyper.beta, self.counts)
        alphas = self.partition.by_name(hyper.alpha)
        for name, size in self._flat_groups.items():
            normalizer += size * jnp.log(jnp.pi / alphas[name]) / 2
        return normalizer

    def in_units_of_y(self, log_evidence: Array) -> Array:
        """Returns the log evidence of y from that of the scaled y."""
        log_scales = jnp.log(self.y_scaling.scale)
        log_evidence -= jnp.sum(self.counts * log_scales) + self.count * self.log_jacobian
        # A flat prior has a density of 1 in the user's units, whatever the scaling is. An intercept
        # is in y's units, and a fixed effect in y's over its column's.
        if CONSTANT in self._flat_groups:
            log_evidence += log_scales.sum()
        if FIXED in self._flat_groups:
            scales = self._scales_of_effects
            log_units = log_scales.sum() - self.outputs * jnp.log(numerics.positive_or_one(scales))
            log_evidence += jnp.sum(jnp.where(scales > 0, log_units, 0))
        return log_evidence

    @property
    def _scales_of_effects(self) -> Array:
        return columns.take(self.x_scaling.scale, fixed.columns_of(self.mean.function))

    @property
    def _flat_groups(self) -> dict[str, Array | int]:
        """The groups with a flat prior, and how many of their weights the rows can move."""
        sizes: dict[str, Array | int] = {}
        if self.partition.improper:
            return sizes
        if fixed.learns_intercept(self.mean.function):
            sizes[CONSTANT] = self.outputs
        if self.mean.effects:
            sizes[FIXED] = self.outputs * jnp.sign(self._scales_of_effects).sum()
        return sizes
