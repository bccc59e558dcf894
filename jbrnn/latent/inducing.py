"""Inducing rows: the subset of regressors, or Nystrom's approximation of K.

u is a linear model of M features, whose weights v are independent under the prior:

    u = Phi v,   Phi = K(x, Z) U',   U'U = K(Z, Z)^-1,   v ~ normal(0, G).

    Z   The inducing rows.
    G   A diagonal of gains. They are 1 for the terms that the form was prepared with.

Each output factorizes v's posterior precision P = G^-1 + Phi' T Phi. By Woodbury's identity,

    V^-1 = T - T Phi P^-1 Phi' T.

All of it is sums over rows, which may be split over devices or come in a stream.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import axes, columns, numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.kernels.effects import Factor
from jbrnn.kernels.terms import Terms
from jbrnn.latent.dense import Dense
from jbrnn.latent.inducing_reduction import InducingReduction
from jbrnn.latent.interface import Factorization, Footprint, Latent
from jbrnn.latent.levels import Levels
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.likelihoods.sites import Sites
from jbrnn.linalg import by_output
from jbrnn.runtime import device

T = TypeVar("T")

_LEAST_CHUNK = 1024  # Rows, so that a sum of M x M costs little beside its product.


class ByRow(NamedTuple):
    """What the `x` of a chunk of rows holds in this form.

    Attributes:
        x: The scaled inputs.
        cross: K(x, Z), (n, c, M), or None if it is computed whenever it is needed.
        values: Any other arrays by row.
    """

    x: Array
    cross: Array | None
    values: PyTree = None


@pytree
class Basis:
    """The features Phi.

    Attributes:
        terms: Those whose gains are 1.
        z: The inducing rows, in scaled units, (M, p).
        whitening: U, (c, M, M).
    """

    terms: Terms
    z: Array
    whitening: Array

    @classmethod
    def of(cls, terms: Terms, z: Array) -> "Basis":
        def inverse_factor(matrix: Array) -> Array:
            diagonal = jnp.diagonal(matrix)
            jitter = 4 * linalg.jitter(diagonal) + 1e-11 * diagonal.mean()
            return linalg.invert(matrix, jitter, jitter).inverse_factor

        features = terms.features(z)
        matrices = terms.total(terms.matrices(features, features))
        return cls(terms=terms, z=z, whitening=by_output.each(inverse_factor, matrices))

    def cross(self, part: ByRow) -> Array:
        """Returns K(x, Z), (n, c, M)."""
        if part.cross is not None:
            return part.cross
        matrices = self.terms.matrices(self.terms.features(part.x), self.terms.features(self.z))
        return self.terms.total(matrices).swapaxes(0, 1)

    def features(self, part: ByRow) -> Array:
        """Returns Phi', (c, M, n)."""
        return self.whitened(self.cross(part).transpose(1, 2, 0))

    def whitened(self, values: Array) -> Array:
        """Returns U values, for values (q, M, k)."""
        return by_output.each(linalg.triangle_times, self.whitening, values)

    def kernel_weights(self, v: Array) -> Array:
        """Returns U'v, which are the weights of K(x, Z), for v of shape (q, M) or (q, M, k)."""
        return by_output.each(lambda u, v: (v.T @ u).T, self.whitening, v)

    def times(self, part: ByRow, v: Array) -> Array:
        """Returns Phi v, (n, q) or (n, q, k)."""
        return by_output.times(self.cross(part).swapaxes(0, 1), self.kernel_weights(v))

    def cross_transpose_times(self, part: ByRow, values: Array) -> Array:
        """Returns K(Z, x) values, so that (n, q, k) gives (q, M, k)."""
        cross = self.cross(part)
        if cross.shape[1] > 1:
            return jnp.einsum("nqm,nqk->qmk", cross, values)
        return jnp.einsum("nqk,nm->qkm", values, cross[:, 0]).mT

    def unexplained(self, x: Array) -> Array:
        """Returns the prior variance that the inducing rows do not account for, (n, c)."""
        explained = jnp.sum(self.features(ByRow(x, None)) ** 2, axis=1)
        variances = self.terms.total(self.terms.diagonals(self.terms.features(x)))
        return jnp.maximum(variances - explained, 0).T

    def chunk_rows(self, q: int, m: int) -> int:
        """Returns how many rows to work on at once, beside a Jacobian of m columns."""
        row_bytes = q * (m + 2 * len(self.z)) * self.z.dtype.itemsize
        return max(_LEAST_CHUNK, device.chunk_rows(row_bytes))


