"""A segment sum of outer products, as matrix products over rows that are sorted by label.

Each label's rows are cut into *chunks* of equal size, and the last chunk is padded with zeros. A
chunk V then adds V'V to its label's sum, and many chunks make one batched matrix product.
"""

import chex
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.runtime import device

_CHUNK_ROWS = 32


def offsets(counts: Array) -> Array:
    """Computes the exclusive prefix sum, which is where each group starts.

    >>> offsets(jnp.array([3, 1, 7, 0, 4, 1, 6, 3])).tolist()
    [0, 3, 4, 11, 11, 15, 16, 22]
    """
    return jnp.cumsum(counts, dtype=counts.dtype) - counts


def add_products(sums: Array, values: Array, labels: Array) -> tuple[Array, Array]:
    """Adds each row's outer product v v' to `sums[label]`.

    Args:
        sums: The sums so far, (k, d, d).
        values: The rows, (n, d).
        labels: Their labels, (n,). A row with the label k is left out.

    Returns:
        The new sums, and how many rows each label has, (k,).
    """
    chex.assert_shape(values, (len(labels), sums.shape[-1]))
    counts = jnp.zeros_like(labels, shape=len(sums)).at[labels].add(1, mode="drop")
    order = _argsort(labels, len(sums))
    first_rows = offsets(counts)
    chunk_counts = -(-counts // _CHUNK_ROWS)
    first_chunks = offsets(chunk_counts)
    total_chunks = chunk_counts.sum(dtype=jnp.int32)
    if device.on_cpu():
        batch_size = 128
        search = "scan"
    else:
        batch_size = 2048
        search = "compare_all"

    def add_batch(state: tuple[Array, Array]) -> tuple[Array, Array]:
        chunks_done, sums = state
        chunk = chunks_done + jnp.arange(batch_size, dtype=jnp.int32)
        label = jnp.searchsorted(first_chunks, chunk, side="right", method=search) - 1
        rank_in_label = (chunk - first_chunks[label])[:, None] * _CHUNK_ROWS
        rank_in_label += jnp.arange(_CHUNK_ROWS, dtype=jnp.int32)[None]
        is_padding = rank_in_label >= counts[label][:, None]
        rows = values[order[first_rows[label][:, None] + rank_in_label]]
        rows = jnp.where(is_padding[:, :, None], 0, rows)
        products = jnp.einsum("cri,crj->cij", rows, rows)
        if not device.on_cpu():
            products = _summed_into_first_chunks(products, label)
        return chunks_done + batch_size, sums.at[label].add(products)

    first = trees.varying_like((jnp.int32(0), sums), (values, labels))
    _, sums = trees.loop(lambda state: state[0] < total_chunks, add_batch, first)
    return sums, counts


def _summed_into_first_chunks(products: Array, label: Array) -> Array:
    """Returns each label's total in its first chunk, and zeros in its others.

    A GPU's scatter adds in any order, so without this the rounding would differ between runs.
    """
    is_first = jnp.diff(label, prepend=label[:1] - 1) > 0
    takes = is_first[:, None] & (label[:, None] == label[None])
    return jnp.tensordot(takes.astype(products.dtype), products, 1)


def _argsort(labels: Array, max_label: int) -> Array:
    """Computes `argsort` several times faster, by sorting keys that pack a label and a position."""
    bits = (len(labels) - 1).bit_length()
    assert max_label.bit_length() + bits <= 31
    keys = labels << bits | jnp.arange(len(labels), dtype=jnp.int32)
    return lax.sort(keys, is_stable=False) & (2**bits - 1)
