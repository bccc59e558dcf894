"""MacKay's update of alpha and beta towards the evidence's maximum."""

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Trial


def update(problem: Problem, now: Iterate, gammas: Array, trial: Trial) -> tuple[Array, Array]:
    """alpha_g = gamma_g / (2 E_g), and the likelihood's own update of beta.

    Where a value is not a positive number, as when H did not factorize, the old one stays.
    """
    alpha = gammas / (2 * problem.spec.prior.totals(trial.theta**2))
    beta = problem.spec.likelihood.update(trial.misfit, gammas.sum(), problem.count)
    return _positive_or(alpha, now.alpha), _positive_or(beta, now.beta)


def _positive_or(value: Array, old: Array) -> Array:
    return jnp.where((value > 0) & jnp.isfinite(value), value, old)
