"""Covariances between the levels of a random effect, as operators that never form a matrix.

A pedigree's additive relationship matrix has a sparse inverse (Henderson, 1976):

    A^-1 = (I - P)' D^-1 (I - P).

    P   Has 1/2 for each of an animal's known parents.
    D   The variances of Mendelian sampling, which follow from the parents' inbreeding.

A product with A itself is one sweep up the generations and one down (Colleau, 2002). Where some
animals have a genomic matrix G, the single-step method (Aguilar et al., 2010) has H for A:

    H^-1 = A^-1 + diag(0, G^-1 - A22^-1),   A22 = A among the genotyped.

Values are (levels, k) for any k.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import numerics
from jbrnn.core.trees import pytree


class Entries(NamedTuple):
    """A sparse matrix M, whose entries add up. It stands for the symmetric M + M'."""

    rows: Array
    columns: Array
    values: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unrelated:
    """So many independent levels, whose matrix is the identity."""

    size: int

    def times(self, values: Array) -> Array:
        return values

    def inverse_times(self, values: Array) -> Array:
        return values

    def inverse_entries(self, dtype: Any) -> Entries:
        levels = jnp.arange(self.size, dtype=jnp.int32)
        return Entries(levels, levels, jnp.full(self.size, 0.5, dtype))

    def inverse_diagonal(self, dtype: Any) -> Array:
        return jnp.ones(self.size, dtype)

    def variances(self, dtype: Any) -> Array:
        return jnp.ones(self.size, dtype)

    def log_det(self) -> float:
        return 0.0

    def draws(self, key: Array, count: int, dtype: Any) -> Array:
        return numerics.random_signs(key, self.size, count, dtype)

    def normal_draws(self, key: Array, count: int, dtype: Any) -> Array:
        return jax.random.normal(key, (self.size, count), dtype)


class Genotyped(NamedTuple):
    """What the single-step method has of its g genotyped animals.

    Attributes:
        animals: Their numbers, (g,).
        factor: The lower Cholesky factor of G, (g, g).
        pedigree_inverse: A22^-1.
        correction: G^-1 - A22^-1.
        log_det_ratio: log|G| - log|A22|.
        variances: The diagonal of H, for all animals.
        scale, shift: What has moved the markers' matrix to the pedigree's base.
    """

    animals: Array
    factor: Array
    pedigree_inverse: Array
    correction: Array
    log_det_ratio: Array
    variances: Array
    scale: Array
    shift: Array


