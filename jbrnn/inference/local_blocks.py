"""Local blocks of rows, and the gradient that one of them gives for the hyperparameters.

A random sample shows how the function varies over long distances, and nothing of the fine scale
that many rows reveal. So a block is a quarter random rows, and otherwise the rows nearest to a
random one. They are ordered from the outside in.

For S = I + R K R = L L', W = L^-1 and the whitened residuals u = W R (z - m), each row of W belongs
to one row's density given the earlier ones. A new row has neighbours on all sides, as only the
inner half of a block has. So a row of the outer half counts for a fraction e of one. With M as the
diagonal of those fractions, a = W'u, and o as the outer half's own a,

    d(-log evidence) / dS = (W' M W - a a' + (1 - e) o o') / 2.

The sites of classes lag behind the steps. The evidence then favours too small a variance, and the
likelihood of each row when it is left out favours too large a one. Their blocks take the mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg, lm
from jbrnn.core import numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.sites import Marginals, Sites
from jbrnn.linalg import by_output

_FARTHEST = 1e38  # A squared distance that float32 holds.
_RANDOM_FRACTION = 1 / 4
_OUTER_FRACTION = 0.1  # How much a row of the outer half counts.


def drawn(key: Array, points: Array, is_counted: Array, size: int, count: int) -> Array:
    """Returns so many blocks of the rows that count, (count, size), from their coordinates."""
    n = len(points)
    size = min(size, n)
    random_rows = int(_RANDOM_FRACTION * size)
    counted_first = jnp.argsort(~is_counted, stable=True).astype(jnp.int32)
    picks = jax.random.randint(
        key, (count, 1 + random_rows), 0, jnp.maximum(is_counted.sum(dtype=jnp.int32), 1), jnp.int32
    )
    points = jnp.where(is_counted[:, None], points, 0)
    norms = jnp.sum(points**2, axis=1)

    def of_picks(picks: Array) -> Array:
        """The first pick is the centre. A row that is picked twice still comes only once."""
        centers = picks[:, 0]
        squares = norms[None] - 2 * points[centers] @ points.T + norms[centers, None]
        squares = jnp.minimum(jnp.nan_to_num(squares), _FARTHEST)
        nearness = jnp.where(is_counted[None], -squares.astype(jnp.float32), -jnp.inf)
        nearness = nearness.at[jnp.arange(len(picks))[:, None], picks[:, 1:]].set(jnp.inf)
        _, chosen = lax.top_k(nearness, size)
        return jnp.hstack([chosen[:, :random_rows], chosen[:, random_rows:][:, ::-1]])

    chunk = max(1, min(64, 2**25 // n))
    return rows.each(of_picks, counted_first[picks], chunk=chunk)


class Block(NamedTuple):
    """A block's rows.

    Attributes:
        data: Rows of weight 0 may fill it up.
        means: The mean function's outputs, (b, q).
        observations: How many each row stands for, (b,).
        site_state: The likelihood's, for these rows.
    """

    data: Rows
    means: Array
    observations: Array
    site_state: PyTree


class Sums(NamedTuple):
    """What blocks add up to. All but `loss` count each row by its fraction.

    Attributes:
        gradient: That of the objective in the flat hyperparameters.
        log_evidence: Without the likelihood's normalizer.
        gamma: The effective number of parameters.
        weight, whole_weight: The rows' total weight, and that without the fractions.
    """

    gradient: Array
    log_evidence: Array
    gamma: Array
    weight: Array
    loss: lm.Loss
    whole_weight: Array


class _Factorized(NamedTuple):
    """The sites, each output's W, (q, b, b), and each one's u, a and diagonal of S^-1, (q, b)."""

    sites: Sites
    factors: Array
    whitened: Array
    solved: Array
    diagonals: Array


def evaluate(
    training: Training,
    model_at: Callable[[Array], tuple[Terms, Noise]],
    flat: Array,
    block: Block,
) -> tuple[Sums, PyTree]:
    """Returns a block's sums, and its rows' next state of the sites.

    Args:
        model_at: From the flat hyperparameters to the terms and the likelihood's parameters.
    """
    likelihood = training.likelihood
    data = block.data

    def covariances_and_log_noise(flat: Array) -> tuple[Array, Array]:
        terms, noise = model_at(flat)
        features = terms.features(data.x)
        log_noise = jnp.zeros_like(block.means)
        if likelihood.has_additive_noise and data.noise is None:
            log_noise += jnp.log(terms.noise_variances(data.x, noise.beta))
        return terms.total(terms.matrices(features, features)), log_noise

    def factorized_at(state: PyTree) -> _Factorized:
        sites = likelihood.sites_of_state(state, terms.with_noise(data, noise.beta), noise)
        sites = jax.tree.map(lambda values: rows.mask(values, data.weights), sites)
        return _factorized(covariances, sites, block.means)

    def next_state(state: PyTree, factorized: _Factorized) -> PyTree:
        marginals = _marginals(factorized.sites, factorized.solved, factorized.diagonals)
        return likelihood.next_site_state(state, marginals, data, noise)

    terms, noise = model_at(flat)
    (covariances, _), pull_back = jax.vjp(covariances_and_log_noise, flat)
    state = block.site_state
    if state is not None:  # It was last updated under other kernels, and among other rows.
        state = next_state(state, factorized_at(state))
    factorized = factorized_at(state)
    sites = factorized.sites

    fractions = jnp.ones_like(data.weights)
    if likelihood.is_separable:
        of_signals = _gradient_for_classes(training, noise, block, factorized)
    else:
        # A block of half the rows or more has no inside to speak of.
        has_inside = 2 * len(fractions) < len(training.rows.x)
        if has_inside:
            fractions = fractions.at[: len(fractions) // 2].set(_OUTER_FRACTION)
        of_signals = _gradient_of_evidence(factorized, fractions)
    scales = sites.sqrt_precision.T
    of_covariances = scales[:, :, None] * of_signals * scales[:, None]
    if len(covariances) == 1:
        of_covariances = of_covariances.sum(axis=0, keepdims=True)
    # V gains T^-1, and each further observation of a row has the noise's normalizer.
    of_replicates = fractions * (block.observations - 1) / 2
    of_log_noise = jnp.diagonal(of_signals, axis1=1, axis2=2).T + of_replicates[:, None]
    (gradient,) = pull_back((of_covariances, jnp.where(sites.precision > 0, of_log_noise, 0)))

    log_densities = jnp.log(jnp.diagonal(factorized.factors, axis1=1, axis2=2))
    log_densities -= factorized.whitened**2 / 2
    fitted = _marginals(sites, factorized.solved, factorized.diagonals).mean
    sums = Sums(
        gradient=gradient,
        log_evidence=fractions @ (log_densities.sum(axis=0) - sites.constant),
        gamma=fractions @ (1 - factorized.diagonals).sum(axis=0),
        weight=fractions @ data.weights,
        loss=training.observations.loss_with_errors_in_y(fitted, data, noise, training.y_scaling),
        whole_weight=data.weights.sum(),
    )
    return sums, next_state(state, factorized)


def bytes_of_block(size: int, outputs: int, x: Array) -> int:
    """Returns about the memory that `evaluate` works with."""
    return (16 + 8 * outputs) * size**2 * x.dtype.itemsize


def _factorized(covariances: Array, sites: Sites, means: Array) -> _Factorized:
    def of_output(covariance: Array, scale: Array, residuals: Array) -> tuple[Array, ...]:
        signal = scale[:, None] * covariance * scale[None]
        jitter = linalg.jitter_beside_identity(scale**2 * jnp.diagonal(covariance))
        factor = linalg.invert(signal, jnp.ones_like(scale), jitter).inverse_factor
        whitened = factor @ residuals
        return factor, whitened, whitened @ factor, jnp.sum(factor**2, axis=0)

    residuals = sites.whitened_residuals(means)
    return _Factorized(
        sites, *by_output.each(of_output, covariances, sites.sqrt_precision.T, residuals.T)
    )


def _marginals(sites: Sites, solved: Array, diagonals: Array) -> Marginals:
    mean = sites.targets - sites.sqrt_covariance * solved.T
    variance = numerics.safe_divide(1 - diagonals.T, sites.precision)
    return Marginals(mean, jnp.maximum(variance, jnp.finfo(variance.dtype).eps ** 2))


def _gradient_of_evidence(factorized: _Factorized, fractions: Array) -> Array:
    """Returns that of minus the log evidence in each output's S, folded as in `folded_gram`."""

    def of_output(factor: Array, whitened: Array, solved: Array) -> Array:
        inverse = linalg.folded_gram(jnp.sqrt(fractions)[:, None] * factor, triangular=True)
        of_outer = jnp.where(fractions < 1, whitened, 0) @ factor
        of_data = jnp.outer(solved, solved) - (1 - _OUTER_FRACTION) * jnp.outer(of_outer, of_outer)
        return (inverse - of_data) / 2

    return by_output.each(of_output, factorized.factors, factorized.whitened, factorized.solved)


def _gradient_for_classes(
    training: Training, noise: Noise, block: Block, factorized: _Factorized
) -> Array:
    """Returns the mean of both objectives' gradients in each output's S, with the sites held.

    The left-out rows' loss depends on S by way of a and the diagonal of S^-1.
    """
    sites = factorized.sites

    def loss(solved: Array, diagonals: Array) -> Array:
        cavities = sites.cavity(_marginals(sites, solved, diagonals), block.observations)
        log_likelihood = training.likelihood.log_predictive(cavities, block.data, noise)
        assert log_likelihood is not None
        return -log_likelihood

    def of_output(factor: Array, solved: Array, of_solved: Array, of_diagonal: Array) -> Array:
        inverse = linalg.symmetrized(linalg.folded_gram(factor, triangular=True))
        of_left_out = (
            -jnp.outer(inverse @ of_solved, solved) - (inverse * of_diagonal[None]) @ inverse
        )
        of_evidence = (inverse - jnp.outer(solved, solved)) / 2
        return (of_left_out + of_evidence) / 2

    gradients = jax.grad(loss, (0, 1))(factorized.solved, factorized.diagonals)
    return by_output.each(of_output, factorized.factors, factorized.solved, *gradients)
