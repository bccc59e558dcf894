"""The policies for terms that the library has chosen, and whose errors it therefore answers for."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import lm
from jbrnn.auto import calibrating, logarithm, stacking
from jbrnn.auto.counting import Counting
from jbrnn.auto.network_trial import NetworkTrial
from jbrnn.auto.policy import Calibrated, Policy, Sizes
from jbrnn.auto.terms import LINEAR, SMOOTH
from jbrnn.core import scaling
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Units
from jbrnn.inference import ridge
from jbrnn.inference.hyperpriors import Hyperprior
from jbrnn.inference.log_variances import Limits
from jbrnn.inference.loop import Referee
from jbrnn.inference.plateau import Plateau
from jbrnn.inference.scheme import Conclusion, Scheme
from jbrnn.inference.training import Training
from jbrnn.kernels.effects import Linear
from jbrnn.kernels.terms import Terms
from jbrnn.latent.levels import Levels
from jbrnn.likelihoods.base import Likelihood
from jbrnn.networks import fixed
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense, Layers
from jbrnn.posterior.model import Model

_HURRY = 2.5  # Divides the patience for numbers, where the network helps early or not at all.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BesideEffects(Policy):
    """The automatic model's terms beside random effects. It is a mixed model, but calibrated."""

    has_relative_weights: ClassVar[bool] = True

    @property
    def hyperprior(self) -> Hyperprior:
        return Hyperprior(common_lengths=1.0, shares_lengths=True)

    def counting(self, raw: Rows, sample_size: int, likelihood: Likelihood) -> Counting:
        return Counting.of(raw, sample_size, are_classes=likelihood.is_separable)

    def calibrated(
        self, training: Training, conclusion: Conclusion, counting: Counting | None
    ) -> Calibrated:
        assert counting is not None
        keeps_variances = self.estimates_variances
        return calibrating.calibrated(
            training, conclusion, counting, keeps_variances=keeps_variances
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AutomaticModel(BesideEffects):
    """The policy of `kernel="auto"`, which aims at predictions alone."""

    @property
    def estimates_variances(self) -> bool:
        return False

    @property
    def hyperprior(self) -> Hyperprior:
        return dataclasses.replace(super().hyperprior, variances=0.1)

    def sizes(self, unit: int, terms: Terms, likelihood: Likelihood) -> Sizes:
        """Unless the noise is normal, inducing rows need a pass with M^2 in every round."""
        inducing = 3 * unit if likelihood.has_normal_noise else 2 * unit
        return Sizes(3 * unit + self.levels(terms).count, 2 * unit, inducing)

    def levels(self, terms: Terms) -> Levels:
        is_of_categories = [
            isinstance(kernel, Linear) and name != LINEAR
            for name, kernel in zip(terms.names, terms.kernels, strict=True)
        ]
        return Levels.of(terms, np.flatnonzero(is_of_categories).tolist())

    def stopping(self, rule: lm.Stopping, likelihood: Likelihood) -> lm.Stopping:
        if likelihood.has_additive_noise and isinstance(rule, Plateau):
            return rule.replace(patience=rule.patience / _HURRY)
        return rule

    def held_out(self, weights: Array) -> Array:
        return stacking.held_out(weights)

    def y_scaling(
        self,
        usual: Units,
        terms: Terms,
        x_scaling: Units,
        raw: Rows,
        validation: Rows | None,
        sample_size: int,
    ) -> Units:
        return logarithm.where_better(usual, terms, x_scaling, raw, validation, sample_size)

    def first_variances(
        self, likelihood: Likelihood, terms: Terms, data: Rows, variance: Array
    ) -> tuple[Array, list[Array]]:
        """The linear term is ridge regression's, and the others share what that leaves.

        From a smaller start it would miss a signal along a direction in which x hardly varies.
        """
        linear, remaining = _after_ridge(likelihood, terms, data, variance)
        variances = [remaining * (1 if name == SMOOTH else 0.1) for name in terms.names]
        if terms.names[0] == LINEAR:
            variances[0] = jnp.maximum(variances[0], linear)
        limits = self.limits(terms, data)
        least = limits.least_variances * variance[None]
        noise = jnp.minimum(0.3, limits.most_noise) * remaining
        return noise, list(map(jnp.maximum, variances, least))

    def limits(self, terms: Terms, data: Rows) -> Limits:
        """A handful of rows can show neither noise nor a plane, so they are reproduced."""
        n = data.weights.sum()
        least_smooth = jnp.where(n < 30, jnp.minimum(0.5, (4 / n) ** 4), 0)
        is_smooth = np.array(terms.names)[:, None] == SMOOTH
        return Limits(jnp.where(is_smooth, least_smooth, 0), jnp.minimum(10, (n / 12) ** 4))

    def first_weights(self, drawn: PyTree, scheme: Scheme) -> PyTree:
        """Kernels that were learned on a sample may be too smooth to cancel a random network."""

        def silenced(node: PyTree) -> PyTree:
            if not isinstance(node, Layers) or not node.weights:
                return node
            return node._replace(weights=(*node.weights[:-1], jnp.zeros_like(node.weights[-1])))

        if scheme.learns_kernels_first:
            return drawn
        return jax.tree.map(silenced, drawn, is_leaf=lambda node: isinstance(node, Layers))

    def referee(self, training: Training, counting: Counting | None) -> Referee:
        assert counting is not None
        is_built_in = isinstance(fixed.bare(training.mean.function), Dense | Additive)
        if is_built_in and not training.partition.improper and training.validation is None:
            return NetworkTrial(counting)
        return Referee()


def of_model(model: Model) -> Policy:
    """Returns the policy that a model was fitted under."""
    if model.calibration is None:
        return Policy()
    if model.calibration.beside_effects:
        return BesideEffects()
    return AutomaticModel()


def _after_ridge(
    likelihood: Likelihood, terms: Terms, data: Rows, variance: Array
) -> tuple[Array, Array]:
    """Returns the linear term's variance by ridge regression, and the variance that is left."""
    if not likelihood.has_known_scale:
        return jnp.zeros_like(variance), variance
    data = data._replace(x=terms.inputs(data.x).affine)
    fitted = ridge.fit(data)
    linear = fitted.prior_variance * jnp.sum(scaling.standard(data.x, data.weights).scale ** 2)
    if likelihood.has_additive_noise:
        return linear, jnp.clip(fitted.noise_variance, 1e-6 * variance[0], variance)
    # The regression was of the classes' indicators, and the terms are of their log odds.
    return jnp.median(linear / fitted.noise_variance, keepdims=True) * jnp.pi**2 / 3, variance
