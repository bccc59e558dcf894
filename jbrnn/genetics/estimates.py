"""Heritability, genetic correlations and genetic values, for any choice of the genetic terms."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import Model
from jbrnn.brnn.model import by_member, members
from jbrnn.brnn.posterior import components, prediction
from jbrnn.brnn.posterior.components import Component
from jbrnn.brnn.process import Process
from jbrnn.core import checks, compiling, device, scaling, trees
from jbrnn.core.checks import Data
from jbrnn.genetics import gblup
from jbrnn.kernels import Kernel, covariances
from jbrnn.kernels.stationary import Stationary
from jbrnn.likelihoods import Bernoulli, Ordinal
from jbrnn.likelihoods.continuous import Continuous


class Estimate(NamedTuple):
    """`error` is the standard error, by the delta method. It is NaN without `variance_errors`."""

    value: Array
    error: Array


class Values(NamedTuple):
    """Each row's genetic value, its prediction error variance, and its reliability."""

    value: Array
    pev: Array
    reliability: Array


@device.of_data
def heritability(model: Model, terms: str | Sequence[str]) -> Estimate:
    """The narrow-sense heritability: these terms' share of the variance of all terms and the noise.

    If a kernel of distances, such as `Gaussian`, is among them or reads the same markers, this is
    the share in GBLUP, which is fitted to the same records. For two classes or ordered ones it is
    on the scale of the liability, whose noise has the variance pi^2 / 3 or 1.

    Args:
        model: One fit's result.
        terms: The names of its genetic terms.

    Returns:
        An `Estimate` of scalars, or of shape (outputs,).

    >>> import jbrnn
    >>> line, y = jnp.arange(8) // 2, jnp.array([1.0, 2, 3, 5, 6, 7, 4, 6])
    >>> model = jbrnn.fit(jax.random.key(0), line, y, kernel=jbrnn.kernels.Factor(column=0))
    >>> print(heritability(model, "kernel").value.round(1))
    0.8
    """
    names = _checked(model, terms)
    member = trees.take(by_member(model), 0)
    assert member._process is not None
    if not gblup.is_needed(member._process.terms, names):
        return total_heritability(model, names)
    return _share(*gblup.refit(member, names, _scaled_noise(member)))


@device.of_data
def total_heritability(model: Model, terms: str | Sequence[str]) -> Estimate:
    """These terms' share of the variance among the training rows, whether additive or not.

    Args:
        model, terms: As in `heritability`.

    Returns:
        An `Estimate` of scalars, or of shape (outputs,).
    """
    names = _checked(model, terms)
    return _share(model, names, None if _is_continuous(model) else _scaled_noise(model))


@device.of_data
def correlations(model: Model, terms: str | Sequence[str]) -> Estimate:
    """The correlations between the outputs in the sum of these terms: the genetic correlations.

    Args:
        model, terms: As in `heritability`. The "noise" may be among the terms.

    Returns:
        An `Estimate` of shape (outputs, outputs).
    """
    return _correlations(model, _checked(model, terms, "noise"))


@device.of_data
def values(model: Model, x: Data, terms: str | Sequence[str]) -> Values:
    """The sum of these terms for each row. The reliability is 1 - PEV over its prior variance.

    A kernel of distances, such as `Gaussian`, counts from its mean over the training rows.

    Args:
        model, terms: As in `heritability`.
        x: The animals' rows, (n, p).

    Returns:
        `Values` of shape (n,) or (n, outputs), in the units of `components`.
    """
    return _values(model, prediction.new_rows(model, x), _checked(model, terms))


def has_liability(model: Model) -> bool:
    return isinstance(model._likelihood, Continuous | Bernoulli | Ordinal)


def _checked(model: Model, terms: str | Sequence[str], *more: str) -> tuple[str, ...]:
    members(model)
    if model._process is None or not len(terms):
        raise ValueError("This needs a model with kernel terms, and the name of at least one.")
    names = (terms,) if isinstance(terms, str) else tuple(dict.fromkeys(terms))
    for name in names:
        checks.choice("A term", name, [*model._process.terms.by_name(), *more])
    return names


def _is_continuous(model: Model) -> bool:
    return isinstance(model._likelihood, Continuous)


def _scaled_noise(member: Model) -> Array:
    """Returns the variance of the noise in the units of the process, (outputs,)."""
    if isinstance(likelihood := member._likelihood, Bernoulli | Ordinal):
        return jnp.full(1, likelihood._liability_noise, member._dtype)
    if not _is_continuous(member):
        raise ValueError(f"{likelihood} has no scale of noise, and so no heritability.")
    assert member._process is not None
    return 1 / (2 * member._process.beta.ravel())


