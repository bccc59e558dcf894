"""One epoch of Levenberg-Marquardt, in four pure phases.

`linearize` and `evaluate` are the two that pass over the rows. None of the four knows a network,
a likelihood or a matrix form.
"""

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import evidence
from jbrnn.brnn.likelihoods.base import Noise
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Point, Recipe, Search, Step, Survey, Trial
from jbrnn.core import linalg, status
from jbrnn.core.status import Status


def linearize(problem: Problem, recipe: Recipe, now: Iterate) -> Survey:
    """Builds the quadratic model of the objective at theta, and the posterior that it implies."""
    theta, alpha, noise, pull = now.point
    curvature = problem.curvature(theta, noise)
    prior = problem.spec.prior.precision(alpha)
    posterior = curvature.posterior(prior)
    occam = problem.spec.occam(theta, posterior.effective)
    pull = recipe.pull(jnp.where(jnp.isfinite(occam), occam, 0), pull)
    precision = prior + pull
    return Survey(
        curvature=curvature,
        gammas=problem.spec.prior.totals(posterior.effective),
        by_output=posterior.by_output,
        log_evidence=problem.log_evidence(theta, alpha, noise.beta, curvature.misfit, posterior),
        pull=pull,
        precision=precision,
        objective=curvature.misfit.loss + precision @ theta**2 / 2,
        descent=curvature.scores[0] - precision * theta,
    )


def propose(now: Iterate, survey: Survey, mu: Array) -> Step:
    """The step damped by mu. A failed factorization gives NaN, which no recipe accepts.

    The likelihood's cuts, if any, step with the weights, through the Schur complement of H.
    """
    curvature, theta = survey.curvature, now.point.theta
    (information, score), coupling = curvature.cuts, curvature.scores[1:]
    pulls = jnp.concatenate([(survey.precision * theta)[None], jnp.zeros_like(coupling)])
    solved = curvature.solve(pulls, survey.precision + mu)
    alone, responses = solved[0], solved[1:]
    if not len(score):
        return Step(alone, score)
    damping = mu + linalg.jitter(jnp.diagonal(information))
    cuts = linalg.solve(information - coupling @ responses.T, damping, score - coupling @ alone)
    return Step(alone - cuts @ responses, cuts)


def evaluate(problem: Problem, now: Iterate, survey: Survey, mu: Array, step: Step) -> Trial:
    """Measures the objective after a step."""
    theta, cuts = now.point.theta + step.theta, now.point.noise.cuts + step.cuts
    misfit = problem.misfit(theta, now.point.noise._replace(cuts=cuts))
    objective = misfit.loss + survey.precision @ theta**2 / 2
    promised = step.theta @ (survey.descent + mu * step.theta)
    promised += step.cuts @ (survey.curvature.cuts.score + mu * step.cuts)
    return Trial(theta, cuts, misfit, objective, promised / 2)


def accept(
    problem: Problem, recipe: Recipe, now: Iterate, survey: Survey, found: Search
) -> Iterate:
    """Moves to the accepted theta, updates alpha and beta, and decides whether to go on."""
    converged, watch = recipe.stop(problem, now, survey, found)
    tied = now.tied
    if tied is not None:  # Freed any sooner, their alphas shut out inputs not yet put to use.
        tied, converged = tied & ~converged, converged & ~tied
    alpha, beta = evidence.update(problem, now, survey, found.best)
    alpha, beta = recipe.temper(now, alpha, beta, converged)
    gamma = survey.gammas.sum()
    endings = [
        (~sound(survey), Status.NUMERICAL_FAILURE),
        (converged, Status.CONVERGED),
        (~found.accepted, Status.STALLED),
    ]
    return Iterate(
        point=Point(found.best.theta, alpha, Noise(beta, found.best.cuts), survey.pull),
        kept=now.kept,
        mu=found.mu,
        gamma=jnp.where(jnp.isfinite(gamma), gamma, now.gamma),
        epochs=now.epochs + 1,
        status=status.first(endings, otherwise=Status.RUNNING),
        watch=watch,
        tied=tied,
    )


def sound(survey: Survey) -> Array:
    """Whether there is a finite objective and gradient to step on."""
    return jnp.isfinite(survey.objective) & jnp.isfinite(survey.descent).all()
