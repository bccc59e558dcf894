"""The interface between the loop and a way to infer the latent term.

The loop runs in rounds. A round takes the sites and factorizes V, moves the mean function's
weights, evaluates the fit, and updates the latent term's hyperparameters and the sites.

    no_latent.py          No latent term. Its one round lasts for the whole fit.
    reml.py               Any exact form, by the average information.
    accelerated_reml.py   The same for classes, with its last rounds extrapolated.
    variational.py        Inducing rows.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn import linalg, lm
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.inference import laplace
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.likelihoods.noise import ThresholdScore
from jbrnn.likelihoods.sites import Marginals
from jbrnn.networks.mean import Mean

# A network's epochs between two updates, each of which costs about as much as them all.
EPOCHS_PER_ROUND = 5


class Update(NamedTuple):
    """The point after a round, and whether the latent term's hyperparameters have settled."""

    point: Point
    has_settled: Array


class LeftOut(NamedTuple):
    """Predictions of rows that were left out in turn.

    Attributes:
        marginals: The outputs' distribution at each row, given the other rows.
        data: Those rows.
        effective: The number of the kernels' effective hyperparameters for each target.
        least_inflation: The least that these errors may multiply the fit's variances by.
    """

    marginals: Marginals
    data: Rows
    effective: Array
    least_inflation: float = 1.0


class Conclusion(NamedTuple):
    """The posterior at the end of a fit.

    Attributes:
        inverse: That of the weights' Hessian.
        log_evidence: That of the scaled y.
        loss: The likelihood's own, at the posterior's mean.
        shift: From the weights' mode to their posterior mean, where those differ.
        variance_errors: A factor of the sampling covariance of the terms' matrices and any noise's,
            (matrices, c, c, k).
        left_out: In an exact form, it gives the `LeftOut`. It takes the number of observations that
            each row stands for, of which one is left out.
    """

    point: Point
    inverse: lm.Inverse
    log_evidence: Array
    gamma: Array
    loss: lm.Loss
    shift: Array | None = None
    latent: LatentPosterior | None = None
    noise_correlation: Array | None = None
    variance_errors: Array | None = None
    left_out: Callable[[Array], LeftOut] | None = None


@dataclasses.dataclass(frozen=True)
class Round(abc.ABC):
    """A fit whose latent term has been factorized. The defaults are those for no such term."""

    training: Training

    @property
    def log_det(self) -> Array | float:
        """log|I + T K|"""
        return 0.0

    @property
    def gamma(self) -> Array | float:
        """The latent term's effective number of parameters."""
        return 0.0

    @abc.abstractmethod
    def problem(self, mean: Mean, beta: Array) -> lm.Problem:
        """Returns the problem of a mean function's weights, without their prior."""

    def outputs(self, params: Array, x: Array) -> Array:
        """Returns the posterior mean of f at scaled rows, (n, q)."""
        return self.training.mean.outputs(params, x)

    def evaluate(
        self, point: Point, *, is_early: Array, is_last: Array
    ) -> tuple[PyTree, lm.Info | None]:
        """Returns all that `update` and `Scheme.conclude` need to know of this round.

        A linear mean is solved here, and the second result is the record of that step.

        Args:
            is_early: Whether the network has had no epoch yet.
            is_last: Whether the fit has stopped, so that the network's weights are final.
        """
        return None, None

    def update(
        self, evaluation: PyTree, point: Point, *, is_early: Array, is_last: Array
    ) -> Update:
        """Returns the point with the latent term's next hyperparameters and sites."""
        raise NotImplementedError

    def approximate(self, point: Point, training: Training | None = None) -> laplace.Laplace:
        """Returns Laplace's approximation, for this training problem or for its linear part."""
        training = training or self.training
        problem = self.problem(training.mean, point.hyper.beta)
        return laplace.approximate(training, problem, point, self.log_det, self.gamma)

    def with_best_effects(self, point: Point) -> Point:
        """Solves for the fixed effects beside a network, which damped steps only approach."""
        mean = self.training.mean
        if not mean.effects:
            return point
        linear, linear_point = self.training.linear_part(point, holds_network=True)
        step, _ = self.approximate(linear_point, linear).newton_step()
        params = linear_point.params.at[: len(step)].add(step)
        return point._replace(params=mean.with_linear_params(point.params, params))


class Scheme(TracedPart):
    """A way to infer the latent term, with all that it keeps fixed during a fit."""

    # Whether the kernels are learned before the network's first epoch.
    learns_kernels_first: ClassVar[bool] = False

    def first_state(self, training: Training, params: Array, beta: Array) -> PyTree:
        """Returns the first `Hyperparameters.latent`."""
        return None

    @abc.abstractmethod
    def factorize(self, training: Training, hyper: Hyperparameters) -> Round:
        """Takes the sites, factorizes V, and so begins a round."""

    def final_point(self, training: Training, point: Point) -> Point:
        """Returns the point at which a fit ends, if it has stopped at this one."""
        return point

    @abc.abstractmethod
    def conclude(self, training: Training, point: Point, evaluation: PyTree) -> Conclusion:
        """Returns the posterior, from the evaluation at the final point."""


def next_thresholds(training: Training, params: Array, thresholds: ThresholdScore) -> Array:
    """Moves the parameters' thresholds by Fisher's scoring, and keeps them in order."""
    old = params[training.mean.size :]
    jitter = linalg.jitter(jnp.diagonal(thresholds.information))
    factor = linalg.invert(thresholds.information, jitter, jnp.zeros_like(jitter)).inverse_factor
    step = (factor @ thresholds.score) @ factor
    closing = jnp.max(-jnp.diff(step) / jnp.diff(old), initial=0)
    step = jnp.nan_to_num(step / jnp.maximum(1, 2 * closing))
    return params.at[training.mean.size :].add(step)


def gamma_by_beta(beta: Array, by_output: Array) -> Array:
    """Returns the effective parameters among the targets of each beta, from each output's."""
    if beta.ndim:
        return by_output.reshape(beta.shape)
    return by_output.sum()
