"""MacKay's (1992) fixed-point updates, which move a variance towards the evidence's maximum.

    alpha = gamma / (2 |w|^2)           For a group of weights w with gamma effective parameters.
    beta = (n - gamma) / (2 |r|^2)      For normal noise with the residuals r.

The prior and the likelihood supply these formulas, and may have others.
"""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.core import numerics
from jbrnn.core.parts import TracedPart
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.inference.state import Point
from jbrnn.inference.training import Training
from jbrnn.likelihoods.noise import Errors
from jbrnn.networks.network import MeanFunction
from jbrnn.priors.base import Broad
from jbrnn.priors.partition import FIXED

# At this alpha a group of weights is pruned, as in automatic relevance determination.
LARGEST_ALPHA = 1e12


class MacKay(TracedPart):
    """Where the weights, alpha and beta start, and how the last two move. See `Options`.

    Attributes:
        patience: That for validation rows.
        reports_last_epoch: Whether a model has that epoch's gamma, and not the final weights'.
    """

    warmup: Array | float = 0.0
    occam: Array | float = 0.0
    hold: Array | float = 0.0
    patience: Array | float = 0.0
    reports_last_epoch: ClassVar[bool] = False

    def draw(self, function: MeanFunction, key: Array, varying: Array, count: Array) -> PyTree:
        """Returns starting weights. `varying` is 1, or 0 for an input that is constant."""
        return function.init(key, varying)

    def first(self, training: Training, params: Array) -> tuple[Array, Array]:
        """Returns priors twice as wide as the weights, and noise of half y's variance or less."""
        partition = training.partition
        counts = partition.pooled(partition.totals(abs(jnp.sign(params))))
        squares = partition.pooled(partition.totals(params**2))
        variance = training.y_moments.scale**2
        beta = training.noise.beta / jnp.where((variance > 0) & (variance < 1), variance, 1)
        return jnp.where(squares > 0, counts / (8 * squares), 0.5), beta

    def occam_precision(self, training: Training, point: Point, effective: Array) -> Array:
        """Returns the Occam precision, from each weight's part of gamma."""
        if training.partition.improper:
            return point.hyper.occam
        mean = training.mean
        by_array = mean.function.occam(mean.unravel(point.params), mean.unravel(effective))
        precision, _ = ravel_pytree(by_array)
        precision = self.occam * jnp.where(jnp.isfinite(precision), precision, 0)
        return jnp.where(training.is_held, point.hyper.occam, precision)

    def may_move(self, training: Training, optimizer: lm.State) -> Array | bool:
        """Returns whether alpha and beta move. The last epoch keeps those of its weights."""
        is_warm = (optimizer.steps - 1).astype(optimizer.mu.dtype) >= self.warmup
        return is_warm & ~training.is_held & (optimizer.status != Status.CONVERGED)

    def alpha_bounds(self, training: Training) -> tuple[float, float]:
        if training.is_standardized:
            return 1e-8, LARGEST_ALPHA
        return 1e-24, 1e24

    def largest_beta(self, training: Training) -> Array | float:
        rounding = max(float(jnp.finfo(training.count.dtype).eps), 1e-12)
        return 1 / (2 * rounding * numerics.positive_or_one(training.y_moments.scale) ** 2)

    def next_alpha(
        self, training: Training, point: Point, effective: Array, is_tied: Array | None
    ) -> Array:
        """Returns the prior's update, given each weight's part of gamma.

        Where that is no positive number, as when H did not factorize, the old value stays.
        """
        partition = training.partition
        old = point.hyper.alpha
        if isinstance(partition.prior, Broad):
            return old
        gamma = partition.totals(effective)
        squares = partition.totals(point.params**2)
        if is_tied is not None:
            gamma = jnp.where(is_tied, partition.pooled(gamma), gamma)
            squares = jnp.where(is_tied, partition.pooled(squares), squares)
        alpha = partition.update(old, gamma, squares)
        alpha = jnp.where(_is_usable(alpha), jnp.clip(alpha, *self.alpha_bounds(training)), old)
        if FIXED in partition.shapes:  # Their flat prior may lie beyond the bounds.
            alpha = partition.replaced(alpha, {FIXED: partition.by_name(old)[FIXED]})
        return alpha


def next_beta(
    training: Training, old: Array, errors: Errors, gamma: Array, largest: Array | float = jnp.inf
) -> Array:
    """Returns the likelihood's update, or the old value where that is no positive number.

    Args:
        gamma: The effective parameters among the targets of each beta.
    """
    if not training.learns_beta:
        return old
    beta = training.likelihood.next_beta(old, errors, gamma, training.targets_per_beta)
    return jnp.where(_is_usable(beta) & ~training.is_held, jnp.minimum(beta, largest), old)


def _is_usable(values: Array) -> Array:
    return (values > 0) & jnp.isfinite(values)