class WeightPosterior(NamedTuple):
    """The covariance of v.

    Attributes:
        gains: The diagonal of G, (c, M).
        inverse_factors: Each output's W, with W'W = P^-1, (q, M, M).
        leverages: The diagonal of I - P^-1 G^-1, (q, M).
        log_det: The sum of log|P G| over the outputs.
    """

    gains: Array
    inverse_factors: Array
    leverages: Array
    log_det: Array


class Inducing(Latent):
    """The form for many rows. It takes n M^2 operations for each output.

    The terms may differ from those that it was prepared with only by a gain for each block of
    `levels`.

    Attributes:
        size: The number of ordinary inducing rows, which are spread evenly through the table.
        sample: The most rows that the kernels are learned on.
        has_uniform_noise: Whether each output's precision is a multiple of the rows' weights.
        gram: Phi' diag(weights) Phi, which then serves all rounds.
    """

    size: int
    sample: int
    levels: Levels = static(default=Levels())
    has_uniform_noise: bool = False
    basis: Any = dataclasses.field(default=None, kw_only=True, repr=False)
    cross: Array | None = dataclasses.field(default=None, kw_only=True, repr=False)
    gram: Array | None = dataclasses.field(default=None, kw_only=True, repr=False)

    needs_all_rows: ClassVar[bool] = False

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> Self:
        """K(x, Z) is kept if it takes under a sixth of the device's memory."""
        basis = Basis.of(terms, self.levels.before(terms, rows.sample(data, self.size).x))
        form = self.replace(basis=basis)
        c, size, _ = basis.whitening.shape
        cross_bytes = len(data.x) * c * size * data.x.dtype.itemsize
        if data.axis is None and cross_bytes <= (device.memory() or 0) / 6:
            form = form.replace(cross=form.each(lambda part: basis.cross(part.x), data))
        if self.has_uniform_noise:
            form = form.replace(
                gram=form._weighted_gram(data, jnp.ones_like(data.weights)[:, None])
            )
        return form

    def with_independent_outputs(self) -> Latent:
        return Dense()

    def sample_size(self, n: int) -> int:
        return min(n, self.sample)

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        width = self.size + self.levels.count
        dense = Dense().footprint(max(self.sample_size(n), width), q, terms)
        return dense._replace(width=width, remedy="Use fewer inducing rows, categories or neurons.")

    def with_gains(self, gains: Array) -> Terms:
        """Returns the terms whose blocks have these gains, (blocks, c)."""
        terms = self.basis.terms
        blocks = self.levels.block_of_each_term(len(terms.kernels))
        return dataclasses.replace(terms, variances=terms.variances * gains[blocks])

    def factorize(self, terms: Terms, sites: Sites, data: Rows) -> "Woodbury":
        chex.assert_shape(sites.precision, (len(data.x), None))

        def factorize_output(gram: Array, gains: Array) -> linalg.CholeskyInverse:
            return linalg.invert(gram, 1 / gains, linalg.jitter(jnp.diagonal(gram)))

        if self.gram is None:
            per_weight = numerics.safe_divide(sites.precision, data.weights[:, None])
            gram = self._weighted_gram(data, per_weight)
        else:
            sums = sites.precision.sum(axis=0), data.weights.sum()
            precision, count = axes.add(sums, data.axis)
            gram = (precision / count)[:, None, None] * self.gram
        gains = self._gains(terms)
        inverses = by_output.each(factorize_output, gram, gains)
        weights = WeightPosterior(
            gains, inverses.inverse_factor, inverses.leverages, inverses.log_det.sum()
        )
        return Woodbury(sites, self, data, weights)

    def multiply(self, terms: Terms, values: Array, data: Rows) -> Array:
        v = self._gains(terms)[:, :, None] * self.transpose_times(values, data)
        return self.each(lambda part: self.basis.times(part.x, v), data)

    def transpose_times(self, values: Array, data: Rows) -> Array:
        """Returns Phi' values, (q, M, k)."""

        def term(part: Rows) -> Array:
            return self.basis.cross_transpose_times(part.x, rows.mask(part.x.values, part.weights))

        return self.basis.whitened(self.total(term, data, values))

    def leaves_out_levels(self, data: Rows) -> Array:
        """Returns whether any row's level of a `Factor` is in no inducing row."""
        factors = [k for k in self.basis.terms.multiplicands if isinstance(k, Factor)]

        def weight_left_out(part: Rows) -> Array:
            is_missing = jnp.zeros_like(part.weights, bool)
            for factor in factors:
                codes = columns.take(part.x.x, factor.columns)
                known = columns.take(self.basis.z, factor.columns)
                is_missing |= ~jnp.all(codes[:, None] == known[None], axis=2).any(axis=1)
            return jnp.sum(jnp.where(is_missing, part.weights, 0))

        if not factors:
            return jnp.zeros((), bool)
        return self.total(weight_left_out, data) > 0

    def posterior(
        self, weights: WeightPosterior, terms: Terms, v: Array, coupling: Array, absorbed: Array
    ) -> LatentPosterior:
        """Returns u's posterior.

        Args:
            terms, v: Those that were factorized, and the posterior mean of v.
            coupling: W Phi' T J for the mean function's Jacobian J, (q, M, m).
            absorbed: As in `InducingReduction`.
        """
        # The terms' own K(x, Z) has the gains in it.
        per_gain = self.basis.whitening / weights.gains[:, :, None]
        factors = by_output.each(linalg.triangle_times, weights.inverse_factors, per_gain)
        prior_factors = self.basis.whitening / jnp.sqrt(weights.gains)[:, :, None]
        return LatentPosterior(
            terms=terms,
            x=self.basis.z,
            weights=self.basis.kernel_weights(v / weights.gains),
            coupling=factors.mT @ coupling,
            reduction=InducingReduction(prior_factors, factors, absorbed),
        )

    def by_row(self, data: Rows, values: PyTree = None) -> Rows:
        """Returns the rows with a `ByRow` as their x."""
        return data._replace(x=ByRow(data.x, self.cross, values))

    def each(self, function: Callable[[Rows], T], data: Rows, values: PyTree = None) -> T:
        """Maps over chunks of `by_row`, and joins the results by row."""
        return rows.each(function, self.by_row(data, values), chunk=self._chunk_rows(data))

    def total(self, term: Callable[[Rows], T], data: Rows, values: PyTree = None) -> T:
        """Adds up a term over chunks of `by_row`. It must ignore rows of weight 0."""
        return rows.total(term, self.by_row(data, values), chunk=self._chunk_rows(data))

    def _chunk_rows(self, data: Rows) -> int:
        return self.basis.chunk_rows(data.y.shape[1], 0)

    def _gains(self, terms: Terms) -> Array:
        """Returns the diagonal of G for these terms, (c, M)."""
        blocks = self.levels.block_of_each_term(len(terms.kernels)).tolist()
        first_terms = [blocks.index(b) for b in self.levels.block_of_each_row(len(self.basis.z))]
        return (terms.variances / self.basis.terms.variances)[np.array(first_terms)].T

    def _weighted_gram(self, data: Rows, per_weight: Array) -> Array:
        """Returns Phi' T Phi for the precisions that a weight of 1 has, (n, q) or (n, 1)."""

        def of_output(features: Array, scale: Array) -> Array:
            return linalg.folded_gram(features.T * scale[:, None])

        def term(part: Rows) -> Array:
            scales = numerics.safe_sqrt(part.weights[:, None] * part.x.values).T
            return by_output.each(of_output, self.basis.features(part.x), scales)

        return linalg.symmetrized(self.total(term, data, per_weight))


class Woodbury(Factorization):
    """The factorization, by that of P."""

    form: Inducing
    data: Rows
    weights: WeightPosterior

    def solve(self, rhs: Array) -> Array:
        chex.assert_shape(rhs, (*self.sites.precision.shape, None))
        precision = self.sites.precision[:, :, None]
        factors = self.weights.inverse_factors
        v = factors.mT @ (factors @ self.form.transpose_times(precision * rhs, self.data))
        fitted = self.form.each(lambda part: self.form.basis.times(part.x, v), self.data)
        return precision * (rhs - fitted)

    def log_det(self) -> Array:
        return self.weights.log_det

    def leverages(self) -> Array:
        def variances(part: Rows) -> Array:
            return variances_of_rows(self.form.basis, self.weights.inverse_factors, part.x)

        return self.sites.precision * self.form.each(variances, self.data)


def variances_of_rows(basis: Basis, inverse_factors: Array, part: ByRow) -> Array:
    """Returns u's variances, (n, q), if v has the covariance W'W for these factors W."""
    whitened = by_output.each(linalg.triangle_times, inverse_factors, basis.features(part))
    return jnp.sum(whitened**2, axis=1).T
