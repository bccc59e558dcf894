"""R's `brnn`, by its argument names and to its numbers, as a recipe for the one training loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.fitting import fit_with
from jbrnn.brnn.loop import Plan
from jbrnn.brnn.model import Model
from jbrnn.brnn.posterior import require_one
from jbrnn.brnn.priors import SHARED
from jbrnn.brnn.problem import SOLVERS, Problem
from jbrnn.brnn.recipe import Iterate, Search, Survey, Trial
from jbrnn.core import checks, scaling
from jbrnn.core.checks import Data
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import pytree, static
from jbrnn.networks.dense import Dense, Layers, nguyen_widrow
from jbrnn.networks.network import Architecture

__all__ = ["brnn", "coef"]


def brnn(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: int = 2,
    normalize: bool = True,
    epochs: int = 1000,
    mu: float | Array = 0.005,
    mu_dec: float | Array = 0.1,
    mu_inc: float | Array = 10,
    mu_max: float | Array = 1e10,
    min_grad: float | Array = 1e-10,
    change: float | Array = 0.001,
    theta: Data | None = None,
    solver: str = "auto",
) -> Model:
    """Fits the network that R's `brnn` fits, by the same steps. R's numbers need x64.

    There is no output bias, one alpha serves all weights, and gamma is that of the last epoch.
    This preset never changes. `jbrnn.fit` is more accurate, above all on wide data.

    Args:
        key: A random key for the starting weights. It is not used if `theta` is given.
        normalize: Whether to map each column of x, and y, onto [-1, 1].
        epochs: The most epochs to run.
        mu: The first damping. An accepted step multiplies it by `mu_dec` and a rejected one by
            `mu_inc`; past `mu_max` the fit stops.
        min_grad: The fit stops when no entry of F's gradient is larger.
        change: The fit stops one epoch after F has moved by less than this three times running.
        theta: Starting weights, flat and in R's order (see `coef`).
        solver: As in `jbrnn.fit`.
    """
    key, table = checks.key(key), checks.table(x, y, None)
    network = Dense(checks.whole_number("neurons", neurons), output_bias=False)
    checks.choice("solver", solver, SOLVERS)
    checks.within("mu", mu, 0, ends=False)
    checks.within("mu_dec", mu_dec, 0, 1)
    checks.within("mu_inc", mu_inc, 1, ends=False)
    for name, value in (("mu_max", mu_max), ("min_grad", min_grad), ("change", change)):
        checks.within(name, value, 0)
    if normalize not in (True, False):
        raise ValueError(f"normalize must be True or False, not {normalize!r}.")
    if theta is not None:
        theta = checks.array("theta", theta, neurons * (table.x.size // len(table.x) + 2))
    numbers = mu, mu_dec, mu_inc, mu_max, min_grad, change
    recipe = _R(
        settings=_Settings(*(checks.place(value, table.dtype) for value in numbers)),
        theta=None if theta is None else checks.place(theta, table.dtype),
        normalize=bool(normalize),
    )
    return fit_with(
        key, table, Plan(network, SHARED, solver), recipe, epochs, checks.column_names(x)
    )


def coef(model: Model) -> Array:
    """The weights in R's order: for each neuron its output weight, bias and input weights."""
    require_one(model)
    if not isinstance(model._network, Dense) or model._network.output_bias:
        raise ValueError("coef needs a model from compat.brnn. For others, see model.params.")
    return _flatten(model.params)


@jax.jit
def _flatten(params: Layers) -> Array:
    return jnp.column_stack([params.weights[1], params.biases[0], params.weights[0].T]).ravel()


class _Settings(NamedTuple):
    mu: Array
    mu_dec: Array
    mu_inc: Array
    mu_max: Array
    min_grad: Array
    change: Array


class _Watch(NamedTuple):
    objective: Array  # The last accepted F.
    calm: Array  # How many times running it has moved by less than `change`.


@pytree
class _R:
    settings: _Settings
    theta: Array | None
    normalize: bool = static()

    @property
    def occam(self) -> float:
        return 0.0

    @property
    def mu_max(self) -> Array:
        return self.settings.mu_max

    @property
    def scaling(self) -> Callable[[Array, Array], Scaling]:
        return scaling.unit_range if self.normalize else scaling.identity

    def draw(self, network: Architecture, key: Array, varying: Array, count: Array) -> Layers:
        assert isinstance(network, Dense)
        if self.theta is None:  # R takes the n-th root where Nguyen and Widrow take the p-th.
            return nguyen_widrow(network, key, varying, root=count)
        neurons = self.theta.reshape(network.neurons, -1)
        return Layers((neurons[:, 2:].T, neurons[:, :1]), (neurons[:, 1],))

    def begin(self, problem: Problem, theta: Array) -> tuple[Array, Array, Array, _Watch]:
        one = jnp.ones((), theta.dtype)
        alpha = len(theta) / (2 * jnp.sum(theta**2, keepdims=True))
        beta = (problem.count - len(theta)) / (2 * problem.misfit(theta, one).error)
        alpha, beta = (jnp.where((a > 0) & jnp.isfinite(a), a, 1) for a in (alpha, beta))
        return alpha, beta, self.settings.mu, _Watch(jnp.inf * one, jnp.zeros((), jnp.int32))

    def judge(self, survey: Survey, search: Search, trial: Trial) -> tuple[Array, Array]:
        accepted = trial.objective < survey.objective
        eased = jnp.maximum(search.mu * self.settings.mu_dec, 1e-20)
        return accepted, jnp.where(accepted, eased, search.mu * self.settings.mu_inc)

    def stop(
        self, problem: Problem, now: Iterate, survey: Survey, search: Search
    ) -> tuple[Array, _Watch]:
        before, best = now.watch, search.best
        calm = abs(best.objective - before.objective) < self.settings.change
        flat = abs(survey.descent).max() <= self.settings.min_grad
        converged = (before.calm >= 3) | (best.misfit.error < 0.01) | flat
        return converged, _Watch(best.objective, jnp.where(calm, before.calm + 1, 0))

    def temper(
        self, now: Iterate, alpha: Array, beta: Array, converged: Array
    ) -> tuple[Array, Array]:
        return alpha, beta

    def gamma(self, last_epoch: Array, final: Array) -> Array:
        return last_epoch
