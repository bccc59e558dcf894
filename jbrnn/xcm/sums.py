"""Sums of rows by label, in time that does not grow with the number of labels.

A GPU's scatter adds in an order that changes from run to run, and is slow where many rows share a
label. So there the labels are sorted, and blocks of one label's rows are added by a reduction.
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
_MAX_LABELS, _MAX_INDICATORS = 512, 2**31
_MAX_ACCURATE_LABELS = 128  # The chunks of `accurately` are too long for more indicators.


def by_label(values: Array, weights: Array, labels: Array, count: int) -> Array:
    """Each label's total weight, and then its weighted sum of each column: (count, 1 + d)."""
    if device.on_cpu() or (values.size * count <= _MAX_INDICATORS and count <= _MAX_LABELS):
        return rows.by_label(_weighted(values, weights), labels, count)
    return by_sorting(values, [weights], [labels], count)


def accurately(values: Array, weights: Array, labels: Array, count: int) -> Array:
    """`by_label`, right to the last digits however many rows share a label.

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


@functools.partial(jax.jit, static_argnames="count")
def by_sorting(
    values: Array, weights: Sequence[Array], labels: Sequence[Array], count: int
) -> Array:
    """`by_label` in the weights' dtype, where a row may have several labels with a weight each."""
    n, flat_weights = len(labels[0]), jnp.concatenate(weights)
    owners, entries, present = _blocks(jnp.concatenate(labels), count)
    shares = jnp.where(present, flat_weights[entries], 0)
    # Without the barrier, XLA finds each entry again for every column.
    shares, entries = lax.optimization_barrier(
        (shares, jnp.where(present, entries % n, entries[:, :1] % n))
    )
    own = values.at[entries].get(mode="promise_in_bounds", wrap_negative_indices=False)
    blocks = jnp.sum(shares[..., None] * own.astype(shares.dtype), axis=1)
    blocks = lax.optimization_barrier(jnp.column_stack([shares.sum(axis=1), blocks]))
    return _in_fixed_point(blocks, owners, count)


def _blocks(labels: Array, count: int) -> tuple[Array, Array, Array]:
    """Equal blocks of entries that share a label: that label, the entries, and which are real.

    Blocks that are left over have the label `count`.
    """
    n = len(labels)
    size = min(128, max(8, 2 ** (n // (4 * count)).bit_length()))
    keys = labels.astype(jnp.uint16 if count <= 2**16 else jnp.uint32)  # A radix sort's passes.
    keys, order = lax.sort((keys, lax.iota(jnp.int32, n)), num_keys=1, is_stable=True)
    starts = rows.searchsorted(keys.astype(jnp.int32), lax.iota(jnp.int32, count + 1))
    lengths = (jnp.diff(starts) + size - 1) // size
    ends, index = jnp.cumsum(lengths, dtype=jnp.int32), lax.iota(jnp.int32, n // size + count)
    owners = rows.searchsorted(ends, index, side="right")
    firsts = starts[owners] + size * (index - (ends - lengths)[owners])
    places = firsts[:, None] + lax.iota(jnp.int32, size)[None]
    return owners, order[places], places < starts[owners + 1][:, None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _in_fixed_point(values: Array, labels: Array, count: int) -> Array:
    """Sums as integers, which are the same in any order. Labels past the count are dropped."""
    bits, zeros = 8 * values.dtype.itemsize, jnp.zeros_like(values, shape=(count, values.shape[1]))
    terms = zeros[:, :1].at[labels].add(1, mode="drop")
    bound = terms * zeros.at[labels].max(abs(values), mode="drop")
    grid = jnp.maximum(bound * 2.0 ** (2 - bits), jnp.finfo(values.dtype).tiny)
    whole = jnp.round(values / grid[labels]).astype(f"int{bits}")
    return zeros.astype(whole.dtype).at[labels].add(whole, mode="drop").astype(grid.dtype) * grid


@_in_fixed_point.defjvp
def _in_fixed_point_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    values, labels = primals
    return _in_fixed_point(values, labels, count), jax.ops.segment_sum(tangents[0], labels, count)


def _weighted(values: Array, weights: Array) -> Array:
    return weights[:, None] * jnp.column_stack([jnp.ones_like(weights), values])
