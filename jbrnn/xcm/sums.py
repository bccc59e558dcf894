"""Sums of rows by label, in time that does not grow with the number of labels.

A GPU's scatter adds floats in an order that changes from run to run, and is slow where many rows
share a label. So there the labels are sorted, and blocks of one label's rows are added by a
reduction. Every sum here is (count, 1 + d): a label's total weight, and then its weighted sum of
each column.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import rows
from jbrnn.runtime import device
from jbrnn.xcm import exponents

# Up to this many labels, and rows x columns x labels, a product with indicators is as fast.
_MAX_LABELS = 512
_MAX_INDICATORS = 2**31
_MAX_ACCURATE_LABELS = 128  # The chunks of `accurately` are too long for more indicators.
_MAX_ROUGH_ROWS = 2**16  # For more, the sort's many small kernels are worth their launches.


def by_label(values: Array, weights: Array, labels: Array, count: int) -> Array:
    """Adds up the weighted rows of `values` (n, d) that share a label."""
    if device.on_cpu() or (values.size * count <= _MAX_INDICATORS and count <= _MAX_LABELS):
        return rows.by_label(_weighted(values, weights), labels, count)
    return by_sorting(values, [weights], [labels], count)


def accurately(values: Array, weights: Array, labels: Array, count: int) -> Array:
    """Returns `by_label`, right to the last digits however many rows share a label.

    A CPU adds them one after another, so it first splits off leading digits that add up exactly.
    """
    if not device.on_cpu() and count > _MAX_ACCURATE_LABELS:
        return by_sorting(values, [weights], [labels], count)
    if not device.on_cpu():
        return by_label(values, weights, labels, count)
    terms = _weighted(values, weights)
    bound = abs(lax.stop_gradient(terms)).max(axis=0, keepdims=True) * len(terms)
    info = jnp.finfo(terms.dtype)
    exponent = jnp.maximum(exponents.of(bound) - info.nmant, info.minexp)
    grid = exponents.power(exponent, terms.dtype)
    leading = jnp.round(terms / grid) * grid
    return rows.by_label(leading, labels, count) + rows.by_label(terms - leading, labels, count)


def roughly(values: Array, norms: Array, weights: Array, labels: Array, count: int) -> Array:
    """Returns `by_label` of a mini-batch in float16 on a GPU, to about three digits.

    `norms` are the rows' squared lengths, (n,).
    """
    if len(values) > _MAX_ROUGH_ROWS:
        return by_sorting(values, [weights], [labels], count)
    if count <= _MAX_LABELS:
        return _by_half_product(values, weights, labels, count)
    largest = weights * jnp.maximum(1, jnp.sqrt(norms)).astype(weights.dtype)
    terms = _weighted(values.astype(weights.dtype), weights)
    return _in_fixed_point(terms, largest[:, None], labels, count)


@functools.partial(jax.jit, static_argnames="count")
def by_sorting(
    values: Array, weights: Sequence[Array], labels: Sequence[Array], count: int
) -> Array:
    """Returns `by_label` in the weights' dtype. A row may have several labels, a weight each."""
    n = len(labels[0])
    block_labels, entries, is_real = _blocks(jnp.concatenate(labels), count)
    entry_weights = jnp.where(is_real, jnp.concatenate(weights)[entries], 0)
    entry_rows = jnp.where(is_real, entries % n, entries[:, :1] % n)
    # Without the barrier, XLA finds each entry again for every column.
    entry_weights, entry_rows = lax.optimization_barrier((entry_weights, entry_rows))
    gathered = values.at[entry_rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    blocks = jnp.sum(entry_weights[..., None] * gathered.astype(entry_weights.dtype), axis=1)
    blocks = lax.optimization_barrier(jnp.column_stack([entry_weights.sum(axis=1), blocks]))
    return _in_fixed_point(blocks, abs(blocks), block_labels, count)


def _by_half_product(values: Array, weights: Array, labels: Array, count: int) -> Array:
    """Multiplies the rows by their weighted indicators on the tensor cores.

    The total weights are those of the rounded indicators, so that a mean stays among its rows.
    """
    half = jnp.finfo(values.dtype)
    unit = jnp.maximum(weights.max() * 2.0**-14, jnp.finfo(weights.dtype).tiny)
    relative = jnp.where(weights > 0, jnp.maximum(weights / unit, float(half.tiny)), 0)
    has_label = lax.iota(jnp.int32, count)[:, None] == labels[None]
    indicators = jnp.where(has_label, relative.astype(values.dtype)[None], 0)
    sizes = indicators.astype(jnp.float32).sum(axis=1)
    totals = jnp.matmul(indicators, values, precision="default", preferred_element_type=sizes.dtype)
    return unit * jnp.column_stack([sizes, totals]).astype(weights.dtype)


def _blocks(labels: Array, count: int) -> tuple[Array, Array, Array]:
    """Sorts the entries into equal blocks that share a label.

    Returns:
        Each block's label, which is `count` for a block that is left over. Then the blocks'
        entries and which of those are real, both (blocks, size).
    """
    n = len(labels)
    size = min(128, max(8, 2 ** (n // (4 * count)).bit_length()))
    keys = labels.astype(jnp.uint32)
    if count <= 2**16:  # Short keys halve the passes of a radix sort.
        keys = labels.astype(jnp.uint16)
    keys, order = lax.sort((keys, lax.iota(jnp.int32, n)), num_keys=1, is_stable=True)
    label_starts = rows.searchsorted(keys.astype(jnp.int32), lax.iota(jnp.int32, count + 1))
    block_counts = (jnp.diff(label_starts) + size - 1) // size
    block_ends = jnp.cumsum(block_counts, dtype=jnp.int32)
    blocks = lax.iota(jnp.int32, n // size + count)
    block_labels = rows.searchsorted(block_ends, blocks, side="right")
    within_label = blocks - (block_ends - block_counts)[block_labels]
    firsts = label_starts[block_labels] + size * within_label
    places = firsts[:, None] + lax.iota(jnp.int32, size)[None]
    return block_labels, order[places], places < label_starts[block_labels + 1][:, None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _in_fixed_point(values: Array, bounds: Array, labels: Array, count: int) -> Array:
    """Adds up the rows of `values` (n, m) by label as integers, whose sum has no order.

    `bounds` limit their absolute values, and are (n, m) or (n, 1). Labels past the count are
    dropped.
    """
    bits = 8 * values.dtype.itemsize
    zeros = jnp.zeros_like(bounds, shape=(count, bounds.shape[1]))
    terms = zeros[:, :1].at[labels].add(1, mode="drop")
    largest_sums = terms * zeros.at[labels].max(bounds, mode="drop")
    grid = jnp.maximum(largest_sums * 2.0 ** (2 - bits), jnp.finfo(values.dtype).tiny)
    integers = jnp.round(values / grid[labels]).astype(f"int{bits}")
    totals = jnp.zeros_like(integers, shape=(count, values.shape[1]))
    return totals.at[labels].add(integers, mode="drop").astype(grid.dtype) * grid


@_in_fixed_point.defjvp
def _in_fixed_point_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    values, bounds, labels = primals
    totals = _in_fixed_point(values, bounds, labels, count)
    return totals, jax.ops.segment_sum(tangents[0], labels, count)


def _weighted(values: Array, weights: Array) -> Array:
    """Returns each row's weight, and then its weighted values: (n, 1 + d)."""
    return weights[:, None] * jnp.column_stack([jnp.ones_like(weights), values])
