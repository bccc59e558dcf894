"""Henderson's equations beyond an exact factorization: conjugate gradients, and Monte Carlo.

A draw is a data set y* = W u* + e* of the current variances. Its weights a* = V^-1 y* have the
covariance V^-1, so that (Garcia-Cortes et al., 1992; Matilainen et al., 2013)

    tr(V^-1 dV) = the mean of a*' dV a*.

Its errors d = u* - C^-1 W'T y* have the covariance S = C^-1, and C d = Q u* - W'T e* =: z. With M
as C's block for each level, which is also the preconditioner, that level's part of S is

    M^-1 + the covariance of d - M^-1 z,

of which only the smaller part is left to chance. Draws are sums of random signs, whose squares
scatter less than those of normal numbers.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import numerics, trees
from jbrnn.latent import sparse_design
from jbrnn.latent.henderson import Equations, RandomPrior
from jbrnn.latent.sparse_design import Design, Grouping
from jbrnn.latent.sparse_factorization import HendersonFactorization
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import batches, block_diagonal, refinement
from jbrnn.linalg.refinement import Solution, System

_TOLERANCE = 1e-6  # The relative error of a solve that sets none.
_TOLERANCE_OF_ERRORS = 2e-3
_TOLERANCE_OF_INFORMATION = 1e-2  # Its own error is that squared.
_DRAWS_AT_ONCE = 32
_BATCHES = 4  # Of draws, for the errors.
_KEPT_BATCHES = 2
_STEPS_PER_DEVIATION = 24  # In a kept draw's byte.


class Draws(NamedTuple):
    """Some draws' effects u*, and their noise e*."""

    effects: Array
    noise: Array

    @classmethod
    def of(cls, key: Array, equations: Equations, sites: AnySites, count: int) -> "Draws":
        noise_key, *keys = jax.random.split(key, 1 + len(equations.priors))
        by_grouping = [
            prior.draws(k, count) for k, prior in zip(keys, equations.priors, strict=True)
        ]
        n, q = sites.targets.shape
        signs = numerics.random_signs(noise_key, n * q, count, sites.targets.dtype)
        noise = block_diagonal.times(sites.sqrt_covariance, signs.reshape(n, q, count))
        return cls(sparse_design.joined(by_grouping, q), noise)


class SampledErrors(NamedTuple):
    """What further draws say of the posterior.

    Attributes:
        by_level: S's block for each level, as (L, k q, k q) for each grouping.
        kept: Some draws' errors, in bytes, (nodes, q, draws). They give the other correlations.
        log_det_gain, log_det_error: The estimate of log|C| - log|M|, and its standard error.
    """

    by_level: tuple[Array, ...]
    kept: Array
    log_det_gain: Array
    log_det_error: Array


