"""Each marker's effect in GBLUP, and the test of whether it has one.

With REML's projection P, a marker of the counts m has

    z = m'P y / sqrt(m'P m),

which is standard normal where it has no effect, whatever the families are. That is the estimate of
its effect over the estimate's own deviation, whose square is the prior's variance less the
posterior's (Gualdron Duarte et al., 2014).
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jbrnn.brnn import Model
from jbrnn.genetics import herds, markers, single_step
from jbrnn.genetics.markers import ADDITIVE, Reference
from jbrnn.kernels import Linear
from jbrnn.kernels.relationships import Relationships
from jbrnn.latent.henderson import RandomPrior
from jbrnn.latent.reduction import PriorCovariances
from jbrnn.latent.sparse_design import Grouping
from jbrnn.latent.sparse_factorization import Eliminated
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.posterior import components, members
from jbrnn.posterior.effects import effects
from jbrnn.runtime import compiling

_ROUNDING = 1e-13  # A marker that explains less of its prior variance has no test.


class _Genotyped(NamedTuple):
    """What the markers' effects need to know of the genotyped animals' values u.

    Attributes:
        weights: G^-1 u, (genotyped, q).
        covariances: Their covariances over repeated data, (q, genotyped, genotyped), if known.
        variances: The term's variances, (q,).
        share: The factor of the markers' kernel in G, after its tuning and blending.
    """

    weights: Array
    covariances: Array | None
    variances: Array
    share: Array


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


def in_herd(model: Model, reference: Reference) -> Associations:
    """Returns what one more of each marker's counted allele adds in a herd's additive term."""
    by_term = herds.matrices_of(model)
    member = members.first(model)
    if isinstance(member.latent, SparsePosterior):
        (grouping,) = member.latent.groupings_of(ADDITIVE)
        return in_single_step(member, grouping, reference)
    if herds.are_operators(by_term):
        raise ValueError("The markers' effects of so large a herd need the sparse form.")
    genotyped = reference.calls.shape[1]
    regression = single_step.regression_on_genotyped(by_term.get(herds.PEDIGREE), genotyped)
    scale, _ = single_step.tuning_in(by_term[ADDITIVE], reference.base)
    of_block = functools.partial(_from_matrix, member, regression, reference.norm / scale**0.5)
    return Associations.of(*reference.by_marker(of_block))


def in_single_step(member: Model, grouping: Grouping, reference: Reference) -> Associations:
    """Returns the tests, (markers, q), from a sparse term's first coefficient.

    The effects are the regression of the markers' on the genotyped animals' values. Their variances
    need the covariances between all of those, so a Monte Carlo fit has NaN for them.
    """
    of_block = functools.partial(_from_genotyped, _of_genotyped(member, grouping), reference.norm)
    return Associations.of(*reference.by_marker(of_block))


@compiling.program("grouping")
def _of_genotyped(member: Model, grouping: Grouping) -> _Genotyped:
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
        return _Genotyped(weights, None, scale**2 * variances, share)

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
    return _Genotyped(weights, jnp.stack(covariances), scale**2 * variances, share)


@compiling.program()
def _from_genotyped(
    genotyped: _Genotyped, norm: Array, calls: Array, center: Array
) -> tuple[Array, Array, Array]:
    """Computes some markers' effects, with their posterior and their prior variances."""
    loadings = genotyped.share / norm**2 * markers.centred(calls, center)
    effect = loadings @ genotyped.weights
    prior = jnp.broadcast_to(genotyped.share / norm**2 * genotyped.variances, effect.shape)
    if genotyped.covariances is None:
        return effect, jnp.nan * prior, prior
    explained = jnp.sum((loadings[None] @ genotyped.covariances) * loadings[None], axis=2).T
    return effect, prior - explained, prior


@compiling.program()
def _from_matrix(
    member: Model, regression: Array | None, norm: Array, calls: Array, center: Array
) -> tuple[Array, Array, Array]:
    """Computes the same for an additive term that is a matrix.

    A marker's effect is predicted like a new animal's value, from its covariances with all animals.
    """
    assert member.latent is not None
    latent = member.latent.only(ADDITIVE).apart_from_rows()
    animals = len(herds.matrices_of(member)[ADDITIVE])
    with_genotyped = markers.centred(calls, center) / norm**2
    with_animals = single_step.with_all_animals(with_genotyped, regression, animals)
    with_rows = with_animals[:, latent.x[:, -1].astype(jnp.int32)]
    diagonal = jnp.broadcast_to(norm**-2, center.shape)
    posterior = latent.given(PriorCovariances([with_rows], [diagonal]))
    effect, variance = components.in_units(member, posterior)
    scale = member.likelihood.output_units(member.y_scaling).scale
    prior = scale**2 * latent.terms.total([diagonal]).T + 0 * effect
    return effect, variance, prior