@pytree
class Relationships:
    """The matrix A of N animals, or H. `jbrnn.genetics.relationships` makes one.

    Attributes:
        parents: Each animal's sire and dam, with N for an unknown one, (N, 2).
        inbreeding: Each animal's coefficient F, so that A has the diagonal 1 + F.
        mendelian: The diagonal of D.
        cohorts: The animals with a known parent, each in a later row than its parents. The rows are
            filled up with N.
    """

    parents: Array
    inbreeding: Array
    mendelian: Array
    cohorts: Array
    genotyped: Genotyped | None = None

    @property
    def size(self) -> int:
        return self.inbreeding.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    def __len__(self) -> int:
        return self.size

    def times(self, values: Array) -> Array:
        """Returns the matrix times values."""
        chex.assert_shape(values, (self.size, None))
        product = self.pedigree_times(values)
        if self.genotyped is None:
            return product
        of_genotyped = product[self.genotyped.animals]
        weights = self.genotyped.pedigree_inverse @ of_genotyped
        by_markers = self.genotyped.factor @ (weights.T @ self.genotyped.factor).T
        return product + self._carried_to_all(by_markers - of_genotyped)

    def pedigree_times(self, values: Array) -> Array:
        """Returns A times values, whether or not any animals are genotyped."""
        return self._passed_down(self.mendelian[:, None] * self._passed_up(values))

    def inverse_times(self, values: Array) -> Array:
        """Returns the inverse times values."""
        chex.assert_shape(values, (self.size, None))
        sires, dams = self.parents.T
        deviations = values - (_at(values, sires) + _at(values, dams)) / 2
        weighted = deviations / self.mendelian[:, None]
        product = weighted.at[sires].add(-weighted / 2, mode="drop")
        product = product.at[dams].add(-weighted / 2, mode="drop")
        if self.genotyped is None:
            return product
        animals = self.genotyped.animals
        return product.at[animals].add(self.genotyped.correction @ values[animals])

    def inverse_entries(self, dtype: Any) -> Entries:
        """Returns those of the inverse, by Henderson's rules."""
        entries = self._entries_of_pedigree()
        if self.genotyped is None:
            return entries
        animals = self.genotyped.animals
        rows = jnp.repeat(animals, len(animals))
        dense = Entries(
            rows, jnp.tile(animals, len(animals)), self.genotyped.correction.ravel() / 2
        )
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), entries, dense)

    def inverse_diagonal(self, dtype: Any) -> Array:
        rows, columns, values = self._entries_of_pedigree()
        on_diagonal = jnp.where(rows == columns, 2 * values, 0)
        diagonal = jnp.zeros_like(self.mendelian).at[rows].add(on_diagonal)
        if self.genotyped is None:
            return diagonal
        return diagonal.at[self.genotyped.animals].add(jnp.diagonal(self.genotyped.correction))

    def variances(self, dtype: Any) -> Array:
        """Returns the matrix's diagonal."""
        if self.genotyped is None:
            return jnp.asarray(1 + self.inbreeding, dtype)
        return jnp.asarray(self.genotyped.variances, dtype)

    def log_det(self) -> Array:
        log_det = jnp.log(self.mendelian).sum()
        if self.genotyped is None:
            return log_det
        return log_det + self.genotyped.log_det_ratio

    def draws(self, key: Array, count: int, dtype: Any) -> Array:
        """Returns columns that have this covariance. They are sums of random signs."""
        return self._colored(numerics.random_signs(key, self._sources, count, dtype))

    def normal_draws(self, key: Array, count: int, dtype: Any) -> Array:
        """Returns normal columns that have this covariance."""
        return self._colored(jax.random.normal(key, (self._sources, count), dtype))

    @property
    def _sources(self) -> int:
        """How many independent numbers a draw takes."""
        if self.genotyped is None:
            return self.size
        return self.size + len(self.genotyped.animals)

    def _colored(self, white: Array) -> Array:
        values = self._passed_down(jnp.sqrt(self.mendelian)[:, None] * white[: self.size])
        if self.genotyped is None:
            return values
        by_markers = self.genotyped.factor @ white[self.size :]
        return values + self._carried_to_all(by_markers - values[self.genotyped.animals])

    def _carried_to_all(self, of_genotyped: Array) -> Array:
        """Returns the regression of all animals on these values, A_.2 A22^-1 values."""
        assert self.genotyped is not None
        weights = self.genotyped.pedigree_inverse @ of_genotyped
        zeros = jnp.zeros_like(weights, shape=(self.size, weights.shape[1]))
        return self.pedigree_times(zeros.at[self.genotyped.animals].set(weights))

    def _passed_down(self, values: Array) -> Array:
        """Returns (I - P)^-1 values: each animal adds its parents' average to its own."""

        def inherit(values: Array, cohort: Array) -> tuple[Array, None]:
            sires, dams = self._parents_of(cohort)
            averages = lax.optimization_barrier((_at(values, sires) + _at(values, dams)) / 2)
            return values.at[cohort].add(averages, mode="drop"), None

        return lax.scan(inherit, values, self.cohorts)[0]

    def _passed_up(self, values: Array) -> Array:
        """Returns (I - P)^-T values: each animal hands half of its total to either parent."""

        def hand_up(values: Array, cohort: Array) -> tuple[Array, None]:
            halves = lax.optimization_barrier(_at(values, cohort) / 2)
            for parents in self._parents_of(cohort):
                values = values.at[parents].add(halves, mode="drop")
            return values, None

        return lax.scan(hand_up, values, self.cohorts, reverse=True)[0]

    def _parents_of(self, cohort: Array) -> Array:
        return jnp.asarray(self.parents).at[cohort].get(mode="fill", fill_value=self.size).T

    def _entries_of_pedigree(self) -> Entries:
        """An unknown parent's entries are zeros, on the animal's own diagonal."""
        animals = jnp.arange(self.size, dtype=jnp.int32)
        is_known = self.size > self.parents.T
        sires, dams = jnp.where(is_known, self.parents.T, animals[None])
        precision = 1 / self.mendelian
        of_sire, of_dam = jnp.where(is_known, precision[None], 0)
        of_mates = jnp.where(is_known.all(axis=0), precision, 0)
        return Entries(
            rows=jnp.concatenate([animals, sires, dams, animals, animals, sires]),
            columns=jnp.concatenate([animals, sires, dams, sires, dams, dams]),
            values=jnp.concatenate(
                [precision / 2, of_sire / 8, of_dam / 8, -of_sire / 2, -of_dam / 2, of_mates / 4]
            ),
        )


Structure: TypeAlias = Unrelated | Relationships


def _at(values: Array, animals: Array) -> Array:
    """Returns these animals' rows, with zeros for an unknown one."""
    return values.at[animals].get(mode="fill", fill_value=0)