class Iterated(HendersonFactorization):
    """The equations with their preconditioner.

    Attributes:
        block_inverses: M^-1, as (L, k q, k q) for each grouping.
        draws: How many give a fit its traces.
        probes: The draws' weights a*, (n, q, draws), in a fit's rounds.
        errors: They are there once a fit has ended, unless it was asked to leave them out.
    """

    block_inverses: tuple[Array, ...]
    draws: int
    probes: Array | None = None
    errors: SampledErrors | None = None

    is_exact: ClassVar[bool] = False

    @classmethod
    def of(cls, sites: AnySites, equations: Equations, draws: int) -> "Iterated":
        block_inverses = tuple(map(batches.inverse_each, equations.diagonal_blocks()))
        return cls(sites, equations, block_inverses, draws)

    @property
    def share_of_error(self) -> float:
        return (1 + self.draws) ** -0.5

    def describe(self) -> str:
        return f"Henderson's sparse equations, by conjugate gradients and {self.draws} random draws"

    def solved(self, rhs: Array, start: Array, tolerance: Array | float) -> Solution:
        """Solves C u = rhs. The tolerance is relative to the solution, or else to the noise."""
        system = self._system()
        sizes = refinement.inner_products(rhs, system.precondition(rhs))
        bounds = tolerance**2 * jnp.minimum(sizes, self.sites.targets.size)
        # Where G is nearly singular, single precision would drown the data in G^-1's rounding.
        is_scalar = all(len(prior.inverse) == 1 for _, prior in self.equations.random())
        dtype = jnp.float32 if is_scalar else rhs.dtype
        rough = trees.floats_as(self, dtype)._system()
        return refinement.solve(system, rough, dtype, rhs, start, bounds)

    def solve_equations(self, rhs: Array) -> Array:
        tolerance = max(_TOLERANCE, 100 * float(jnp.finfo(rhs.dtype).eps))
        values, has_converged = self.solved(rhs, jnp.zeros_like(rhs), tolerance)
        return jnp.where(has_converged, values, jnp.nan)

    def gram(self, columns: Array) -> Array:
        rhs = self.equations.right_hand_sides(columns)
        values, _ = self.solved(rhs, jnp.zeros_like(rhs), _TOLERANCE_OF_INFORMATION)
        return self.equations.gram(columns, values)

    def log_det(self) -> Array:
        """Until there are `errors`, M stands in for C."""
        log_det = self.equations.log_normalizer()
        log_det -= trees.total(batches.log_det_each(each).sum() for each in self.block_inverses)
        if self.errors is None:
            return log_det
        return log_det + self.errors.log_det_gain

    def leverages(self) -> Array:
        """Each is rough, and their sums are what counts."""
        assert self.probes is not None
        unwhitening = block_diagonal.transposed(self.sites.sqrt_covariance)
        whitened = block_diagonal.times(unwhitening, self.probes)
        squares = block_diagonal.of_product(whitened, whitened, like=unwhitening)
        has_record = jnp.sign(block_diagonal.diagonal(self.equations.precision))
        if squares.ndim == 3:
            has_record = linalg.diagonal_matrices(has_record)
        return has_record - squares / self.probes.shape[2]

    def term_traces(self) -> list[Array]:
        assert self.probes is not None
        sums = self.corrections(self.probes, self.probes)
        return [total / self.probes.shape[2] for total in sums]

    def level_covariances(self, grouping: Grouping) -> Array:
        assert self.errors is not None
        return self.errors.by_level[self.equations.layout.groupings.index(grouping)]

    def row_covariances(self, design: Design) -> Array:
        """The kept draws are scaled so that each effect has its own, better known variance."""
        assert self.errors is not None
        diagonals = [block_diagonal.diagonal(each)[:, :, None] for each in self.errors.by_level]
        variances = sparse_design.joined(diagonals, self.equations.outputs)

        def of_slot(nodes: Array, values: Array) -> Array:
            assert self.errors is not None
            draws = self.errors.kept[nodes].astype(values.dtype)
            squares = jnp.sum(draws**2, axis=2, keepdims=True)
            scales = jnp.sqrt(numerics.safe_divide(variances[nodes], squares))
            return values[:, None, None] * scales * draws

        errors = trees.total(map(of_slot, design.nodes, design.values))
        return errors @ errors.mT

    def with_errors(self, key: Array) -> "Iterated":
        """Returns the factorization with its `errors`."""
        equations = self.equations
        groupings = equations.layout.groupings

        def add_batch(sums: tuple, batch: Array) -> tuple[tuple, None]:
            remainders, estimates, kept = sums
            draws = Draws.of(jax.random.fold_in(key, batch), equations, self.sites, _DRAWS_AT_ONCE)
            rhs = equations.prior_times(draws.effects) - equations.right_hand_sides(draws.noise)
            errors, _ = self.solved(rhs, jnp.zeros_like(rhs), _TOLERANCE_OF_ERRORS)
            remainder = errors - self._system().precondition(rhs)
            remainders = [
                total + each.of(remainder) @ each.of(remainder).mT
                for total, each in zip(remainders, groupings, strict=True)
            ]
            estimates += jnp.sum((draws.effects - errors) ** 2, axis=2, keepdims=True)
            start = batch % _KEPT_BATCHES * _DRAWS_AT_ONCE
            kept = lax.dynamic_update_slice_in_dim(kept, _in_bytes(errors), start, axis=2)
            return (remainders, estimates, kept), None

        shape = equations.layout.nodes, equations.outputs
        nothing = (
            [jnp.zeros_like(each) for each in self.block_inverses],
            jnp.zeros((*shape, 1), equations.precision.dtype),
            jnp.zeros((*shape, _KEPT_BATCHES * _DRAWS_AT_ONCE), jnp.int8),
        )
        nothing = trees.varying_like(nothing, (self, key))
        (remainders, estimates, kept), _ = lax.scan(add_batch, nothing, jnp.arange(_BATCHES))

        by_level = []
        for i, (grouping, prior) in enumerate(equations.with_priors()):
            remainder = remainders[i] / (_BATCHES * _DRAWS_AT_ONCE)
            if isinstance(prior, RandomPrior):
                explained = grouping.of(estimates)[:, :, 0] / (_BATCHES * _DRAWS_AT_ONCE)
                remainder = _within_prior(remainder, explained, self.block_inverses[i], prior)
            by_level.append(self.block_inverses[i] + remainder)
        log_dets = self._log_det_estimates(jax.random.fold_in(key, _BATCHES))
        error = log_dets.std(ddof=1) / len(log_dets) ** 0.5
        errors = SampledErrors(tuple(by_level), kept, log_dets.mean(), error)
        return dataclasses.replace(self, errors=errors)

    def _system(self) -> System:
        def precondition(effects: Array) -> Array:
            by_grouping = zip(self.equations.layout.groupings, self.block_inverses, strict=True)
            products = [batches.product_each(m, each.of(effects)) for each, m in by_grouping]
            return sparse_design.joined(products, self.equations.outputs)

        return System(self.equations.times, precondition)

    def _log_det_estimates(self, key: Array) -> Array:
        nodes = self.equations.layout.nodes
        q = self.equations.outputs
        signs = numerics.random_signs(key, nodes * q, _DRAWS_AT_ONCE, self.sites.targets.dtype)
        signs = signs.reshape(nodes, q, -1)
        by_grouping = zip(self.equations.layout.groupings, self.block_inverses, strict=True)
        probes = [
            batches.product_each(linalg.cholesky_each(batches.inverse_each(m)), each.of(signs))
            for each, m in by_grouping
        ]
        return refinement.log_det_estimates(self._system(), sparse_design.joined(probes, q))


def _within_prior(remainder: Array, explained: Array, known: Array, prior: RandomPrior) -> Array:
    """Rescales the sampled part of S, so that all parts of the prior variance add up to it.

    Args:
        remainder, known: The sampled part of each level's S, and M^-1.
        explained: The sampled variance of the estimates, (L, k q).
    """
    variances = (
        prior.structure.variances(known.dtype)[:, None] * jnp.diagonal(prior.covariance)[None]
    )
    left_open = jnp.maximum(variances - block_diagonal.diagonal(known), 0)
    sampled = block_diagonal.diagonal(remainder) + explained
    scales = jnp.sqrt(numerics.safe_divide(left_open, sampled))
    return scales[:, :, None] * remainder * scales[:, None]


def _in_bytes(errors: Array) -> Array:
    deviations = jnp.sqrt(jnp.mean(errors**2, axis=2, keepdims=True))
    steps = _STEPS_PER_DEVIATION * numerics.safe_divide(errors, deviations)
    return jnp.clip(steps.round(), -127, 127).astype(jnp.int8)
