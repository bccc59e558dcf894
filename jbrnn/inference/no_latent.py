"""A model without a latent term: Fisher's scoring on the likelihood itself.

Its sites are the likelihood's quadratic model, which every epoch takes afresh at the outputs. So
the rows are whitened one by one, and there is nothing to factorize or to update between epochs.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core.rows import Rows
from jbrnn.core.trees import static
from jbrnn.inference import centering
from jbrnn.inference.observations import Observations
from jbrnn.inference.scheme import Conclusion, Round, Scheme
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.likelihoods.noise import Noise, Quadratic
from jbrnn.lm.residuals import Border, LinearResiduals, MatrixFreeResiduals
from jbrnn.networks.mean import Mean
from jbrnn.priors.partition import Partition


class LikelihoodProblem(lm.Problem):
    """The loss as a function of the mean function's weights, and then of any thresholds."""

    mean: Mean
    observations: Observations
    beta: Array
    partition: Partition = static()

    @property
    def separates_outputs(self) -> bool:
        return self.observations.likelihood.has_additive_noise and self.beta.size > 1

    @property
    def has_layerwise_precision(self) -> bool:
        return self.partition.by_layer_or_input

    def loss_of_rows(self, params: Array, part: Rows) -> lm.Loss:
        return self.observations.loss(self.mean.outputs(params, part.x), part, self._noise(params))

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        f, jacobian = self.mean.linearize(params, part.x)
        quadratic, loss, border = self._near(f, params, part)
        return LinearResiduals(jacobian.mix(quadratic.whiten), quadratic.rhs, loss, border)

    def matrix_free_residuals(self, params: Array, part: Rows) -> MatrixFreeResiduals:
        quadratic, loss, border = self._near(self.mean.outputs(params, part.x), params, part)

        def whitened_outputs(weights: Array) -> Array:
            return quadratic.whiten(self.mean.outputs(weights, part.x)[:, :, None])[:, :, 0]

        weights = params[: self.mean.size]
        return MatrixFreeResiduals(weights, whitened_outputs, quadratic.rhs, loss, border)

    def _noise(self, params: Array) -> Noise:
        return Noise(self.beta, params[self.mean.size :])

    def _near(
        self, f: Array, params: Array, part: Rows
    ) -> tuple[Quadratic, lm.Loss, Border | None]:
        noise = self._noise(params)
        quadratic = self.observations.quadratic_model(f, part, noise)
        border = None if quadratic.thresholds is None else Border(*quadratic.thresholds)
        return quadratic, self.observations.loss(f, part, noise), border


@dataclasses.dataclass(frozen=True)
class WholeFit(Round):
    """The one round."""

    def problem(self, mean: Mean, beta: Array) -> LikelihoodProblem:
        training = self.training
        return LikelihoodProblem(
            training.rows, mean, training.observations, beta, training.partition
        )


class NoLatent(Scheme):
    """The scheme of a plain network.

    Attributes:
        stays_at_mode: Whether the posterior of classes stays centred on the weights.
    """

    stays_at_mode: bool = False

    def factorize(self, training: Training, hyper: Hyperparameters) -> WholeFit:
        return WholeFit(training)

    def conclude(self, training: Training, point: Point, evaluation: None) -> Conclusion:
        """Linearizes once more, at the final weights and in full precision."""
        method = training.method._replace(solver=training.method.solver.for_posterior())
        training = dataclasses.replace(training, method=method)
        approximation = WholeFit(training).approximate(point)
        is_skewed = training.likelihood.is_separable and not training.partition.improper
        shift = None
        if is_skewed and not self.stays_at_mode:
            shift = centering.shift(training, point, approximation)
        return Conclusion(
            point=point,
            inverse=approximation.inverse,
            log_evidence=approximation.estimates.log_evidence,
            gamma=jnp.maximum(approximation.estimates.gamma, 0),
            loss=approximation.linearization.loss,
            shift=shift,
        )
