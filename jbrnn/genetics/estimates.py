"""Heritability, genetic correlations and genetic values, for any choice of the genetic terms."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import Model
from jbrnn.core import checks, numerics
from jbrnn.core.checks import Data
from jbrnn.genetics import gblup
from jbrnn.kernels import Kernel, covariances
from jbrnn.kernels.stationary import Stationary
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.latent.reduction import PriorCovariances
from jbrnn.likelihoods import Bernoulli, Ordinal
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.posterior import components, members, more_rows, outputs
from jbrnn.posterior.components import Component
from jbrnn.runtime import compiling, device


class Estimate(NamedTuple):
    """A value and its standard error (delta method), which is NaN without `variance_errors`."""

    value: Array
    error: Array


class Values(NamedTuple):
    """Each row's genetic value, its prediction error variance, and its reliability."""

    value: Array
    pev: Array
    reliability: Array


@device.of_data
def heritability(
    model: Model, terms: str | Sequence[str], *, within: str | Sequence[str] = ()
) -> Estimate:
    """Computes the narrow-sense heritability: these terms' share of all variance, noise included.

    If a kernel of distances, such as `Gaussian`, is among them or reads the same markers, this is
    the share in GBLUP, which is fitted to the same records. For two classes or ordered ones it is
    on the scale of the liability, whose noise has the variance pi^2 / 3 or 1.

    Args:
        model: One fit's result.
        terms: The names of its genetic terms.
        within: Those of any terms that the whole is to leave out, such as a random herd's.

    Returns:
        An `Estimate` of scalars, or of shape (outputs,).

    >>> import jbrnn
    >>> line, y = jnp.arange(8) // 2, jnp.array([1.0, 2, 3, 5, 6, 7, 4, 6])
    >>> model = jbrnn.fit(jax.random.key(0), line, y, kernel=jbrnn.kernels.Factor(column=0))
    >>> print(heritability(model, "kernel").value.round(1))
    0.8
    """
    names = _checked(model, terms)
    left_out = _left_out(model, names, within)
    member = members.first(model)
    if not gblup.is_needed(member.terms, names):
        return total_heritability(model, names, within=left_out)
    refitted, genetic, noise = gblup.refit(member, names, _scaled_noise(member))
    return _share(refitted, genetic, gblup.renamed(member.terms, names, left_out), noise)


@device.of_data
def total_heritability(
    model: Model, terms: str | Sequence[str], *, within: str | Sequence[str] = ()
) -> Estimate:
    """Computes these terms' share of the variance among the training rows, additive or not.

    Args:
        model, terms, within: As in `heritability`.

    Returns:
        An `Estimate` of scalars, or of shape (outputs,).
    """
    names = _checked(model, terms)
    left_out = _left_out(model, names, within)
    if model.likelihood.has_additive_noise:
        return _share(model, names, left_out, None)
    return _share(model, names, left_out, _scaled_noise(members.first(model)))


@device.of_data
def correlations(model: Model, terms: str | Sequence[str]) -> Estimate:
    """Computes the genetic correlations: those between the outputs in the sum of these terms.

    Args:
        model, terms: As in `heritability`. The "noise" may be among the terms.

    Returns:
        An `Estimate` of shape (outputs, outputs).
    """
    return _correlations(model, _checked(model, terms, "noise"))


@device.of_data
def values(model: Model, x: Data, terms: str | Sequence[str]) -> Values:
    """Computes each row's genetic value, which is the sum of these terms.

    Its reliability is 1 less the prediction error variance (PEV) over its prior variance. A kernel
    of distances, such as `Gaussian`, counts from its mean over the training rows.

    Args:
        model, terms: As in `heritability`.
        x: The animals' rows, (n, p).

    Returns:
        `Values` of shape (n,) or (n, outputs), in the units of `components`.
    """
    return _values(model, more_rows.inputs(model, x), _checked(model, terms))


def has_liability(model: Model) -> bool:
    """Returns whether y is, or is cut from, a number with noise of some variance."""
    return isinstance(model.likelihood, Continuous | Bernoulli | Ordinal)


def _checked(model: Model, terms: str | Sequence[str], *more: str) -> tuple[str, ...]:
    """Returns these names, each once. They must be the model's terms, or among `more`."""
    members.count(model)
    if model.latent is None or not len(terms):
        raise ValueError("This needs a model with kernel terms, and the name of at least one.")
    if isinstance(terms, str):
        terms = [terms]
    names = tuple(dict.fromkeys(terms))
    for name in names:
        checks.choice("A term", name, [*model.terms.by_name(), *more])
    return names


