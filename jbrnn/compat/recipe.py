"""R's rules for starting, damping and stopping, as a recipe for the one training loop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.likelihoods.base import Learner, Noise
from jbrnn.brnn.likelihoods.numbers import Gaussian
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Search, Survey, Trial
from jbrnn.core import scaling
from jbrnn.core.trees import pytree, static
from jbrnn.networks.additive import Additive, Parts
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import Architecture


class Settings(NamedTuple):
    mu: Array
    mu_dec: Array
    mu_inc: Array
    mu_max: Array
    min_grad: Array
    change: Array
    change_par: Array


class Watch(NamedTuple):
    objective: Array  # The last accepted F.
    calm: Array  # How many times running it has moved by less than `change`.


@pytree
class R:
    settings: Settings
    theta: Array | None
    normalize: bool = static()

    def pull(self, occam: Array, last: Array) -> Array:
        return last

    @property
    def mu_max(self) -> Array:
        return self.settings.mu_max

    @property
    def scaling(self) -> Learner:
        return scaling.unit_range if self.normalize else scaling.identity

    def draw(
        self, network: Architecture, key: Array, varying: Array, count: Array
    ) -> Layers | Parts:
        assert isinstance(network, Dense | Additive)
        if self.theta is None:  # R takes the n-th root where Nguyen and Widrow take the p-th.
            return network.init(key, varying, root=count)
        if isinstance(network, Dense):
            return _layers(self.theta, network)
        x, z = network.parts
        size = x.network.neurons[0] * (len(x.columns) + 2)
        flat = zip((x, z), jnp.split(self.theta, [size]), strict=True)
        return Parts({part.name: _layers(theta, part.network) for part, theta in flat}, None)

    def begin(
        self, problem: Problem, theta: Array, noise: Noise
    ) -> tuple[Array, Array, Array, Watch]:
        alpha, beta = len(theta) / (2 * jnp.sum(theta**2, keepdims=True)), noise.beta
        if isinstance(problem.spec.network, Additive):
            alpha = jnp.full(2, 0.01, theta.dtype)
        elif problem.spec.likelihood == Gaussian():
            beta = (problem.count - len(theta)) / (2 * problem.misfit(theta, noise).error)
        alpha, beta = (jnp.where((a > 0) & jnp.isfinite(a), a, 1) for a in (alpha, beta))
        return alpha, beta, self.settings.mu, Watch(jnp.inf * noise.beta, jnp.zeros((), jnp.int32))

    def judge(self, survey: Survey, search: Search, trial: Trial) -> tuple[Array, Array]:
        accepted = trial.objective < survey.objective
        eased = jnp.maximum(search.mu * self.settings.mu_dec, 1e-20)
        return accepted, jnp.where(accepted, eased, search.mu * self.settings.mu_inc)

    def stop(
        self, problem: Problem, now: Iterate, survey: Survey, search: Search
    ) -> tuple[Array, Watch]:
        before, best = now.watch, search.best
        calm = abs(best.objective - before.objective) < self.settings.change
        calm &= abs(best.cuts - now.point.noise.cuts).max(initial=0) <= self.settings.change_par
        flat = abs(survey.descent).max() <= self.settings.min_grad
        converged = (before.calm >= 3) | (best.misfit.error < 0.01) | flat
        return converged, Watch(best.objective, jnp.where(calm, before.calm + 1, 0))

    def temper(
        self, now: Iterate, alpha: Array, beta: Array, converged: Array
    ) -> tuple[Array, Array]:
        return alpha, beta

    def validate(self, after: Iterate, loss: Array) -> Iterate:
        return after

    def gamma(self, last_epoch: Array, final: Array) -> Array:
        return last_epoch


def _layers(theta: Array, network: Dense) -> Layers:
    neurons = theta.reshape(network.neurons[0], -1)
    return Layers((neurons[:, 2:].T, neurons[:, :1]), (neurons[:, 1],))
