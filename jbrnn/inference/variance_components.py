"""The hyperparameters of a formula: the covariance matrices of its random terms and of its noise.

The values are the entries on and above the diagonal of all matrices that are not held. V is linear
in them, so a step is that of a quadratic model in the entries, within the positive semi-definite
matrices.

Far from the maximum, the average information is too small where a variance is too large, and its
steps overshoot. It differs from Fisher's information by about the ratio a' dV a / tr(P dV), which
is 1 at the maximum. Dividing by that ratio gives the steps of Fisher's scoring, which reach the
maximum of a balanced design at once.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jbrnn import linalg
from jbrnn.core import numerics, trees
from jbrnn.core.trees import PyTree, static
from jbrnn.inference import newton
from jbrnn.inference.average_information import Parametrization, Score, Sensitivity
from jbrnn.inference.covariance_blocks import Block
from jbrnn.inference.training import Training
from jbrnn.kernels.groupings import RandomEffects, Residuals
from jbrnn.kernels.terms import Terms
from jbrnn.latent.sparse_terms import SparseDerivatives
from jbrnn.likelihoods.sites import AnySites, CorrelatedSites, Sites
from jbrnn.linalg import block_diagonal

_LEAST_MU = 1e-6
_LEAST_MU_FOR_SITES = 1e-2
_LEAST_ROOT = 1e-3  # A root of 0 has no gradient, and could never grow again.
_LEAST_NOISE = 1e-10  # As a fraction of y's variance.
_KEPT_NOISE = 0.01  # One step leaves at least this fraction of the noise.
_MOST_RATIO = 1e6


class Gradient(NamedTuple):
    """The gradient in the values, and each a' dV a."""

    values: Array
    observed: Array


