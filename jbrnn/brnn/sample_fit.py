"""A fit of the kernels alone to a sample of the rows, from which the fit itself goes on."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.brnn.first_terms import Start
from jbrnn.core import rows, trees
from jbrnn.inference import loop, plateau, reml
from jbrnn.inference.factorized import Evaluation
from jbrnn.inference.loop import Setup
from jbrnn.inference.mackay import MacKay
from jbrnn.inference.reml import REML
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.sites import Marginals
from jbrnn.networks.mean import Mean
from jbrnn.runtime import device

_MOST_ROUNDS_FOR_A_BULK = 200


class Learned(NamedTuple):
    """The fit of the sample.

    Attributes:
        weights: V^-1 times the residuals of the first mean function, (n, q).
        mean, evaluation: Its linear mean function, and its last round.
    """

    terms: Terms
    noise: Noise
    weights: Array
    mean: Mean
    evaluation: Evaluation


def kernels_alone(scheme: REML, start: Start, rules: MacKay) -> Learned:
    """Fits the sample without the network, until its kernels have settled.

    A model's own kernels are held, and so is its network.
    """
    sample = start.sample
    is_warm = start.model is not None
    no_weights = jnp.zeros_like(sample.count, shape=sample.mean.size)
    params = jnp.concatenate([no_weights, sample.noise.thresholds])
    if start.model is not None:
        params, _ = ravel_pytree((start.model.params, start.model.noise.thresholds))
    alpha = sample.with_flat_priors(jnp.ones_like(sample.partition.totals(no_weights)))
    point = Point(params, Hyperparameters(alpha, sample.noise.beta, no_weights))
    linear, point = sample.linear_part(point, holds_network=is_warm)
    method = plateau.until_settled(params.dtype)
    linear = dataclasses.replace(linear, method=method, is_held=sample.is_held | is_warm)
    scheme = scheme.replace(form=scheme.form.prepared(start.terms, sample.rows, start.raw))

    setup = Setup(linear, rules, scheme)
    first = loop.first_state(setup, point, 1, jnp.zeros_like(alpha))
    first = trees.varying_like(first, (first, setup.scheme, linear.rows))
    rounds = reml.MOST_EARLY_ROUNDS * (1 if sample.mean.has_network else 2)
    if start.terms.has_bulk:
        rounds = _MOST_ROUNDS_FOR_A_BULK
    setup, state = lax.stop_gradient((setup, first))
    state, evaluation = loop.run(setup, state, rounds, limit=rounds, concludes=True)
    # What has been learned is only a start, but what is held keeps its derivatives.
    values, beta = trees.where(
        linear.is_held,
        (first.hyper.latent.values, first.hyper.beta),
        (state.hyper.latent.values, state.hyper.beta),
    )
    terms = scheme.parametrization.terms_at(linear, values)
    factorization = evaluation.factorization
    residuals = factorization.sites.targets - linear.mean.outputs(point.params, sample.rows.x)
    weights = factorization.solve(residuals[:, :, None])[:, :, 0]
    noise = linear.noise_at(state.point)._replace(beta=beta)
    return Learned(terms, noise, weights, linear.mean, evaluation)


def marginals_at(learned: Learned, start: Start, x: Array, means: Array) -> Marginals:
    """Returns the sample's posterior at scaled rows that have these outputs of its mean."""
    weights, correction = learned.evaluation.solved.projection
    sample_x = start.sample.rows.x
    factorization = learned.evaluation.factorization
    latent = factorization.posterior(learned.terms, sample_x, weights, correction.left)

    def at(part: Array) -> Marginals:
        posterior = latent.at(part)
        return Marginals(posterior.mean, jnp.diagonal(posterior.covariance, axis1=1, axis2=2))

    mean, variance = rows.each(at, x, chunk=device.chunk_rows(4 * weights.size * x.dtype.itemsize))
    return Marginals(means + mean, jnp.maximum(variance, jnp.finfo(x.dtype).eps))
