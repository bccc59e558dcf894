"""Each marker's effect in GBLUP, and the test of whether it has one.

With REML's projection P, a marker of the counts m has

    z = m'P y / sqrt(m'P m),

which is standard normal where it has no effect, whatever the families are. That is the estimate of
its effect over the estimate's own deviation, whose square is the prior's variance less the
posterior's (Gualdron Duarte et al., 2014).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jbrnn.brnn import Model
from jbrnn.genetics import markers, single_step
from jbrnn.genetics.markers import Reference
from jbrnn.kernels import Linear
from jbrnn.kernels.relationships import Relationships
from jbrnn.latent.henderson import RandomPrior
from jbrnn.latent.sparse_design import Grouping
from jbrnn.latent.sparse_factorization import Eliminated
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.posterior import members
from jbrnn.posterior.effects import effects
from jbrnn.runtime import compiling

_ROUNDING = 1e-13  # A marker that explains less of its prior variance has no test.


class Associations(NamedTuple):
    """Arrays of the host, (markers,) or (markers, outputs).

    Attributes:
        effect, sd: The posterior of what one more allele adds.
        z, p: The test's statistic, and its two-sided p-value. They are NaN for a marker that does
            not vary, or that the fixed effects explain.
    """

    effect: np.ndarray
    sd: np.ndarray
    z: np.ndarray
    p: np.ndarray

    @classmethod
    def of(cls, effect: np.ndarray, variance: np.ndarray, prior: np.ndarray) -> "Associations":
        """Returns the tests from the effects' posterior and prior variances."""
        explained = prior - variance
        rounding = max(_ROUNDING, 100 * np.finfo(explained.dtype).eps)
        z = effect / np.sqrt(np.where(explained > rounding * prior, explained, np.nan))
        p = np.vectorize(math.erfc, otypes=[float])(abs(z) / math.sqrt(2))
        return cls(effect, np.sqrt(variance), z, p)


def associations(model: Model) -> Associations:
    """Tests each column of a model's `Linear` terms, which on markers is a genome-wide scan.

    Args:
        model: One fit's result. For the usual test its only term of the markers is `Linear`.

    Returns:
        `Associations`, for all columns of x. Those of no `Linear` term have NaN as z and p.

    >>> import jbrnn
    >>> x = np.random.default_rng(0).binomial(2, 0.5, (80, 40)).astype(float)
    >>> y = x[:, 7] + np.random.default_rng(1).normal(0, 0.5, 80)
    >>> model = jbrnn.fit(jax.random.key(0), x, y, kernel=Linear())
    >>> int(associations(model).p.argmin())
    7
    """
    if members.count(model) > 1 or model.is_automatic:
        raise ValueError("An association test needs one fit with kernel terms of your own choice.")
    member = jax.device_get(members.first(model))
    linear = {t: each for t, each in enumerate(member.terms.kernels) if isinstance(each, Linear)}
    if not linear:
        raise ValueError("This needs a model with a kernels.Linear term.")
    prior = np.zeros((member.inputs, member.terms.variances.shape[1]))
    for t, kernel in linear.items():
        assert kernel.row_norm is not None
        columns = list(kernel.columns or range(member.inputs))
        prior[columns] += member.terms.variances[t] / kernel.row_norm**2
    mean, std = jax.device_get(effects(model))
    x_scale = np.where(member.x_scaling.scale > 0, member.x_scaling.scale, np.inf)
    scale = np.asarray(member.likelihood.output_units(member.y_scaling).scale)
    prior = prior * (scale / x_scale[:, None]) ** 2 * np.reshape(member.inflation, (1, -1))
    return Associations.of(mean, std**2, prior.reshape(mean.shape).astype(mean.dtype))


def in_single_step(member: Model, grouping: Grouping, reference: Reference) -> Associations:
    """Returns the tests, (markers, q), from a sparse term's first coefficient.

    The effects are the regression of the markers' on the genotyped animals' values. Their variances
    need the covariances between all of those, so a Monte Carlo fit has NaN for them.
    """
    solved = _of_genotyped(member, grouping)
    by_block = [
        _of_markers(*solved, reference.norm, *block)
        for block in markers.blocks(reference.calls, reference.center)
    ]
    count = len(reference.calls)
    effect, variance, prior = (np.concatenate(each)[:count] for each in zip(*by_block, strict=True))
    return Associations.of(effect, variance, prior)


@compiling.program("grouping")
def _of_genotyped(member: Model, grouping: Grouping) -> tuple[Array, Array | None, Array, Array]:
    """Returns G^-1 u, its covariance over repeated data, the variances, and the markers' share."""
    latent = member.latent
    assert isinstance(latent, SparsePosterior)
    prior = dict(latent.equations.with_priors())[grouping]
    assert isinstance(prior, RandomPrior)
    assert isinstance(prior.structure, Relationships)
    genotyped = prior.structure.genotyped
    assert genotyped is not None
    q = member.outputs
    animals = genotyped.animals
    scale = member.likelihood.output_units(member.y_scaling).scale.ravel()
    variances = jnp.diagonal(prior.covariance)[:q]
    solved = grouping.of(latent.solutions)[animals, :q]
    weights = cho_solve((genotyped.factor, True), scale[None] * solved[:, :, -1])
    share = (1 - single_step.BLEND) * genotyped.scale
    if not isinstance(latent.factorization, Eliminated):
        return weights, None, scale**2 * variances, share

    g = len(animals)
    errors = latent.factorization.between_levels(
        grouping, jnp.repeat(animals, g), jnp.tile(animals, g)
    )
    inverse = genotyped.correction + genotyped.pedigree_inverse
    covariances = []
    for a in range(q):
        of_weights = member.covariance.between_rows(solved[:, a, :-1])
        posterior = errors[:, a, a].reshape(g, g) + of_weights
        covariances.append(scale[a] ** 2 * (variances[a] * inverse - inverse @ posterior @ inverse))
    return weights, jnp.stack(covariances), scale**2 * variances, share


@compiling.program()
def _of_markers(
    weights: Array,
    covariances: Array | None,
    variances: Array,
    share: Array,
    norm: Array,
    calls: Array,
    center: Array,
) -> tuple[Array, Array, Array]:
    """Returns some markers' effects, with their posterior and their prior variances."""
    loadings = share / norm**2 * markers.centred(calls, center)
    effect = loadings @ weights
    prior = jnp.broadcast_to(share / norm**2 * variances, effect.shape)
    if covariances is None:
        return effect, jnp.nan * prior, prior
    explained = jnp.sum((loadings[None] @ covariances) * loadings[None], axis=2).T
    return effect, prior - explained, prior
