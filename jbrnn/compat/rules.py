"""Where R's rules differ from the default parts: its start, its updates and its stopping rule."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core.trees import PyTree
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.state import Point
from jbrnn.inference.training import Training
from jbrnn.networks.additive import Additive, Parts
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import MeanFunction


class Change(lm.Stopping):
    """Stops one step after F and the thresholds have hardly changed three times running."""

    min_grad: Array | float
    change: Array | float
    change_par: Array | float
    thresholds: int

    def init(self, params: Array) -> tuple[Array, Array]:
        """The last F, and for how many steps it has hardly changed."""
        return jnp.full((), jnp.inf, params.dtype), jnp.zeros((), jnp.int32)

    def should_stop(self, state: PyTree, info: lm.Info) -> tuple[Array, PyTree]:
        (last, count), m = state, len(info.step) - self.thresholds
        small = abs(info.objective - last) < self.change
        small &= abs(info.step[m:]).max(initial=0) <= self.change_par
        flat = abs(info.gradient[:m]).max() <= self.min_grad
        converged = (count >= 3) | (info.loss.aux.squared < 0.01) | flat
        return converged, (info.objective, jnp.where(small, count + 1, 0))


class ForeseeHagan(MacKay):
    """The evidence's updates with no warm-up, Occam term or bounds, from R's start or `theta`."""

    theta: Array | None = None
    reports_last_epoch: ClassVar[bool] = True

    def draw(self, network: MeanFunction, key: Array, varying: Array, count: Array) -> PyTree:
        assert isinstance(network, Dense | Additive)
        if self.theta is None:  # R takes the n-th root where Nguyen and Widrow take the p-th.
            return network.init(key, varying, order=count)
        if isinstance(network, Dense):
            return _layers(self.theta, network)
        x, z = network.parts
        size = x.network.neurons[0] * (len(x.columns) + 2)
        flat = zip((x, z), jnp.split(self.theta, [size]), strict=True)
        return Parts({part.name: _layers(theta, part.network) for part, theta in flat}, None)

    def first(self, training: Training, params: Array) -> tuple[Array, Array]:
        m = training.mean.size
        alpha = m / (2 * jnp.sum(params[:m] ** 2, keepdims=True))
        beta = training.noise.beta
        if isinstance(training.mean.function, Additive):
            alpha = jnp.full(2, 0.01, params.dtype)
        elif training.likelihood.learns_beta:
            errors = WholeFit(training).problem(training.mean, beta).loss(params).aux
            beta = (training.count - m) / (2 * errors.squared)
        alpha, beta = (jnp.where((a > 0) & jnp.isfinite(a), a, 1) for a in (alpha, beta))
        return alpha, beta

    def occam_precision(self, training: Training, point: Point, effective: Array) -> Array:
        return point.hyper.occam

    def may_move(self, training: Training, optimizer: lm.State) -> bool:
        return True

    def alpha_bounds(self, training: Training) -> tuple[float, float]:
        return 0.0, math.inf

    def largest_beta(self, training: Training) -> float:
        return math.inf


def _layers(theta: Array, network: Dense) -> Layers:
    neurons = theta.reshape(network.neurons[0], -1)
    return Layers((neurons[:, 2:].T, neurons[:, :1]), (neurons[:, 1],))
