"""MacKay's update of alpha and beta towards the evidence's maximum."""

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Survey, Trial


def update(problem: Problem, now: Iterate, survey: Survey, trial: Trial) -> tuple[Array, Array]:
    """alpha_g = gamma_g / (2 E_g), and the likelihood's own update of beta.

    Where a value is not a positive number, as when H did not factorize, the old one stays.
    """
    spec, old = problem.spec, now.point
    gammas, sizes = survey.gammas, spec.prior.totals(trial.theta**2)
    if now.tied is not None:
        gammas, sizes = (jnp.where(now.tied, spec.prior.pooled(a), a) for a in (gammas, sizes))
    alpha = gammas / (2 * sizes)
    beta = spec.likelihood.update(trial.misfit, old.noise.beta, survey.by_output, problem.count)
    return _positive_or(alpha, old.alpha), _positive_or(beta, old.noise.beta)


def _positive_or(value: Array, old: Array) -> Array:
    return jnp.where((value > 0) & jnp.isfinite(value), value, old)
