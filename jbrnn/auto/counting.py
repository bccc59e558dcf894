"""How many observations the automatic model takes a table's rows and weights for.

A kernel can pass through every row. Copies of a row, or a large weight on it, look like exact
replicates, and the evidence would conclude that there is no noise. So the weights are scaled to add
up to the number of distinct rows, and only their ratios matter.

The exception is a table in which equal rows arise by chance, such as thousands of passengers with a
sex, a class and a fate. Its repeats are real observations, and they count in full.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import numerics, rows
from jbrnn.core.rows import Rows
from jbrnn.runtime import device

_MOST_VALUES = 50  # Equal targets are no accident if y has more values than about this.
_LARGEST_COUNT = 1024  # The rarest row's count is looked for up to here.
_MOST_SAMPLED = 5120  # The sample's rows are compared in pairs.
_GRID_ROWS = 256  # This many rows show whether the inputs form a grid.
_FILLED = 0.05  # The share of its cells that the rows of a grid fill.


class Counting(NamedTuple):
    """What is known of a table's repeats.

    Attributes:
        weight_scale: What the weights are multiplied by.
        are_copies: Whether equal rows are one observation, and so are left out together.
    """

    weight_scale: Array
    are_copies: Array

    @classmethod
    def of(cls, data: Rows, sample_size: int, *, are_classes: bool) -> "Counting":
        """Judges the repeats of all rows from those of a sample of them."""
        sample = rows.sample(data, min(sample_size, _MOST_SAMPLED))
        is_counted = sample.weights > 0
        of_row = weight_of_equals(sample, data)
        of_inputs = weight_of_equals(_inputs_alone(sample), _inputs_alone(data))
        # Each of the equal rows holds its share of one distinct row.
        parts = numerics.safe_divide(sample.weights, of_row)
        length = rows.count(jnp.sign(data.weights), data.axis)
        distinct = length * parts.sum() / jnp.sign(sample.weights).sum()
        total = rows.count(data.weights, data.axis)

        # Inputs that recur with another target show that the repeats are not mere copies.
        is_contested = is_counted & (of_inputs > of_row * (1 + 1e-4))
        contested = jnp.sum(jnp.where(is_contested, sample.weights, 0)) / sample.weights.sum()
        has_few_values = are_classes or _agreement(sample.y, parts) > 1 / _MOST_VALUES
        are_counts = (contested > 1 / 2) & has_few_values
        scale = jnp.where(are_counts, 1 / _unit(of_row, is_counted), distinct / total)

        is_grid = jnp.zeros((), bool)
        if are_classes:  # Those that follow a rule are never contested.
            is_grid = (contested == 0) & (_filled(sample, distinct) > _FILLED)
        scale = jnp.where(is_grid, jnp.maximum(scale, 1), scale)
        return cls(jnp.maximum(scale, 2 / total), ~(are_counts | is_grid))

    def merged_weights(self, data: Rows) -> Array:
        """Returns weights by which the first of any copies has that of all, and the rest 0.

        The distinct rows' weights average 1, as they do in any table that these are a sample of.
        The rows must be unscaled, since a compiler may round two uses of a scaled value apart.
        """
        weights = jnp.zeros_like(data.weights).at[_first_equal_rows(data)].add(data.weights)
        weights *= jnp.maximum(jnp.sign(weights).sum(), 2) / weights.sum()
        return jnp.where(self.are_copies, weights, data.weights)

    def observations(self, weights: Array) -> Array:
        """Returns how many observations each of these distinct rows stands for."""
        return jnp.where(self.are_copies, 1, weights)


def weight_of_equals(sample: Rows, data: Rows) -> Array:
    """Returns for each row of the sample the total weight of the table's rows that equal it."""
    wanted = _fingerprints(sample)

    def term(part: Rows) -> Array:
        return part.weights @ (_fingerprints(part)[:, None] == wanted[None]).astype(part.x.dtype)

    total = rows.total(term, data, chunk=device.chunk_rows(8 * len(wanted)))
    return jnp.maximum(total, sample.weights)  # Rounding can keep a scaled row from finding itself.


def _fingerprints(data: Rows) -> Array:
    return rows.fingerprints(jnp.column_stack([data.x, data.y]))


def _inputs_alone(data: Rows) -> Rows:
    return data._replace(y=data.x[:, :0])


def _first_equal_rows(data: Rows) -> Array:
    """Returns for each row that counts the first that counts and equals it.

    Among a million rows, one fingerprint would often be shared by chance, so this takes two.
    """
    values = jnp.column_stack([data.x, data.y])
    marks = [jnp.where(data.weights > 0, rows.fingerprints(values, seed), 0) for seed in (0, 1)]
    positions = jnp.arange(len(values), dtype=jnp.int32)
    first, second, _, order = lax.sort((*marks, data.weights <= 0, positions), num_keys=3)
    differs = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    starts = lax.cummax(jnp.where(jnp.pad(differs, (1, 0)), positions, 0))
    return jnp.zeros_like(order).at[order].set(order[starts])


def _is_first(sample: Rows) -> Array:
    """Returns which rows of a small sample count, and equal no earlier row that does."""
    marks = _fingerprints(sample)
    is_counted = sample.weights > 0
    is_equal = (marks[:, None] == marks[None]) & is_counted[None]
    return is_counted & ~jnp.tril(is_equal, -1).any(axis=1)


def _agreement(y: Array, parts: Array) -> Array:
    """Returns about the chance that two distinct rows have the same target."""
    marks = rows.fingerprints(y)
    is_equal = (marks[:, None] == marks[None]).astype(parts.dtype)
    return parts @ is_equal @ parts / parts.sum() ** 2 - 1 / parts.sum()


def _unit(weights: Array, is_counted: Array) -> Array:
    """Returns the weight of one observation: the largest of which all weights are multiples.

    Without such a unit, whole numbers count as they are, and other weights in units of the least.
    """
    least = jnp.min(jnp.where(is_counted, weights, jnp.inf))
    weights = jnp.where(is_counted, weights, least)
    units = least / jnp.arange(1, _LARGEST_COUNT + 1, dtype=weights.dtype)
    counts = weights[None] / units[:, None]
    divides = jnp.all(abs(counts - counts.round()) < 1e-4, axis=1)
    otherwise = jnp.where(jnp.all(weights == weights.round()), 1, least)
    return jnp.max(jnp.where(divides, units, 0)) + jnp.where(divides.any(), 0, otherwise)


def _filled(sample: Rows, distinct: Array) -> Array:
    """Returns how many distinct rows fall on any one's inputs, if the columns are independent."""
    sample = rows.sample(sample, _GRID_ROWS)
    is_first = _is_first(sample).astype(sample.x.dtype)
    count = is_first.sum()
    pairs = is_first[:, None] * is_first[None]
    is_equal = sample.x[:, None] == sample.x[None]
    agreeing = jnp.sum(jnp.where(is_equal, pairs[:, :, None], 0), axis=(0, 1)) - count
    # One more agreeing pair keeps the chance above 0 where there are only a few rows.
    chances = (agreeing + 1) / (count * (count - 1) + 1)
    return distinct * jnp.prod(chances)
