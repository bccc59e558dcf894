"""The kernels of a mixed model whose matrices are never formed, as the sparse form takes them.

    Related         k(a, b) = A[a, b] for a pedigree's relationships A.
    RandomEffects   Several correlated coefficients for each level, as in (1 + days | subject).
    FixedLevels     An effect with a flat prior for each level.
    Residuals       The noise, with a covariance for each site.

Only the first is public. The other three are what a formula's parts become.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import rows
from jbrnn.core.trees import PyTree, static
from jbrnn.kernels.effects import Given, Indexed
from jbrnn.kernels.fields import HELD
from jbrnn.kernels.relationships import Relationships
from jbrnn.runtime import device

NO_EFFECT = -1  # The code of a reference level, or of a dam that is not known.


class Slot(NamedTuple):
    """Where a row has one coefficient: the column of its level, and that of any covariate."""

    level: int
    covariate: int | None = None


class Related(Given):
    """`Given` for the relationships of a pedigree, which may have millions of animals.

    Attributes:
        matrix: What `jbrnn.genetics.relationships` returns.
        column: The column of x that holds each row's animal, from 0 to N - 1.

    >>> from jbrnn import genetics
    >>> _, matrix = genetics.relationships(["calf", "bull"], ["bull", None], [None, None])
    >>> Related(matrix, column=0)([[1]], [[0], [1]]).tolist()
    [[0.5, 1.0]]
    """

    def check_fields(self) -> None:
        if not isinstance(self.matrix, Relationships):
            raise ValueError(
                "Related takes what jbrnn.genetics.relationships returns. For a matrix, use Given."
            )
        Indexed.check_fields(self)

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        if pairs is not None:
            return pairs
        if len(b) < len(a):
            return self.covariance_matrix(b, a).T
        size = self.matrix.size
        others = self.subject_numbers(b)

        def with_others(animals: Array) -> Array:
            columns = self.matrix.times(jax.nn.one_hot(animals, size, dtype=a.dtype, axis=0))
            entries = columns.at[others].get(mode="fill", fill_value=jnp.nan).T
            return jnp.where(animals[:, None] < size, entries, jnp.nan)

        chunk = device.chunk_rows(size * a.dtype.itemsize)
        return rows.each(with_others, self.subject_numbers(a), chunk=chunk)

    def covariance_diagonal(self, a: Array) -> Array:
        variances = self.matrix.variances(a.dtype)
        return variances.at[self.subject_numbers(a)].get(mode="fill", fill_value=jnp.nan)

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
        values = self.matrix.normal_draws(key, 1, a.dtype)[:, 0]
        return values.at[self.subject_numbers(a)].get(mode="fill", fill_value=jnp.nan)


class _OfFormula(Indexed):
    """A part of a formula, which only the sparse form can evaluate. Its codes count from 0."""

    def evaluate(self, a: Array, b: Array) -> Array:
        raise ValueError(f"{type(self).__name__} has no matrix. It needs the sparse form.")

    def covariance_diagonal(self, a: Array) -> Array:
        """The kernel's own covariances set its scale, so its variance multiplies 1."""
        return jnp.ones_like(a[:, 0])

    @property
    def draws_whole_functions(self) -> bool:
        """The sparse form draws the effects of all levels itself."""
        return True


class RandomEffects(_OfFormula):
    """k coefficients for each level and each of q outputs, with the covariance A (x) G.

    Attributes:
        slots: One for each coefficient.
        blocks: G is block diagonal, with so many coefficients in each block.
        covariance: G, (k q, k q), with the outputs of one coefficient together. If it is given
            before a fit it is in y's own units, and is held. Afterwards it is in scaled units.
        relationships: A, unless the levels are independent.
    """

    slots: tuple[Slot, ...] = static()
    blocks: tuple[int, ...] = static()
    covariance: Any = dataclasses.field(default=None, metadata=HELD, repr=False)
    relationships: Any = dataclasses.field(default=None, metadata=HELD, repr=False)


class FixedLevels(_OfFormula):
    """A fixed effect for each of many levels, which the sparse form absorbs. It is no term of K.

    A row whose code is `NO_EFFECT` is in the reference level.
    """

    slot: Slot = static()


class Residuals(_OfFormula):
    """The noise of a formula, which adds nothing to K. Its columns are the site and the weight.

    A row's noise has its site's covariance, divided by its weight.

    Attributes:
        sites: How many there are.
        covariance: (sites, q, q), which is given or learned as that of `RandomEffects` is.
        reml: False if all covariances are to have the maximum likelihood, and not REML's.
    """

    sites: int = 1
    reml: bool = True
    covariance: Any = dataclasses.field(default=None, metadata=HELD, repr=False)
