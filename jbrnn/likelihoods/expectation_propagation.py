"""Parallel expectation propagation (Minka, 2001) for classes.

    cavity   A row's marginal without its own site.
    tilted   The cavity times the row's real likelihood. Z is its mass.

A step gives each site the parameters at which the cavity times the site has the tilted
distribution's mean and variance. With g and -c as the first two derivatives of log Z in the
cavity's mean m, and v as its variance,

    precision = c / (1 - c v),   shift = precision (m + v g) + g.

Laplace's sites vanish for rows that are well classified, and so make the evidence favour too small
a variance. These do not.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jbrnn.core import numerics
from jbrnn.core.rows import Rows
from jbrnn.likelihoods.sites import Marginals, Sites, floored

LogProbs: TypeAlias = Callable[[Array], Array]  # From outputs, (n, q), to each class's, (n, k).

NODES = 128
DAMPING = 0.7  # The fraction of a step that all rows can take at once.
_LONGEST_PULL = 4.0  # How far a change in a site may pull its output in one step.
_RECOVERY_STEPS = 30
_RESOLVED_VARIANCE = 10.0  # A cavity's, up to which the nodes serve any number of outputs.


class Tilted(NamedTuple):
    """The tilted distributions, by quadrature.

    Attributes:
        nodes, weights: (i, n, q) and (i, n).
        log_probs: Each class's at the nodes, (i, n, k).
        log_mass: log Z, (n,).
    """

    nodes: Array
    weights: Array
    log_probs: Array
    log_mass: Array

    @classmethod
    def of(cls, log_probs: LogProbs, cavity: Marginals, y: Array) -> "Tilted":
        """Returns those of rows whose classes have the indicators y, (n, k)."""
        nodes, weights = cavity.nodes(NODES)
        at_nodes = jax.vmap(log_probs)(nodes)
        joint = jnp.sum(y[None] * at_nodes, axis=2) + jnp.log(weights)[:, None]
        log_mass = special.logsumexp(joint, axis=0)
        return cls(nodes, jnp.exp(joint - log_mass[None]), at_nodes, log_mass)


def first_sites(laplace: Sites, f: Array, losses: Array, weights: Array) -> Sites:
    """Returns sites to start from, given Laplace's at f. A rare class's curvature is too low."""
    precision = jnp.maximum(laplace.precision, weights[:, None] / max(_LONGEST_PULL, f.shape[1]))
    return Sites.expanded(f, precision, laplace.score(f), losses)


def step(
    log_probs: LogProbs,
    sites: Sites,
    marginals: Marginals,
    data: Rows,
    longest_pull: float = _LONGEST_PULL,
) -> Sites:
    """Returns all rows' sites after one damped step, given the marginals that they led to."""
    chex.assert_equal_shape([sites.precision, marginals.mean, marginals.variance])
    cavity = sites.cavity(marginals, data.weights)
    tilted = Tilted.of(log_probs, cavity, data.y)
    score, curvature = _derivatives_of_log_mass(tilted, cavity, data.y)
    curvature = jnp.clip(curvature, 0, 0.9 / cavity.variance)
    precision = floored(curvature / (1 - curvature * cavity.variance), score, 1)
    weights = data.weights[:, None]
    score_change = abs(score - numerics.safe_divide(sites.score(marginals.mean), weights))
    precision = jnp.maximum(precision, score_change / longest_pull)
    shift = precision * (cavity.mean + cavity.variance * score) + score
    damped = sites._replace(
        precision=sites.precision + DAMPING * (weights * precision - sites.precision),
        shift=sites.shift + DAMPING * (weights * shift - sites.shift),
    )

    # The constant gives the cavity times the site the tilted distribution's mass.
    loss = _loss_under(cavity, damped, data.weights)
    return damped._replace(constant=-data.weights * tilted.log_mass - loss)


def is_resolved(cavity: Marginals, leverages: Array) -> Array:
    """Returns whether the nodes lie close enough to follow the likelihood where it matters."""
    widest = max(_RESOLVED_VARIANCE, NODES ** (1 / cavity.mean.shape[1]))
    return jnp.sum(leverages * cavity.variance) < widest * leverages.sum()


def moved_sites(
    sites: Sites, log_factors: Array, changes: Array, cavity: Marginals, weights: Array
) -> Sites:
    """Returns sites with other precisions and targets, which leave the cavity the same mass."""
    precision = sites.precision * jnp.exp(log_factors)
    moved = sites._replace(precision=precision, shift=precision * (sites.targets + changes))
    excess = _loss_under(cavity, moved, weights) - _loss_under(cavity, sites, weights)
    return moved._replace(constant=sites.constant - excess)


def recovered_sites(log_probs: LogProbs, start: Sites, marginals: Marginals, data: Rows) -> Sites:
    """Returns the sites that a fit ended with, from its marginals and a guess.

    The marginals stay as they are, so a site may pull as far as it likes. Beside a wide marginal, a
    limit would give it more precision than that has, and the steps would diverge.
    """

    def shrunk(sites: Sites, factor: Array) -> Sites:
        score = sites.score(marginals.mean)
        return Sites.expanded(marginals.mean, sites.precision * factor, score, sites.constant)

    def improve(_: Array, sites: Sites) -> Sites:
        # A site cannot have more precision than the marginal that includes it.
        factor = 0.98 / jnp.maximum(sites.precision * marginals.variance, 0.98)
        return step(log_probs, shrunk(sites, factor), marginals, data, longest_pull=math.inf)

    start = shrunk(start, 1 / (1 + start.precision * marginals.variance))
    return lax.fori_loop(0, _RECOVERY_STEPS, improve, start)


def _loss_under(cavity: Marginals, sites: Sites, weights: Array) -> Array:
    """Returns minus the log mass of the cavity times the site, without its constant, (n,)."""
    copies = jnp.maximum(weights[:, None], 1)
    widening = 1 + sites.precision * cavity.variance / copies
    squares = sites.whitened_residuals(cavity.mean) ** 2 / widening
    return jnp.sum(squares + copies * jnp.log(widening), axis=1) / 2


def _derivatives_of_log_mass(tilted: Tilted, cavity: Marginals, y: Array) -> tuple[Array, Array]:
    """Returns g and c, both (n, q)."""
    weights = tilted.weights[:, :, None]
    if cavity.mean.shape[1] == 1:
        inverse_deviation = lax.rsqrt(cavity.variance)
        standardized = (tilted.nodes - cavity.mean[None]) * inverse_deviation[None]
        mean = jnp.sum(weights * standardized, axis=0)
        second_moment = jnp.sum(weights * standardized**2, axis=0)
        return mean * inverse_deviation, (1 - second_moment + mean**2) / cavity.variance
    # The means of the softmax's own derivatives vary less over few nodes than the moments do.
    probs = jnp.exp(tilted.log_probs)
    scores = y[None] - probs
    score = jnp.sum(weights * scores, axis=0)
    return score, jnp.sum(weights * (probs * (1 - probs) - scores**2), axis=0) + score**2
