"""Where R's rules differ from the default parts: its start, its updates and its stopping rule."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.compat import theta_order
from jbrnn.core.trees import PyTree
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.state import Point
from jbrnn.inference.training import Training
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.networks.network import MeanFunction


class Change(lm.Stopping):
    """Stops one step after F and the thresholds have hardly changed three times running.

    As in R, it also stops once the sum of squared errors is below 0.01, or the gradient is flat.

    Attributes:
        min_grad: The largest entry of a flat gradient.
        change, change_par: The largest changes in F and in a threshold that count as none.
        thresholds: How many thresholds follow the weights among the parameters.
    """

    min_grad: Array | float
    change: Array | float
    change_par: Array | float
    thresholds: int

    def init(self, params: Array) -> tuple[Array, Array]:
        """Returns the state: the last F, and for how many steps it has hardly changed."""
        return jnp.full((), jnp.inf, params.dtype), jnp.zeros((), jnp.int32)

    def should_stop(self, state: PyTree, info: lm.Info) -> tuple[Array, PyTree]:
        last_objective, quiet_steps = state
        weight_count = len(info.step) - self.thresholds
        is_quiet = abs(info.objective - last_objective) < self.change
        is_quiet &= abs(info.step[weight_count:]).max(initial=0) <= self.change_par
        is_flat = abs(info.gradient[:weight_count]).max() <= self.min_grad
        has_converged = (quiet_steps >= 3) | (info.loss.aux.squared < 0.01) | is_flat
        return has_converged, (info.objective, jnp.where(is_quiet, quiet_steps + 1, 0))


class ForeseeHagan(MacKay):
    """The evidence's updates with no warm-up, Occam term or bounds, from R's start or `theta`."""

    theta: Array | None = None
    reports_last_epoch: ClassVar[bool] = True

    def draw(self, network: MeanFunction, key: Array, varying: Array, count: Array) -> PyTree:
        assert isinstance(network, Dense | Additive)
        if self.theta is None:  # R takes the n-th root where Nguyen and Widrow take the p-th.
            return network.init(key, varying, order=count)
        return theta_order.as_params(self.theta, network)

    def first(self, training: Training, params: Array) -> tuple[Array, Array]:
        """Returns the first alpha and beta, as if all m weights were well determined.

        A sum of two networks starts from fixed values instead.
        """
        m = training.mean.size
        alpha = m / (2 * jnp.sum(params[:m] ** 2, keepdims=True))
        beta = training.noise.beta
        if isinstance(training.mean.function, Additive):
            alpha = jnp.full(2, 0.01, params.dtype)
        elif training.likelihood.learns_beta:
            errors = WholeFit(training).problem(training.mean, beta).loss(params).aux
            beta = (training.count - m) / (2 * errors.squared)
        return _positive_or_one(alpha), _positive_or_one(beta)

    def occam_precision(self, training: Training, point: Point, effective: Array) -> Array:
        return point.hyper.occam

    def may_move(self, training: Training, optimizer: lm.State) -> bool:
        return True

    def alpha_bounds(self, training: Training) -> tuple[float, float]:
        return 0.0, math.inf

    def largest_beta(self, training: Training) -> float:
        return math.inf


def _positive_or_one(precision: Array) -> Array:
    return jnp.where((precision > 0) & jnp.isfinite(precision), precision, 1)