@compiling.program("names")
def _share(model: Model, names: tuple[str, ...], noise: Array | None) -> Estimate:
    """Returns these terms' share. A `noise` that is given takes the place of the model's."""

    def share(variances: dict[str, Array]) -> Array:
        by_output = {name: jnp.diagonal(a) for name, a in variances.items()}
        if noise is not None:
            by_output["noise"] = noise
        return jnp.squeeze(sum(by_output[name] for name in names) / sum(by_output.values()))

    return _estimate(share, model)


@compiling.program("names")
def _correlations(model: Model, names: tuple[str, ...]) -> Estimate:
    def total(variances: dict[str, Array]) -> Array:
        return covariances.split(jnp.stack([variances[name] for name in names]).sum(axis=0))[1]

    return _estimate(total, model)


def _estimate(function: Callable[[dict[str, Array]], Array], model: Model) -> Estimate:
    """The mean over any members."""

    def of(member: Model) -> Estimate:
        member = _with_centred_variances(member)
        assert member._process is not None
        value, slope = jax.linearize(function, jax.tree.map(jnp.atleast_2d, member.variances))
        if member._process.errors is None:
            return Estimate(value, jnp.nan * value)
        changes = jax.vmap(slope, -1)(member._by_name(member._process.errors))
        return Estimate(value, scaling.root(jnp.sum(changes**2, axis=0)))

    return jax.tree.map(lambda a: a.mean(axis=0), jax.lax.map(of, by_member(model)))


def _with_centred_variances(member: Model) -> Model:
    """Returns the model whose kernels of distances have their variances among the training rows.

    The rest of such a variance is shared by all rows, and belongs with the intercept.
    """
    process = member._process
    assert process is not None
    terms, shares = process.terms, _row_shares(process)
    features = process._features(member.x_scaling, process.x)
    factors = jnp.ones_like(terms.scales[:, 0])
    for i, (kernel, rows) in enumerate(zip(terms.kernels, features, strict=True)):
        if _is_uncentred(kernel):
            mean = shares @ kernel._matrix(rows, rows) @ shares
            factors = factors.at[i].set(shares @ kernel._diagonal(rows) - mean)
    errors = process.errors
    if errors is not None:
        errors = errors.at[: len(factors)].multiply(factors[:, None, None, None])
    terms = dataclasses.replace(terms, variances=factors[:, None] * terms.scales)
    process = dataclasses.replace(process, terms=terms, errors=errors)
    return dataclasses.replace(member, _process=process)


def _row_shares(process: Process) -> Array:
    """Returns equal shares for the rows of a process that have a record."""
    has_record = jnp.any(process.weights != 0, axis=0).astype(process.weights.dtype)
    return has_record / jnp.maximum(has_record.sum(), 1)


def _is_uncentred(kernel: Kernel) -> bool:
    return any(isinstance(factor, Stationary) for factor in kernel._factors())


@compiling.program("names")
def _values(model: Model, x: Array, names: tuple[str, ...]) -> Values:
    def parts(member: Model, x: Array) -> tuple[Component, Component]:
        assert member._process is not None
        process = dataclasses.replace(member._process, terms=member._process.terms.only(*names))
        crosses, diagonals = _centred_covariances(process, member, prediction.scaled(member, x))
        posterior = process.given(crosses, diagonals)
        variances = process.terms.total(diagonals).T + 0 * posterior.mean
        prior = jax.tree.map(jnp.zeros_like, posterior)._replace(missed=variances)
        return components.in_units(member, posterior), components.in_units(member, prior)

    (mean, pev), (_, prior) = components.mixed(model, parts, x)
    return Values(mean, pev, jnp.where(prior == 0, 0, jnp.clip(1 - pev / prior, 0, 1)))


def _centred_covariances(
    process: Process, member: Model, x: Array
) -> tuple[list[Array], list[Array]]:
    """Returns what `Process.given` takes for these rows' values.

    For a kernel of distances, a value is the departure from the training rows' mean value.
    """
    terms, shares = process.terms, _row_shares(process)
    new, training = (process._features(member.x_scaling, rows) for rows in (x, process.x))
    crosses, diagonals = terms.each(new, training), terms.diagonals(new)
    for i, (kernel, rows) in enumerate(zip(terms.kernels, training, strict=True)):
        if _is_uncentred(kernel):
            with_mean = kernel._matrix(rows, rows) @ shares
            diagonals[i] += shares @ with_mean - 2 * crosses[i] @ shares
            crosses[i] -= with_mean[None]
    return crosses, diagonals
