"""Laplace's approximation of the weights' posterior, and the evidence (MacKay, 1992).

    log evidence = log normalizer - loss - w'A w / 2 - (log|H| - log|A|) / 2 - log|I + T K| / 2

    w, A   The weights and their prior's diagonal precision, which is 2 alpha.
    H      J'V^-1 J + A, the Gauss-Newton Hessian. Without a latent term, V^-1 is the information.

Without a prior, Schwarz's criterion takes the place of the determinant.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import checks
from jbrnn.inference.state import Point
from jbrnn.inference.training import Training
from jbrnn.likelihoods.noise import Errors


class Estimates(NamedTuple):
    """What the posterior says of a point. A stopping rule gets it as `info.aux`.

    Attributes:
        log_evidence: That of y in scaled units.
        gamma: The effective number of parameters.
        n: The rows' total weight.
        variance: y's, in scaled units.
        warmup: Whether alpha and beta have yet to move.
    """

    log_evidence: Array
    gamma: Array
    n: Array
    variance: Array
    warmup: Array | bool = False


class Laplace(NamedTuple):
    """The approximation at a point."""

    linearization: lm.Linearization
    inverse: lm.Inverse
    estimates: Estimates

    def newton_step(self) -> tuple[Array, Array]:
        """Returns the step to the linearization's best weights, and the objective's fall there."""
        gradient = self.linearization.gradient[: len(self.inverse.effective)]
        step = -self.inverse.covariance.matvec(gradient)
        return step, -step @ gradient / 2

    def exact_step(self, step: Array, fall: Array, errors: Errors) -> lm.Info:
        """Returns the record of `newton_step`, for a problem whose minimum it reaches."""
        linearization = self.linearization
        step = jnp.pad(step, (0, len(linearization.params) - len(step)))
        objective = linearization.objective - fall
        return lm.Info(
            steps=jnp.zeros((), jnp.int32),
            previous=linearization.objective,
            gradient=linearization.gradient,
            diagonal=linearization.diagonal(),
            params=linearization.params + step,
            step=step,
            objective=objective,
            loss=lm.Loss(linearization.loss.value - fall, errors),
            accepted=jnp.isfinite(objective),
            trials=jnp.ones((), jnp.int32),
            aux=self.estimates._replace(log_evidence=self.estimates.log_evidence + fall),
            size=abs(linearization.objective),
            damped=jnp.zeros((), bool),
        )


def approximate(
    training: Training,
    problem: lm.Problem,
    point: Point,
    latent_log_det: Array | float = 0.0,
    latent_gamma: Array | float = 0.0,
) -> Laplace:
    """Returns the approximation for a problem of the mean function's weights.

    Args:
        problem: It has no penalty yet.
        latent_log_det, latent_gamma: log|I + T K|, and the latent term's effective parameters.
    """
    params, hyper = point
    m = training.mean.size
    solver = training.method.solver
    linearization = solver.linearize(problem.replace(precision=training.precision(hyper)), params)
    prior_precision = training.partition.precision(hyper.alpha)
    if training.partition.improper:
        inverse = solver.invert(linearization, None)
        log_det = len(params) * jnp.log(training.count)
    else:
        inverse = solver.invert(linearization, prior_precision)
        log_det = inverse.log_det
    checks.shaped("The solver's effective", inverse.effective, (m,))
    loss = training.observations.whole_loss(linearization.loss, hyper.beta)
    objective = loss + prior_precision @ params[:m] ** 2 / 2
    estimates = Estimates(
        log_evidence=training.log_normalizer(hyper) - objective - (log_det + latent_log_det) / 2,
        gamma=inverse.effective.sum() + latent_gamma,
        n=training.count,
        variance=training.y_moments.scale**2,
    )
    return Laplace(linearization, inverse, estimates)


def gamma_by_beta(training: Training, inverse: lm.Inverse) -> Array:
    """Returns the weights' effective parameters among the targets of each beta."""
    if inverse.by_output is not None:
        return inverse.by_output
    return inverse.effective.sum() / training.noise.beta.size
