"""A segment sum of outer products, as matrix products over rows sorted by label."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.runtime import device

_CHUNK_ROWS = 32  # Rows in one product. A label's last chunk is padded with zeros.


def offsets(counts: Array) -> Array:
    """The exclusive prefix sum: where each group starts.

    >>> offsets(jnp.array([3, 1, 7, 0, 4, 1, 6, 3])).tolist()
    [0, 3, 4, 11, 11, 15, 16, 22]
    """
    return jnp.cumsum(counts, dtype=counts.dtype) - counts


def add_products(sums: Array, values: Array, labels: Array) -> tuple[Array, Array]:
    """Adds each row's v v' to `sums[label]`, and counts the rows. Label `len(sums)` is left out."""
    counts = jnp.zeros_like(labels, shape=len(sums)).at[labels].add(1, mode="drop")
    order, starts = _argsort(labels, len(sums)), offsets(counts)
    chunks = -(-counts // _CHUNK_ROWS)
    first_chunks = offsets(chunks)
    batch_size = 128 if device.on_cpu() else 2048

    def add_chunks(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, sums = carry
        chunk = done + jnp.arange(batch_size, dtype=jnp.int32)
        label = jnp.searchsorted(first_chunks, chunk, side="right", method=search) - 1
        first_row = (chunk - first_chunks[label])[:, None] * _CHUNK_ROWS
        position = first_row + jnp.arange(_CHUNK_ROWS, dtype="i4")[None]
        valid = position < counts[label][:, None]
        rows = jnp.where(valid[:, :, None], values[order[starts[label][:, None] + position]], 0)
        products = jnp.einsum("pri,prj->pij", rows, rows)
        # A GPU's scatter adds in any order, so each label's sum is put in its first chunk.
        if not device.on_cpu():
            is_first = jnp.diff(label, prepend=label[:1] - 1) > 0
            same_label = is_first[:, None] & (label[:, None] == label[None])
            products = jnp.tensordot(same_label.astype(products.dtype), products, 1)
        return done + batch_size, sums.at[label].add(products)

    search = "scan" if device.on_cpu() else "compare_all"
    first = trees.varying_like((jnp.int32(0), sums), (values, labels))
    return trees.loop(lambda carry: carry[0] < chunks.sum(dtype="i4"), add_chunks, first)[1], counts


def _argsort(labels: Array, max_label: int) -> Array:
    """`argsort`, by sorting one packed integer key for each row, which is several times faster."""
    bits = (len(labels) - 1).bit_length()
    assert max_label.bit_length() + bits <= 31
    keys = labels << bits | jnp.arange(len(labels), dtype=jnp.int32)
    return lax.sort(keys, is_stable=False) & (2**bits - 1)
