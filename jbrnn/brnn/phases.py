"""One epoch of Levenberg-Marquardt, in four pure phases.

`linearize` and `evaluate` are the two that pass over the rows. None of the four knows a network,
a likelihood or a matrix form.
"""

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import evidence
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Recipe, Search, Survey, Trial
from jbrnn.core import status
from jbrnn.core.status import Status


def linearize(problem: Problem, recipe: Recipe, now: Iterate) -> Survey:
    """Builds the quadratic model of the objective at theta, and the posterior that it implies."""
    curvature = problem.curvature(now.theta, now.beta)
    prior = problem.spec.prior.precision(now.alpha)
    posterior = curvature.posterior(prior)
    occam = recipe.occam * problem.spec.occam(now.theta, posterior.effective)
    precision = prior + jnp.where(jnp.isfinite(occam), occam, 0)
    return Survey(
        curvature=curvature,
        gammas=problem.spec.prior.totals(posterior.effective),
        log_evidence=problem.log_evidence(
            now.theta, now.alpha, now.beta, curvature.misfit, posterior
        ),
        precision=precision,
        objective=curvature.misfit.loss + precision @ now.theta**2 / 2,
        descent=curvature.score - precision * now.theta,
    )


def propose(now: Iterate, survey: Survey, mu: Array) -> Array:
    """The step damped by mu. A failed factorization gives NaN, which no recipe accepts."""
    return survey.curvature.step(now.theta, survey.precision, mu)


def evaluate(problem: Problem, now: Iterate, survey: Survey, mu: Array, delta: Array) -> Trial:
    """Measures the objective at theta + delta."""
    theta = now.theta + delta
    misfit = problem.misfit(theta, now.beta)
    objective = misfit.loss + survey.precision @ theta**2 / 2
    return Trial(theta, misfit, objective, delta @ (survey.descent + mu * delta) / 2)


def accept(
    problem: Problem, recipe: Recipe, now: Iterate, survey: Survey, found: Search
) -> Iterate:
    """Moves to the accepted theta, updates alpha and beta, and decides whether to go on."""
    converged, watch = recipe.stop(problem, now, survey, found)
    alpha, beta = evidence.update(problem, now, survey.gammas, found.best)
    alpha, beta = recipe.temper(now, alpha, beta, converged)
    gamma = survey.gammas.sum()
    endings = [
        (~sound(survey), Status.NUMERICAL_FAILURE),
        (converged, Status.CONVERGED),
        (~found.accepted, Status.STALLED),
    ]
    return Iterate(
        theta=found.best.theta,
        alpha=alpha,
        beta=beta,
        mu=found.mu,
        gamma=jnp.where(jnp.isfinite(gamma), gamma, now.gamma),
        epochs=now.epochs + 1,
        status=status.first(endings, otherwise=Status.RUNNING),
        watch=watch,
    )


def sound(survey: Survey) -> Array:
    """Whether there is a finite objective and gradient to step on."""
    return jnp.isfinite(survey.objective) & jnp.isfinite(survey.descent).all()