class VarianceComponents(Parametrization):
    """The parametrization.

    Attributes:
        terms: `RandomEffects` and then `Residuals`, with their first or their held covariances.
        blocks: Those that are learned, with any of the noise last.
        reml: False for maximum likelihood.
    """

    terms: Terms
    blocks: tuple[Block, ...] = static()
    reml: bool

    @classmethod
    def of(cls, training: Training, terms: Terms, variance: Array) -> "VarianceComponents":
        """Returns the parametrization that starts with half of the variance in the noise."""
        q = training.outputs
        variance = jnp.broadcast_to(variance, q)
        scale = jnp.ones_like(variance)
        if training.likelihood.has_additive_noise:
            scale = training.y_scaling.scale.reshape(q)
        *effects, residuals = terms.kernels
        assert isinstance(residuals, Residuals)

        kernels: list[RandomEffects | Residuals] = []
        blocks = []
        for t, kernel in enumerate(effects):
            assert isinstance(kernel, RandomEffects)
            k = len(kernel.slots)
            if kernel.covariance is None:
                ends = itertools.accumulate(kernel.blocks, initial=0)
                blocks += [Block(t, q * a, q * (b - a)) for a, b in itertools.pairwise(ends)]
                covariance = jnp.diag(jnp.tile(variance, k) / (2 * k * len(effects)))
            else:
                scales = jnp.tile(scale, k)
                covariance = kernel.covariance / jnp.outer(scales, scales)
            kernels.append(kernel.replace(covariance=covariance))
        if residuals.covariance is None:
            if training.likelihood.has_additive_noise:
                blocks.append(Block(len(effects), 0, q, residuals.sites))
            covariance = jnp.stack([jnp.diag(variance / 2)] * residuals.sites)
        else:
            covariance = residuals.covariance / jnp.outer(scale, scale)[None]
        kernels.append(residuals.replace(covariance=covariance))
        terms = dataclasses.replace(terms, kernels=tuple(kernels))
        return cls(terms, tuple(blocks), residuals.reml)

    @property
    def is_restricted(self) -> bool:
        return self.reml

    def first(self, beta: Array) -> tuple[Array, newton.Step]:
        entries = [block.entries_of(self._matrices_in(self.terms, block)) for block in self.blocks]
        values = jnp.concatenate([jnp.zeros_like(beta, shape=0), *entries])
        return values, newton.Step.none(values, mu=1e-3)

    def terms_at(self, training: Training, values: Array) -> Terms:
        kernels: list = list(self.terms.kernels)
        for block, entries in zip(self.blocks, self._by_block(values), strict=True):
            matrices = block.matrices(entries)
            if not self._is_of_noise(block):
                covariance = kernels[block.term].covariance
                matrices = covariance.at[block.rows, block.rows].set(matrices[0])
            kernels[block.term] = kernels[block.term].replace(covariance=matrices)
        return dataclasses.replace(self.terms, kernels=tuple(kernels))

    def sites_at(self, training: Training, values: Array, state: PyTree, beta: Array) -> AnySites:
        data = training.rows
        if not training.likelihood.has_additive_noise:
            return training.likelihood.sites_of_state(
                state, data, training.noise._replace(beta=beta)
            )
        sites, weights = self._sites_and_weights(training)
        noise = self._noise(self.terms_at(training, values))[sites] / weights[:, None, None]
        if training.outputs > 1:
            return CorrelatedSites.of_covariances(noise, beta, data)
        precision = data.weights[:, None] / noise[:, 0]
        constant = data.weights * jnp.log(2 * beta.reshape(()) * noise[:, 0, 0]) / 2
        return Sites(precision, precision * data.y, constant)

    def chain_rule(
        self, training: Training, values: Array, sensitivity: Sensitivity
    ) -> tuple[Gradient, Array]:
        weights = sensitivity.weights
        derivatives = sensitivity.derivatives
        assert isinstance(derivatives, SparseDerivatives)
        if not self.blocks:  # The information of one direction of zeros is then computed.
            return Gradient(values, values), jnp.zeros_like(weights)[:, :, None]
        spread = derivatives.spread(weights[:, :, None])
        gradients = []
        directions = []
        for block in self.blocks:
            basis = jnp.asarray(block.basis(), weights.dtype)
            if self._is_of_noise(block):
                matrices, products = self._of_noise(training, block, basis, sensitivity)
            else:
                traces = sensitivity.traces.by_term[block.term]
                matrices = traces[None, block.rows, block.rows]
                changes = jnp.zeros_like(basis, shape=(len(basis), *traces.shape))
                grouping = derivatives.random_groupings[block.term]
                changes = changes.at[:, block.rows, block.rows].set(basis)
                products = derivatives.along(grouping, spread[block.term], changes)[:, :, 0]
            gradients.append(jnp.tensordot(matrices, basis, ((1, 2), (1, 2))).ravel() / 2)
            directions.append(products)
        all_directions = jnp.concatenate(directions, axis=2)
        observed = jnp.tensordot(weights, all_directions, 2)
        return Gradient(jnp.concatenate(gradients), observed), all_directions

    def step(
        self, training: Training, values: Array, beta: Array, last: newton.Step, score: Score
    ) -> tuple[Array, Array, newton.Step]:
        if not self.blocks:
            return values, beta, last
        gradient, observed = score.gradient
        deviations = self._deviations(training, values, beta)
        units = self._products(deviations)
        ratios = jnp.where(observed > 0, 1 + numerics.safe_divide(2 * gradient, observed), 1)
        ratios = ratios.clip(1 / _MOST_RATIO, _MOST_RATIO)
        scales = units * self._products(self._diagonals(ratios**0.25))
        hessian = scales[:, None] * score.information * scales[None]

        least_mu = _LEAST_MU if training.likelihood.has_normal_noise else _LEAST_MU_FOR_SITES
        start = values / units
        squares = self._squares(start, _LEAST_NOISE / deviations[-1] ** 2)
        bounds = jnp.stack([jnp.full_like(squares.roots, limit) for limit in (-jnp.inf, jnp.inf)])
        last = last._replace(gradient=last.gradient * units, change=last.change / units)
        step, change = newton.squared_step(
            last, start, gradient * units, hessian, squares, bounds, least_mu
        )
        step = step._replace(gradient=gradient, change=step.change * units)
        return units * squares.values(squares.roots + change), beta, step

    def undamped_step(
        self, training: Training, values: Array, beta: Array, score: Score
    ) -> tuple[Array, Array, Array]:
        raise ValueError("A formula's fit has no derivatives. Use jbrnn.fit with kernels.Factor.")

    def variance_errors(
        self, training: Training, values: Array, beta: Array, information: Array
    ) -> Array:
        """Its matrices are 1 x 1: all entries of each kernel's covariance, one after the other."""

        def all_entries(values: Array) -> Array:
            kernels: tuple = self.terms_at(training, values).kernels
            return jnp.concatenate([kernel.covariance.ravel() for kernel in kernels])

        if not self.blocks:
            return jnp.zeros_like(all_entries(values))[:, None, None, None]
        errors = jax.jacfwd(all_entries)(values) @ newton.covariance_factor(information).T
        return errors[:, None, None]

    def effective(self, values: Array, last: newton.Step, information: Array) -> Array:
        return jnp.full((), len(values), values.dtype)

    def _is_of_noise(self, block: Block) -> bool:
        return isinstance(self.terms.kernels[block.term], Residuals)

    def _noise(self, terms: Terms) -> Array:
        residuals = terms.kernels[-1]
        assert isinstance(residuals, Residuals)
        return residuals.covariance

    def _sites_and_weights(self, training: Training) -> tuple[Array, Array]:
        """Returns each row's site, and what divides its noise."""
        site, weight = self.terms.kernels[-1].columns
        x = training.rows.x
        return x[:, site].astype(jnp.int32), numerics.positive_or_one(x[:, weight])

    def _by_block(self, values: Array) -> list[Array]:
        return trees.split(values, [(block.entries,) for block in self.blocks])

    def _matrices_in(self, terms: Terms, block: Block) -> Array:
        kernel = terms.kernels[block.term]
        assert isinstance(kernel, RandomEffects | Residuals)
        if isinstance(kernel, Residuals):
            return kernel.covariance
        return kernel.covariance[None, block.rows, block.rows]

    def _diagonals(self, values: Array) -> list[Array]:
        """Returns each block's values on the diagonal, (number, size)."""
        by_block = zip(self.blocks, self._by_block(values), strict=True)
        return [block_diagonal.diagonal(block.matrices(entries)) for block, entries in by_block]

    def _products(self, diagonals: list[Array]) -> Array:
        """Returns, for each entry, the product of the numbers of its row and its column."""
        by_block = zip(self.blocks, diagonals, strict=True)
        return jnp.concatenate([b.entries_of(d[:, :, None] * d[:, None]) for b, d in by_block])

    def _deviations(self, training: Training, values: Array, beta: Array) -> list[Array]:
        """Returns the units of a step: a term's deviations together with the noise's."""
        noise = block_diagonal.diagonal(self._noise(self.terms_at(training, values))).mean(axis=0)
        deviations = []
        for block, variances in zip(self.blocks, self._diagonals(values), strict=True):
            if not self._is_of_noise(block):
                variances += jnp.tile(noise, block.size // len(noise))[None]
            deviations.append(jnp.sqrt(variances))
        return deviations

    def _of_noise(
        self, training: Training, block: Block, basis: Array, sensitivity: Sensitivity
    ) -> tuple[Array, Array]:
        """Returns the noise's traces by site, (sites, q, q), and each dV a.

        `trait_covariances.py` has the formula.
        """
        sites, weights = self._sites_and_weights(training)
        factors = block_diagonal.full(sensitivity.sites.sqrt_precision)
        leverages = block_diagonal.full(sensitivity.leverages)
        a = sensitivity.weights[:, :, None]
        by_row = factors.mT @ (factors - leverages @ factors) - a * a.mT
        traces = jnp.zeros_like(by_row, shape=(block.number, *by_row.shape[1:]))
        traces = traces.at[sites].add(by_row / weights[:, None, None])
        products = jnp.einsum("eab,nb->nae", basis, sensitivity.weights / weights[:, None])
        by_site = jax.nn.one_hot(sites, block.number, dtype=a.dtype)[:, None, :, None]
        return traces, (by_site * products[:, :, None]).reshape(*a.shape[:2], -1)

    def _squares(self, start: Array, least_noise: Array) -> newton.Squares:
        """Returns the entries as a floor plus F F', from roots F along the principal axes."""
        floors = []
        roots = []
        for block, entries in zip(self.blocks, self._by_block(start), strict=True):
            matrices = block.matrices(entries)
            floor = jnp.zeros_like(matrices)
            if self._is_of_noise(block):
                floor = _KEPT_NOISE * matrices + linalg.diagonal_matrices(least_noise)
            variances, axes = _principal_axes(matrices - floor)
            floors.append(block.entries_of(floor))
            roots.append(axes * jnp.sqrt(variances + _LEAST_ROOT**2)[:, None])
        shapes = [each.shape for each in roots]

        def values(flat: Array) -> Array:
            by_block = zip(self.blocks, trees.split(flat, shapes), strict=True)
            entries = [block.entries_of(factors @ factors.mT) for block, factors in by_block]
            return jnp.concatenate(floors) + jnp.concatenate(entries)

        def curvature(gradient: Array) -> Array:
            parts = []
            for block, entries in zip(self.blocks, self._by_block(gradient), strict=True):
                identity = jnp.eye(block.size, dtype=gradient.dtype)
                doubled = block.matrices(entries) * (1 + identity[None])
                rises, axes = _principal_axes(doubled)
                rising = (axes * rises[:, None]) @ axes.mT
                by_matrix = jnp.eye(block.number, dtype=gradient.dtype)
                blocks = jnp.einsum("st,sab,cd->sactbd", by_matrix, rising, identity)
                parts.append(blocks.reshape(block.number * block.size**2, -1))
            return block_diag(*parts)

        return newton.Squares(jnp.concatenate([each.ravel() for each in roots]), values, curvature)


def _principal_axes(matrices: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues, with 0 for a negative one, and the eigenvectors."""
    if matrices.shape[1] == 1:
        return jnp.maximum(matrices[:, 0], 0), jnp.ones_like(matrices)
    return lax.map(linalg.eigenpairs, matrices)
