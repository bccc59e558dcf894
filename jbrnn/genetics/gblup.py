"""The additive model of the same records, for a model whose genetic terms are not all additive.

The data hardly separate a Gaussian term from the additive one or from the noise, so neither's
variance gives a heritability. GBLUP is therefore fitted afresh. A model keeps no targets, but an
exact process determines them: y less the mean is (K + N) times its weights.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import Model, fit
from jbrnn.genetics.markers import CentredGaussian
from jbrnn.kernels import Factor, Kernel, Linear
from jbrnn.kernels.stationary import Stationary
from jbrnn.kernels.terms import Terms
from jbrnn.networks.fixed import Fixed
from jbrnn.runtime import compiling

_GENETIC = "genetic"
_OTHER = "other"
_RESIDUAL = "residual"
_KEPT = 1e-3  # The share of a noise that stays known where the fit can estimate all of it.


class Refit(NamedTuple):
    """GBLUP, with the names of its genetic terms and the noise that is not among its terms."""

    model: Model
    names: tuple[str, ...]
    noise: Array


class _Records(NamedTuple):
    """What a process was fitted on, in scaled units, (units, outputs)."""

    y: Array
    noise: Array
    observed: Array
    known: Array  # The share of the model's noise that `noise` holds, (outputs,).


def is_needed(terms: Terms, names: Collection[str]) -> bool:
    """Returns whether these terms, or another on their columns, are not additive."""
    genetic, _ = _split(terms, names)
    return not all(map(_is_additive, genetic))


def refit(member: Model, names: Collection[str], noise: Array) -> Refit:
    """Fits the additive model for one member, whose own noise has these scaled variances."""
    latent = member.latent
    assert latent is not None
    if not latent.reduction.is_exact:
        raise ValueError(
            "A heritability beside a Gaussian term is GBLUP's, which needs all training rows. "
            "Fit with inducing=False, or with Linear alone."
        )
    records = _records(member, noise)
    size, inputs = latent.x.shape
    genetic, others = _split(latent.terms, names)
    terms = {f"{_GENETIC} {i}": kernel for i, kernel in enumerate(_additive(genetic))}
    genetic_names = tuple(terms)
    terms |= {f"{_OTHER} {i}": kernel for i, kernel in enumerate(others)}
    terms[_RESIDUAL] = Factor(column=inputs)
    fixed = None
    if isinstance(member.mean_function, Fixed):
        fixed = member.mean_function.columns
    model = fit(
        compiling.key(0),
        jnp.column_stack([latent.x, jnp.arange(size, dtype=latent.x.dtype)]),
        records.y,
        kernel=terms,
        fixed=fixed,
        noise=records.noise,
        observed=records.observed,
        standardize=False,
        inducing=False,
        rank=0,
    )
    return Refit(model, genetic_names, records.known * noise)


def renamed(terms: Terms, names: Collection[str], others: Collection[str]) -> tuple[str, ...]:
    """Returns what `refit` for these names calls some of the other terms."""
    _, not_genetic = _split(terms, names)
    by_name = zip(terms.names, terms.kernels, strict=True)
    chosen = {id(kernel) for name, kernel in by_name if name in others}
    return tuple(f"{_OTHER} {i}" for i, kernel in enumerate(not_genetic) if id(kernel) in chosen)


def _is_additive(kernel: Kernel) -> bool:
    return not any(
        isinstance(each, Stationary | CentredGaussian) for each in kernel.multiplicands()
    )


def _split(terms: Terms, names: Collection[str]) -> tuple[list[Kernel], list[Kernel]]:
    """Returns the genetic kernels, and then the rest.

    A `Linear` and a Gaussian kernel on the same markers are both genetic if either is named.
    """
    pairs = list(zip(terms.names, terms.kernels, strict=True))
    genetic_columns = [_columns(kernel) for name, kernel in pairs if name in names]
    genetic = []
    others = []
    for name, kernel in pairs:
        is_of_markers = isinstance(kernel, Linear) or not _is_additive(kernel)
        if name in names or (is_of_markers and _columns(kernel) in genetic_columns):
            genetic.append(kernel)
        else:
            others.append(kernel)
    return genetic, others


def _columns(kernel: Kernel) -> tuple:
    return tuple(factor.columns for factor in kernel.multiplicands())


def _additive(kernels: list[Kernel]) -> list[Kernel]:
    """Returns them with a `Linear` for each kernel of distances, unless one is there already."""

    def straightened(factor: Kernel) -> Kernel:
        if _is_additive(factor):
            return factor
        return Linear(columns=factor.columns)

    additive = [kernel for kernel in kernels if _is_additive(kernel)]
    for kernel in kernels:
        if _columns(kernel) not in map(_columns, additive):
            additive.append(kernel.map_multiplicands(straightened))
    return additive


@compiling.program()
def _records(member: Model, noise: Array) -> _Records:
    """Recovers the targets from the posterior's weights, as the module describes."""
    latent = member.latent
    assert latent is not None
    assert member.offset is not None
    covariances = latent.reduction.noise_covariances()
    residuals = jnp.einsum("mab,bm->ma", covariances, latent.weights)
    y = member.offset[None] + latent.mean(latent.x) + residuals
    variances = jnp.diagonal(covariances, 0, 1, 2)
    observed = latent.weights.T != 0
    # Only repeated records and sites tell of a noise that the units' own values do not show.
    is_plain = jnp.all(~observed | jnp.isclose(variances, noise[None], rtol=1e-3, atol=0), axis=0)
    known = jnp.where(is_plain & member.likelihood.has_additive_noise, _KEPT, 1)
    return _Records(y, jnp.where(observed, known[None] * variances, 1), observed, known)