def _left_out(model: Model, names: tuple[str, ...], within: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the checked terms of `within`, none of which may be genetic."""
    if not len(within):
        return ()
    left_out = _checked(model, within)
    for name in set(left_out).intersection(names):
        raise ValueError(f"The heritability of {name!r} cannot be within {name!r} itself.")
    return left_out


def _scaled_noise(member: Model) -> Array:
    """Returns the variance of the noise in the units of the latent term, (outputs,)."""
    if not has_liability(member):
        raise ValueError(f"{member.likelihood} has no scale of noise, and so no heritability.")
    variances = member.likelihood.noise_on_outputs(member.fitted_beta)
    return jnp.asarray(variances, member.dtype).ravel()


@compiling.program("names", "left_out")
def _share(
    model: Model, names: tuple[str, ...], left_out: tuple[str, ...], noise: Array | None
) -> Estimate:
    """Returns these terms' share. A `noise` that is given takes the place of the model's."""

    def share(variances: dict[str, Array]) -> Array:
        by_output = {name: jnp.diagonal(a) for name, a in variances.items() if name not in left_out}
        if noise is not None:
            by_output["noise"] = noise
        return jnp.squeeze(sum(by_output[name] for name in names) / sum(by_output.values()))

    return _estimate(share, model)


@compiling.program("names")
def _correlations(model: Model, names: tuple[str, ...]) -> Estimate:
    def correlation(variances: dict[str, Array]) -> Array:
        total = jnp.stack([variances[name] for name in names]).sum(axis=0)
        _, correlations = covariances.split(total)
        return correlations

    return _estimate(correlation, model)


def _estimate(function: Callable[[dict[str, Array]], Array], model: Model) -> Estimate:
    """Computes a function of the variances with its error, averaged over any members.

    The delta method applies the function's Jacobian to a factor of the variances' covariance.
    """

    def of_member(member: Model) -> Estimate:
        member = _with_centred_variances(member)
        value, jvp = jax.linearize(function, jax.tree.map(jnp.atleast_2d, member.variances))
        if member.variance_error_factor is None:
            return Estimate(value, jnp.nan * value)
        changes = jax.vmap(jvp, -1)(member.by_term(member.variance_error_factor))
        return Estimate(value, numerics.safe_sqrt(jnp.sum(changes**2, axis=0)))

    return jax.tree.map(lambda values: values.mean(axis=0), members.each(of_member, model))


def _with_centred_variances(member: Model) -> Model:
    """Returns the model whose kernels of distances have their variances among the training rows.

    The rest of such a variance is shared by all rows, and belongs with the intercept.
    """
    latent = member.latent
    assert latent is not None
    terms = latent.terms
    averaging = _averaging_weights(latent)
    factors = jnp.ones_like(terms.variances[:, 0])
    for t, (kernel, rows) in enumerate(zip(terms.kernels, terms.features(latent.x), strict=True)):
        if _is_uncentred(kernel):
            mean = averaging @ kernel.covariance_matrix(rows, rows) @ averaging
            factors = factors.at[t].set(averaging @ kernel.covariance_diagonal(rows) - mean)
    errors = member.variance_error_factor
    if errors is not None:
        errors = errors.at[: len(factors)].multiply(factors[:, None, None, None])
    terms = dataclasses.replace(terms, variances=factors[:, None] * terms.variances)
    latent = dataclasses.replace(latent, terms=terms)
    return dataclasses.replace(member, latent=latent, variance_error_factor=errors)


def _averaging_weights(latent: LatentPosterior) -> Array:
    """Returns the weights of a mean over the centres that have a record."""
    has_record = jnp.any(latent.weights != 0, axis=0).astype(latent.weights.dtype)
    return has_record / jnp.maximum(has_record.sum(), 1)


def _is_uncentred(kernel: Kernel) -> bool:
    return any(isinstance(factor, Stationary) for factor in kernel.multiplicands())


@compiling.program("names")
def _values(model: Model, x: Array, names: tuple[str, ...]) -> Values:
    def posterior_and_prior(member: Model, x: Array) -> tuple[Component, Component]:
        assert member.latent is not None
        latent = member.latent.only(*names)
        scaled = outputs.scaled(member, x)
        if any(map(_is_uncentred, latent.terms.kernels)):
            centred = _centred_prior(latent, scaled)
            posterior = latent.given(centred)
            diagonals = centred.diagonals
        else:
            posterior = latent.at(scaled)
            diagonals = latent.terms.diagonals(latent.terms.features(scaled))
        variances = latent.terms.total(diagonals).T + 0 * posterior.mean
        prior = jax.tree.map(jnp.zeros_like, posterior)._replace(unexplained=variances)
        return components.in_units(member, posterior), components.in_units(member, prior)

    posterior, prior = components.mixed(model, posterior_and_prior, x)
    mean, pev = posterior
    _, prior_variance = prior
    reliability = jnp.where(prior_variance == 0, 0, jnp.clip(1 - pev / prior_variance, 0, 1))
    return Values(mean, pev, reliability)


def _centred_prior(latent: LatentPosterior, x: Array) -> PriorCovariances:
    """Returns the prior covariances of these rows' values.

    For a kernel of distances, a value is the departure from the training rows' mean value.
    """
    terms = latent.terms
    averaging = _averaging_weights(latent)
    crosses, diagonals = latent.prior_at(x)
    for t, (kernel, rows) in enumerate(zip(terms.kernels, terms.features(latent.x), strict=True)):
        if _is_uncentred(kernel):
            with_mean = kernel.covariance_matrix(rows, rows) @ averaging
            diagonals[t] += averaging @ with_mean - 2 * crosses[t] @ averaging
            crosses[t] -= with_mean[None]
    return PriorCovariances(crosses, diagonals)
