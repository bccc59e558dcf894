"""MacKay's update of alpha and beta towards the evidence's maximum."""

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Point, Survey, Trial


def update(problem: Problem, old: Point, survey: Survey, trial: Trial) -> tuple[Array, Array]:
    """alpha_g = gamma_g / (2 E_g), and the likelihood's own update of beta.

    Where a value is not a positive number, as when H did not factorize, the old one stays.
    """
    spec, beta = problem.spec, old.noise.beta
    alpha = survey.gammas / (2 * spec.prior.totals(trial.theta**2))
    beta = spec.likelihood.update(trial.misfit, beta, survey.by_output, problem.count)
    return _positive_or(alpha, old.alpha), _positive_or(beta, old.noise.beta)


def _positive_or(value: Array, old: Array) -> Array:
    return jnp.where((value > 0) & jnp.isfinite(value), value, old)
