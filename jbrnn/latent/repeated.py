"""Repeated rows: those that no kernel can tell apart, such as an animal's records.

With Z as the rows' indicators of their distinct rows, K = Z K_d Z'. The distinct rows have the
precision T_d = Z'T Z, and any other form factorizes their V_d = K_d + T_d^-1. Values r split into
their weighted means and what differs within the groups, which is noise alone:

    means = T_d^-1 Z'T r,   within = r - Z means,
    V^-1 r = T (within + Z T_d^-1 V_d^-1 means).

That is exact for any sites. The number of distinct rows is a shape, so the host counts them.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from jbrnn.core import columns, rows
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree
from jbrnn.kernels.terms import Terms
from jbrnn.latent.interface import (
    Derivatives,
    Factorization,
    Footprint,
    KernelProducts,
    KernelTraces,
    Latent,
)
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.low_rank import LowRank


class Groups(NamedTuple):
    """The groups of equal rows: each row's group, (n,), and each group's first row, (size,)."""

    labels: Array
    firsts: Array

    @classmethod
    def of(cls, x: Array, weights: Array, size: int) -> "Groups":
        """Finds them by 64 bits of fingerprint. The rows of weight 0 join the first group."""
        is_idle = weights <= 0
        fingerprints = jnp.stack([rows.fingerprints(x, seed) for seed in (0, 1)])
        order = jnp.lexsort((*fingerprints, is_idle)).astype(jnp.int32)
        is_new = (jnp.diff(fingerprints[:, order]) != 0).any(axis=0)
        ranks = jnp.pad(jnp.cumsum(is_new, dtype=jnp.int32), (1, 0))
        labels = jnp.zeros_like(order).at[order].set(jnp.where(is_idle[order], 0, ranks))
        starts = jnp.searchsorted(ranks, jnp.arange(size, dtype=jnp.int32))
        return cls(labels, order.at[starts].get(mode="clip"))

    def add_up(self, values: Array) -> Array:
        """Returns Z' values, for any array by row."""
        sums = rows.by_label(values.reshape(len(values), -1), self.labels, len(self.firsts))
        return sums.reshape(len(sums), *values.shape[1:])

    def distinct(self, data: Rows) -> Rows:
        """Returns each group's inputs, with its total weight."""
        return Rows(data.x[self.firsts], data.y[self.firsts], self.add_up(data.weights))


@pytree
class RepeatedDerivatives(Derivatives):
    """The derivatives Z dK_d Z'."""

    inner: Derivatives
    groups: Groups

    def times(self, vector: Array) -> KernelProducts:
        by_term, by_parameter = self.inner.times(self.groups.add_up(vector))
        return KernelProducts(by_term[:, self.groups.labels], by_parameter[self.groups.labels])


class Repeated(Latent):
    """Another form, on the distinct rows alone.

    Attributes:
        inner: That form.
        size: At least the number of distinct rows. Any more are without precision.
    """

    inner: Latent
    size: int
    groups: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> Latent:
        """A compiler may round two uses of a scaled value differently, so it groups raw rows."""
        if self.size >= len(data.x):  # As in a fold with few of the rows.
            return self.inner.prepared(terms, data, raw)
        inputs = columns.take(raw.x, terms.columns(raw.x.shape[1]))
        groups = Groups.of(inputs, raw.weights, self.size)
        inner = self.inner.prepared(terms, groups.distinct(data), groups.distinct(raw))
        return self.replace(inner=inner, groups=groups)

    def with_independent_outputs(self) -> Latent:
        return Repeated(self.inner.with_independent_outputs(), self.size)

    def factorize(self, terms: Terms, sites: AnySites, data: Rows) -> Factorization:
        pooled = sites.pooled(self.groups.add_up)
        inner = self.inner.factorize(terms, pooled, self.groups.distinct(data))
        return Pooled(sites, inner, self.groups)

    def multiply(self, terms: Terms, values: Array, data: Rows) -> Array:
        products = self.inner.multiply(
            terms, self.groups.add_up(values), self.groups.distinct(data)
        )
        return products[self.groups.labels]

    def derivatives(self, terms: Terms, data: Rows) -> Derivatives:
        inner = self.inner.derivatives(terms, self.groups.distinct(data))
        return RepeatedDerivatives(
            form=self, terms=terms, data=data, inner=inner, groups=self.groups
        )

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        return self.inner.footprint(min(n, self.size), q, terms)


class Pooled(Factorization):
    """The factorization, from that of the distinct rows."""

    inner: Factorization
    groups: Groups

    def whiten(self, columns: Array) -> Array:
        means, within = self._split(columns)
        whitened = self.inner.whiten(means)
        whitened_within = block_diagonal.times(self.sites.sqrt_precision, within)
        return jnp.concatenate([stacked(whitened), stacked(whitened_within)])[:, None]

    def solve(self, rhs: Array) -> Array:
        means, within = self._split(rhs)
        noise = block_diagonal.times(self._pooled_covariance, self.inner.solve(means))
        return block_diagonal.times(self._precision, within + noise[self.groups.labels])

    def log_det(self) -> Array:
        return self.inner.log_det()

    def leverages(self) -> Array:
        of_group = self.inner.sites.sqrt_covariance[self.groups.labels]
        portions = block_diagonal.product(self.sites.sqrt_precision, of_group)
        return block_diagonal.congruent(portions, self.inner.leverages()[self.groups.labels])

    def trace_with(self, derivatives: Derivatives, correction: LowRank) -> KernelTraces:
        assert isinstance(derivatives, RepeatedDerivatives)
        return self.inner.trace_with(derivatives.inner, correction.mapped(self.groups.add_up))

    def posterior(self, terms: Terms, x: Array, weights: Array, coupling: Array) -> LatentPosterior:
        add_up = self.groups.add_up
        return self.inner.posterior(terms, x[self.groups.firsts], add_up(weights), add_up(coupling))

    @property
    def _precision(self) -> Array:
        return block_diagonal.gram(self.sites.sqrt_precision)

    @property
    def _pooled_covariance(self) -> Array:
        return block_diagonal.gram(block_diagonal.transposed(self.inner.sites.sqrt_covariance))

    def _split(self, values: Array) -> tuple[Array, Array]:
        """Returns the groups' weighted means, and what each row differs from its group's by."""
        chex.assert_equal_shape_prefix([values, self.sites.targets], 2)
        totals = self.groups.add_up(block_diagonal.times(self._precision, values))
        means = block_diagonal.times(self._pooled_covariance, totals)
        return means, values - means[self.groups.labels]
