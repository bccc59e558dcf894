"""Each label's sum of outer products, as matrix products over rows sorted by label."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import device, trees

_PAGE = 32  # Rows in one product. A label's last page is filled with zeros.


def offsets(counts: Array) -> Array:
    """The exclusive prefix sum: where each group starts.

    >>> offsets(jnp.array([3, 1, 7, 0, 4, 1, 6, 3])).tolist()
    [0, 3, 4, 11, 11, 15, 16, 22]
    """
    return jnp.cumsum(counts, dtype=counts.dtype) - counts


def add_products(sums: Array, values: Array, labels: Array) -> tuple[Array, Array]:
    """Adds each row's v v' to `sums[label]`, and counts the rows. Label `len(sums)` is left out."""
    counts = jnp.zeros_like(labels, shape=len(sums)).at[labels].add(1, mode="drop")
    order, starts = _order(labels, len(sums)), offsets(counts)
    pages = -(-counts // _PAGE)
    first_pages = offsets(pages)
    at_once = 128 if device.on_cpu() else 2048

    def add_pages(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, sums = carry
        page = done + jnp.arange(at_once, dtype=jnp.int32)
        label = jnp.searchsorted(first_pages, page, side="right", method=search) - 1
        place = (page - first_pages[label])[:, None] * _PAGE + jnp.arange(_PAGE, dtype="i4")[None]
        own = place < counts[label][:, None]
        rows = jnp.where(own[:, :, None], values[order[starts[label][:, None] + place]], 0)
        products = jnp.einsum("pri,prj->pij", rows, rows)
        if not device.on_cpu():  # Its scatter adds in any order, so one page brings a label's sum.
            leads = jnp.diff(label, prepend=label[:1] - 1) > 0
            joins = leads[:, None] & (label[:, None] == label[None])
            products = jnp.tensordot(joins.astype(products.dtype), products, 1)
        return done + at_once, sums.at[label].add(products)

    search = "scan" if device.on_cpu() else "compare_all"
    first = trees.varying_like((jnp.int32(0), sums), (values, labels))
    return trees.loop(lambda carry: carry[0] < pages.sum(dtype="i4"), add_pages, first)[1], counts


def _order(labels: Array, most: int) -> Array:
    """`argsort`, by sorting one word for each row, which is several times faster."""
    bits = (len(labels) - 1).bit_length()
    assert most.bit_length() + bits <= 31
    words = labels << bits | jnp.arange(len(labels), dtype=jnp.int32)
    return lax.sort(words, is_stable=False) & (2**bits - 1)
