"""Approximate leave-one-out predictions, by taking each row's site out of the posterior.

A row's outputs have the posterior covariance C. Its site has the precision R'R, and at the
posterior mean the loss has the gradient g. Without the site,

    covariance = (C^-1 - R'R)^-1,   mean = posterior mean + covariance g.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.rows import Rows
from jbrnn.inference import centering
from jbrnn.inference.observations import Observations
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.sites import AnySites, Marginals
from jbrnn.linalg import block_diagonal
from jbrnn.posterior import distribution, extrapolation, members, more_rows, outputs, pooling
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device


@device.of_data
def leave_one_out(
    model: Model,
    x: Data,
    y: Data,
    *,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
) -> Predictive:
    """Returns what the model would predict for each of its training rows if that were left out.

    It undoes each row's part in the last Gauss-Newton step, without fitting again: for one
    Gaussian output the residual becomes r / (1 - h). That is exact for a linear model.

    Args:
        model: One fit's result.
        x, y, weights: Its training rows: (n, p), (n,) or (n, outputs), and (n,).
        observed, noise: As the fit had them.

    Returns:
        A `Predictive` for those n rows.
    """
    model = members.checked(model)
    model.likelihood.require_std(model.targets)
    table, weights = more_rows.with_cells(model, x, y, weights, observed, noise)
    if not isinstance(weights, Array) and not isinstance(model.count, jax.core.Tracer):
        count = len(table.x) if weights is None else np.sum(np.asarray(weights, float))
        fitted = np.max(jax.device_get(model.count))
        if not np.isclose(count, fitted, rtol=1e-4):
            raise ValueError(
                f"The model was fitted on rows that count as {fitted:g}, and these count as "
                f"{count:g}. Pass the fit's own x, y, weights and observed."
            )
    return dataclasses.replace(of_table(model, table), layout=model.layout)


@compiling.program()
def of_table(model: Model, table: Table) -> Predictive:
    """Returns `leave_one_out` for training rows that have been checked."""
    raw = trees.cast(table.rows(), model.dtype)
    has_gaps = model.likelihood.has_additive_noise and raw.y.ndim > 1
    observations = Observations(model.likelihood, has_gaps)

    def without_each_row(member: Model, part: Rows) -> OutputPosterior:
        return pooling.of_outputs(lambda one: of_one(one, part), member)

    def of_one(member: Model, part: Rows) -> OutputPosterior:
        if member.latent is not None:
            member = dataclasses.replace(member, latent=member.latent.in_one_form())
        part = part._replace(weights=part.weights * member.weight_scale)
        data = observations.scaled(part, member.x_scaling, member.y_scaling)
        fitted = outputs.as_fitted(member, part.x)
        if member.latent is None:
            whiten, gradient = _of_likelihood(member, observations, data, fitted.outputs)
        else:
            whiten, gradient = _of_sites(member, member.latent, data, fitted)
        fitted = fitted._replace(outputs=_downdated(fitted.outputs, whiten, gradient))
        return outputs.for_rows(member, part.x, outputs.calibrated(member, fitted))

    left_out = distribution.of_outputs(model, without_each_row, raw, raw.noise)
    return extrapolation.marked(left_out, model, raw.x)


def _of_likelihood(
    member: Model, observations: Observations, data: Rows, f: OutputPosterior
) -> tuple[Callable[[Array], Array], Array]:
    """Returns R and g for a plain network, whose curvature is that at the weights' mode."""
    likelihood = member.likelihood

    def loss(mean: Array) -> Array:
        if member.shift is None or not likelihood.is_separable:
            return observations.loss(mean, data, member.noise).value
        factors = linalg.cholesky_each(f.covariance)
        return centering.expected_loss(
            likelihood, mean, factors, data.y, data.weights, member.noise
        )

    at_mode = member.mean_function.apply(member.params, data.x)
    return observations.quadratic_model(at_mode, data, member.noise).whiten, jax.grad(loss)(f.mean)


def _of_sites(
    member: Model, latent: LatentPosterior, data: Rows, fitted: outputs.Fitted
) -> tuple[Callable[[Array], Array], Array]:
    """Returns R and g beside a latent term, where what the fit saw of a row is its site."""
    assert fitted.unexplained is not None
    marginals = Marginals(fitted.outputs.mean, fitted.outputs.variance + fitted.unexplained)
    noise = member.noise._replace(beta=member.fitted_beta)
    sites: AnySites
    if latent.keeps_rows and member.noise_correlation is None:
        data = member.terms.with_noise(data, noise.beta)
        sites = member.likelihood.recovered_sites(marginals, data, noise)
    else:
        sites = outputs.sites_of(member, data, marginals, noise)
    whiten = functools.partial(block_diagonal.times, sites.sqrt_precision)
    return whiten, -sites.score(marginals.mean)


def _downdated(
    f: OutputPosterior, whiten: Callable[[Array], Array], gradient: Array
) -> OutputPosterior:
    """Takes the sites out, by Woodbury's identity."""
    whitened = whiten(f.covariance)
    leverages = whiten(whitened.mT)
    identity = jnp.eye(f.mean.shape[1], dtype=f.mean.dtype)[None]
    remaining = (1 + 100 * jnp.finfo(f.mean.dtype).eps) * identity - leverages
    covariance = f.covariance + whitened.mT @ linalg.solve_each(remaining, whitened)
    return OutputPosterior(f.mean + jnp.einsum("nab,nb->na", covariance, gradient), covariance)
