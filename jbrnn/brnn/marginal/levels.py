"""Inducing rows that give every level of a column of many categories an effect of its own.

In the automatic model such a column is a `Linear` term g on its indicators, beside the other terms
f. The first inducing row is an anchor a, whose indicators are at their centre, so that its value is
f(a). The next ones move one indicator each, and their values are f(a) + g(level). A Cholesky factor
conditions each value on the earlier ones. So the whitened values come in independent blocks: the
anchor, the levels of each column, and then what the ordinary inducing rows show of f. Each block's
variance can therefore be learned apart, from all rows.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.kernels.automatic import LINEAR
from jbrnn.kernels.effects import Linear
from jbrnn.kernels.terms import Terms


def count(terms: Terms) -> int:
    """Returns how many inducing rows the levels take, with their anchor."""
    sizes = [len(kernel.columns) for kernel in _kernels(terms).values()]
    return sum(sizes) + bool(sizes)


def with_levels(terms: Terms, z: Array) -> Array:
    """Returns the scaled inducing rows z, (M, p), after the anchor and the rows of the levels."""
    kernels = _kernels(terms).values()
    if not kernels:
        return z
    indicators = np.concatenate([kernel.columns for kernel in kernels])
    # Indicators are never warped, so their centres are in scaled units too.
    centers = [jnp.asarray(kernel._center) for kernel in kernels]
    anchor = z[0].at[indicators].set(jnp.concatenate(centers))
    moved = jnp.tile(anchor, (len(indicators), 1)).at[np.arange(len(indicators)), indicators].add(1)
    return jnp.vstack([anchor, moved, z])


def block_of_each_term(terms: Terms) -> np.ndarray:
    """Returns each term's block, (terms,). All that are not of levels share the block 0."""
    blocks = np.zeros(len(terms.kernels), int)
    positions = list(_kernels(terms))
    blocks[positions] = 1 + np.arange(len(positions))
    return blocks


def block_of_each_row(terms: Terms, size: int) -> np.ndarray:
    """Returns the block of each of that many inducing rows, (size,)."""
    sizes = [len(kernel.columns) for kernel in _kernels(terms).values()]
    blocks = np.zeros(size, int)
    blocks[1 : 1 + sum(sizes)] = np.repeat(1 + np.arange(len(sizes)), sizes)
    return blocks


def _kernels(terms: Terms) -> dict[int, Linear]:
    """Returns the terms of columns of many categories, by their positions."""
    if not terms.automatic:
        return {}
    numbered = enumerate(zip(terms.names, terms.kernels, strict=True))
    return {
        position: kernel
        for position, (name, kernel) in numbered
        if isinstance(kernel, Linear) and name != LINEAR
    }
