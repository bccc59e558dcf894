"""The check of a plain network against ridge regression.

MacKay's updates can close in on the weights before they have found a signal that is weak, or that
lies along a direction in which x hardly varies. More epochs from ridge's solution would lose it
again. So where ridge regression has found such a signal, the model is that linear one.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.core import cells, trees
from jbrnn.core.status import Status
from jbrnn.core.trees import Unravel
from jbrnn.inference import laplace, ridge
from jbrnn.inference.no_latent import WholeFit
from jbrnn.inference.state import Hyperparameters, Point, State
from jbrnn.inference.training import Training
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.mean import Mean
from jbrnn.posterior.model import LinearAlternative, Model
from jbrnn.priors import partition
from jbrnn.priors.base import Prior

_FEWEST = 20  # On fewer rows, ridge's evidence may favour passing through them all.
_EXACT = 1e-3  # A fit with a smaller RMSE, as a fraction of y's deviation, has missed nothing.


class Verdict(NamedTuple):
    """The alternative for the model, and its fit if it is chosen.

    Attributes:
        gamma_by_beta: Its effective parameters among the targets of each beta.
    """

    alternative: LinearAlternative
    beta: Array
    gamma: Array
    gamma_by_beta: Array
    log_evidence: Array
    loss: lm.Loss


def verdict(training: Training, state: State, *, is_wanted: bool) -> Verdict:
    """Compares the fit that has ended in this state with ridge regression, if it is suspect.

    A verdict that is not wanted is all zeros. A fit that goes on from a model has one, so that both
    can be the carry of one loop.
    """
    training, state = lax.stop_gradient((training, state))
    if not is_wanted:
        whole = training.on_rows(training.rows._replace(y=cells.filled(training.rows.y)))
        return trees.zeros_like_result(lambda: _posterior(whole, ridge.fit(whole.rows)))
    n = training.count
    last = state.log.last(state.steps)
    reached = last.log_evidence - training.in_units_of_y(jnp.zeros_like(n))
    margin = 10 + n / 20
    is_suspect = state.gamma < 2 * training.noise.beta.size
    if training.rows.x.shape[1] <= ridge.FEW_INPUTS:  # This spares most fits the eigenvalues.
        is_suspect |= ridge.rough_bound(training.rows) > reached + margin
    y_std = training.y_moments.scale * training.y_scaling.scale
    is_suspect &= jnp.all((y_std > 0) & (last.rmse > _EXACT * y_std)) & (n >= _FEWEST)
    is_suspect &= (state.status == Status.CONVERGED) & ~training.is_held

    def compared() -> Verdict:
        fitted = ridge.fit(training.rows)
        gain = fitted.log_evidence.sum() - reached
        gamma = fitted.gamma.sum()
        has_signal = (gamma > 5) | (fitted.signal.sum() > 2)
        is_missed = (state.gamma < gamma / 4) & has_signal & (gain > -1)
        is_chosen = is_suspect & (is_missed | (gain > margin))
        linear = _posterior(training, fitted)
        return trees.where(is_chosen, linear, jax.tree.map(jnp.zeros_like, linear))

    return trees.zeros_unless(trees.in_any(is_suspect), compared)


def with_winner(network: Model, linear: Model, choice: Array) -> Model:
    """Returns one member's network, with this linear model as its alternative if that is chosen."""
    alternative = LinearAlternative(
        choice=choice,
        params=linear.params,
        alpha=linear.alpha,
        occam=linear.occam,
        shift=linear.shift,
        covariance=linear.covariance,
        partition=linear.partition,
    )
    figures = "beta", "gamma", "log_evidence", "rmse", "status", "residual_correlation"
    of_winner: dict[str, Any] = {
        name: jnp.where(choice > 0, getattr(linear, name), getattr(network, name))
        for name in figures
    }
    ridge = trees.where(choice > 0, alternative, jax.tree.map(jnp.zeros_like, alternative))
    return dataclasses.replace(network, ridge=ridge, **of_winner)


def _posterior(training: Training, fitted: ridge.Ridge) -> Verdict:
    """Returns the linear model, under the widest of the columns' priors."""
    function = Dense((), training.outputs)
    params = Layers((fitted.weights,), (fitted.constant,))
    groups = partition.of_function(function, Prior(), params, len(fitted.weights))
    linear = dataclasses.replace(
        training,
        mean=Mean(function=function, unravel=Unravel.of(params)),
        partition=groups,
        method=training.method._replace(solver=lm.Solver()),
    )
    of_constant = jnp.max(fitted.constant**2 + fitted.noise_variance / training.count)
    alpha = 1 / (2 * jnp.stack([fitted.prior_variance.max(), of_constant]))
    beta = (1 / (2 * fitted.noise_variance)).reshape(training.noise.beta.shape)
    weights, _ = ravel_pytree(params)
    point = Point(weights, Hyperparameters(alpha, beta, jnp.zeros_like(weights)))
    linearization, inverse, estimates = WholeFit(linear).approximate(point)
    alternative = LinearAlternative(
        choice=jnp.ones_like(training.is_held, jnp.int32),
        params=params,
        alpha=groups.by_name(alpha),
        occam=point.hyper.occam,
        shift=None,
        covariance=inverse.covariance,
        partition=groups,
    )
    gamma_by_beta = laplace.gamma_by_beta(linear, inverse)
    return Verdict(
        alternative,
        beta,
        estimates.gamma,
        gamma_by_beta,
        estimates.log_evidence,
        linearization.loss,
    )
