"""The fixed and the random effects of a formula's fit, in the formula's own terms."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jbrnn.brnn import Model
from jbrnn.genetics import level_effects
from jbrnn.latent.henderson import FlatPrior, RandomPrior
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.lm.primal import PrimalCovariance
from jbrnn.networks.fixed import WithEffects
from jbrnn.pipeline.formula import coding
from jbrnn.pipeline.formula.components import Place, units_of
from jbrnn.pipeline.formula.design import Design


class Table(NamedTuple):
    """Some effects and their standard errors, (names, q)."""

    names: list[str]
    estimates: np.ndarray
    errors: np.ndarray


class Levels(NamedTuple):
    """A grouping's values, prediction error variances and prior variances, (levels, k q)."""

    values: np.ndarray
    error_variances: np.ndarray
    prior_variances: np.ndarray


def posterior_of(model: Model) -> SparsePosterior:
    assert isinstance(model.latent, SparsePosterior)
    return model.latent


def narrow_coefficients(design: Design, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Returns any intercept and the narrow terms' coefficients, (m, q), and their covariance."""
    assert isinstance(model.covariance, PrimalCovariance)
    params, offset, x_scaling, y_scaling, factor = jax.device_get(
        (
            model.params,
            model.offset,
            model.x_scaling,
            model.y_scaling,
            model.covariance.inverse_factor,
        )
    )
    m = len(design.fixed.basis)
    scale = units_of(design, model)
    if isinstance(params, WithEffects):
        weights = np.vstack([params.network.biases[0], params.effects])
    else:
        weights = params.biases[0][None]
    weights = np.array(weights)
    weights[0] += offset

    # From the engine's scaled columns to the orthonormal ones, and from those to the formula's.
    to_slopes = design.fixed.basis / x_scaling.scale[:m]
    linear_map = np.zeros((1 + m, 1 + m))
    linear_map[0, 0] = 1
    linear_map[0, 1:] = (
        -x_scaling.center[:m] / x_scaling.scale[:m] - design.fixed.center @ to_slopes
    )
    linear_map[1:, 1:] = to_slopes
    estimates = linear_map @ weights * scale
    if design.response.is_normal:
        estimates[0] += np.ravel(y_scaling.center)
    else:
        no_exposure = jax.device_put(np.ones((1, model.inputs)))
        estimates[0] += np.ravel(model.likelihood.output_offsets(y_scaling, no_exposure))
    first = 0 if design.fixed.has_intercept else 1
    root = np.kron(linear_map[first:], np.diag(scale)) @ factor.T[: weights.size]
    return estimates[first:], root @ root.T


def fixed(design: Design, model: Model) -> Table:
    """Returns all fixed effects in the formula's order. The model must have its errors."""
    estimates, covariance = narrow_coefficients(design, model)
    errors = np.sqrt(np.diagonal(covariance)).reshape(estimates.shape)
    start = int(design.fixed.has_intercept)
    parts = [Table([coding.INTERCEPT] * start, estimates[:start], errors[:start])]
    groupings = iter(posterior_of(model).equations.with_priors()[len(design.random) :])
    for term, term_scale in zip(design.fixed.terms, design.fixed.scales, strict=True):
        names = term.names(design.variables)
        if term_scale is None:
            of_term = slice(start, start + term.size)
            parts.append(Table(names, estimates[of_term], errors[of_term]))
            start += term.size
            continue
        grouping, prior = next(groupings)
        assert isinstance(prior, FlatPrior)
        mean, covariances, totals = _first(
            term.size, *level_effects.of(model, grouping), prior.totals
        )
        units = np.where(totals > 0, units_of(design, model) / term_scale, np.nan)
        parts.append(Table(names, units * mean, units * np.sqrt(np.diagonal(covariances, 0, 1, 2))))
    return Table(
        [name for part in parts for name in part.names],
        np.vstack([part.estimates for part in parts]),
        np.vstack([part.errors for part in parts]),
    )


def values(design: Design, model: Model, place: Place, count: int) -> np.ndarray:
    """Returns those of a grouping's first so many levels, (count, k q)."""
    posterior = posterior_of(model)
    grouping = posterior.equations.layout.groupings[place.term]
    means = np.asarray(posterior.solutions)[grouping.first_node : grouping.end_node, :, -1]
    by_level = means.reshape(grouping.levels, -1)[:count]
    return by_level @ _to_coefficients(design, model, place).T


def levels(design: Design, model: Model, place: Place, count: int) -> Levels:
    """Returns the same with their variances. The model must have its errors."""
    grouping, prior = posterior_of(model).equations.with_priors()[place.term]
    assert isinstance(prior, RandomPrior)
    linear_map = _to_coefficients(design, model, place)
    mean, covariances, relationships = _first(
        count, *level_effects.of(model, grouping), prior.structure.variances(np.float64)
    )
    within_level = np.diagonal(linear_map @ np.asarray(prior.covariance) @ linear_map.T)
    error_variances = np.einsum("ia,lab,ib->li", linear_map, covariances, linear_map)
    return Levels(mean @ linear_map.T, error_variances, np.outer(relationships, within_level))


def log_likelihood(design: Design, model: Model) -> float:
    """Returns REML's, with a flat density of 1 on the formula's coefficients, or the maximum one.

    The engine's evidence has that density on the coefficients of its own columns.
    """
    q = len(design.response.traits)
    value = float(jax.device_get(model.log_evidence))
    value += q * np.log(np.diagonal(design.fixed.basis)).sum()
    value -= q * sum(term.size * math.log(scale) for term, scale in design.fixed.absorbed)
    if not design.reml:
        _, covariance = narrow_coefficients(design, model)
        value -= np.linalg.slogdet(2 * math.pi * covariance)[1] / 2
    return float(value)


def _to_coefficients(design: Design, model: Model, place: Place) -> np.ndarray:
    """Returns the map from a term's effects in the engine to a grouping's coefficients."""
    basis = design.random[place.term].basis[place.coefficients]
    return np.kron(basis, np.diag(units_of(design, model)))


def _first(count: int, *by_level: Array) -> list[np.ndarray]:
    return [np.asarray(values)[:count] for values in by_level]
