"""Work over rows. Whatever a fit learns from its data passes through this module.

Rows that have an `axis` are one shard of a table, and the results are then the whole table's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import axes, trees
from jbrnn.core.axes import Axis
from jbrnn.core.trees import PyTree
from jbrnn.runtime import device

T = TypeVar("T")
R = TypeVar("R", bound=Any)  # `Rows`, or a like tuple of arrays by row and of scalars.


class Rows(NamedTuple):
    """Inputs (n, p), targets (n, ...), and how many times each row counts (n,).

    `noise` is the targets' known variances, (n, c), if they have any.
    """

    x: PyTree
    y: Array
    weights: Array
    axis: Axis | None = None
    noise: Array | None = None


def total(term: Callable[[R], T], rows: R, *, chunk: int) -> T:
    """Adds up `term` over chunks of at most `chunk` rows. It must ignore rows of weight 0."""
    return axes.add(fold(trees.add, 0, term, rows, chunk), rows.axis)


def compensated_total(term: Callable[[R], T], rows: R, *, chunk: int) -> T:
    """Returns `total`, and carries each addition's rounding error along (Knuth's two-sum)."""

    def add(a: Array, b: Array) -> Array:
        value = a[0] + b[0]
        taken = value - a[0]
        return jnp.stack([value, a[1] + ((a[0] - (value - taken)) + (b[0] - taken))])

    def with_error(part: R) -> T:
        return jax.tree.map(lambda a: jnp.stack([a, jnp.zeros_like(a)]), term(part))

    with_errors = fold(lambda a, b: jax.tree.map(add, a, b), 0, with_error, rows, chunk)
    return axes.add(jax.tree.map(lambda a: a[0] + a[1], with_errors), rows.axis)


def fold(
    join: Callable[[T, T], T],
    neutral: float,
    term: Callable[[R], T],
    rows: R,
    chunk: int,
) -> T:
    """Joins `term` over chunks of this shard's rows.

    The last chunk overlaps the one before, with the shared rows at weight 0, because padding
    would copy the data.
    """
    n = len(rows.weights)
    count, size = _split(n, chunk)
    if count == 1:
        return term(rows)

    @jax.jit  # So that `term` is traced once, for its shapes and for the loop.
    def part(index: Array) -> T:
        start = jnp.minimum(index * size, n - size)
        sliced = _slice(rows, start, size)
        fresh = start + jnp.arange(size, dtype=start.dtype) >= index * size
        return term(sliced._replace(weights=jnp.where(fresh, sliced.weights, 0)))

    indices = jnp.arange(count, dtype=jnp.int32)
    first = jax.tree.map(lambda a: jnp.full_like(a, neutral), part(indices[0]))
    return lax.scan(lambda done, i: (join(done, part(i)), None), first, indices)[0]


def each(value: Callable[[R], T], rows: R, *, chunk: int) -> T:
    """Maps arrays by row to arrays by row, at most `chunk` rows at a time."""
    n = len(jax.tree.leaves(rows)[0])
    if n <= chunk:
        return value(rows)
    count, size = _split(n, chunk)
    starts = jnp.minimum(jnp.arange(count) * size, n - size)
    parts = lax.map(lambda start: value(_slice(rows, start, size)), starts)
    return jax.tree.map(
        lambda a: jnp.concatenate([a[:-1].reshape(-1, *a.shape[2:]), a[-1, count * size - n :]]),
        parts,
    )


def redone(results: T, doubtful: Array, redo: Callable[[Array], T], block: int) -> T:
    """Replaces the doubtful rows by `redo(their indices)`, in as few blocks as hold them."""
    block = min(block, len(doubtful))
    ranks = jnp.cumsum(doubtful, dtype=jnp.int32)

    def step(carry: tuple[T, Array]) -> tuple[T, Array]:
        results, done = carry
        at = searchsorted(ranks, jnp.minimum(done + 1 + lax.iota(jnp.int32, block), ranks[-1]))
        return jax.tree.map(lambda old, new: old.at[at].set(new), results, redo(at)), done + block

    results, _ = trees.loop(lambda carry: carry[1] < ranks[-1], step, (results, jnp.int32(0)))
    return results


def count(weights: Array, axis: Axis | None) -> Array:
    """Returns the number of rows, with each counted as often as its weight says."""
    return axes.add(jnp.sum(weights), axis)


def sums(values: Array, weights: Array) -> Array:
    """Returns each column's weighted sum over these rows, which must be finite."""
    return jnp.sum(lax.broadcast_in_dim(weights, values.shape, (0,)) * values, axis=0)


def every(condition: Array, axis: Axis | None) -> Array:
    """Returns whether a condition holds in all rows."""
    return axes.add((~jnp.all(condition)).astype(jnp.int32), axis) == 0


def mask(values: Array, weights: Array, fill: float = 0.0) -> Array:
    """Replaces the rows of weight 0, whatever they hold."""
    return jnp.where(lax.broadcast_in_dim(weights > 0, values.shape, (0,)), values, fill)


def mean(
    function: Callable[[Array], Array], values: Array, weights: Array, axis: Axis | None
) -> Array:
    """Returns each column's weighted mean of `function(values)`, which is never held whole."""

    def term(part: Rows) -> Array:
        # Masked first as well, or a NaN there would reach the derivative.
        return part.weights @ mask(function(mask(part.x, part.weights)), part.weights)

    summed = total(term, Rows(values, weights, weights, axis), chunk=_chunk(values))
    return summed / count(weights, axis)


def moments(values: Array, weights: Array, axis: Axis | None = None) -> tuple[Array, Array]:
    """Returns each column's weighted mean and variance."""
    center = mean(lambda part: part, values, weights, axis)
    return center, mean(lambda part: (part - center[None]) ** 2, values, weights, axis)


def extremes(
    values: Array, weights: Array, axis: Axis | None, read: Callable[[Array], Array] = lambda a: a
) -> tuple[Array, Array]:
    """Returns each column's minimum and maximum over the rows that count, after `read`."""

    def term(part: Rows) -> list[Array]:
        numbers = read(part.x)
        return [mask(signed, part.weights, -jnp.inf).max(axis=0) for signed in (-numbers, numbers)]

    low, high = fold(_larger, -jnp.inf, term, Rows(values, weights, weights), _chunk(values))
    return -axes.most(low, axis), axes.most(high, axis)


def most(
    function: Callable[[Array], Array], values: Array, weights: Array, axis: Axis | None
) -> Array:
    """Returns each column's maximum of `function(values)` over the rows that count."""

    def term(part: Rows) -> Array:
        return mask(function(part.x), part.weights, -jnp.inf).max(axis=0)

    largest = fold(_larger, -jnp.inf, term, Rows(values, weights, weights), _chunk(values))
    return axes.most(largest, axis)


def fingerprints(values: Array, seed: int = 0) -> Array:
    """Returns a uint32 for each row, which equal rows share."""
    values = lax.stop_gradient(values.reshape(len(values), -1))
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    bits = bits.reshape(len(values), -1)
    odd = np.random.default_rng(seed).integers(2**32, size=(2, 1, bits.shape[1]), dtype="u4") | 1
    bits = (bits ^ (bits >> 16)) * odd[0]
    return jnp.sum((bits ^ (bits >> 15)) * odd[1], axis=1, dtype=jnp.uint32)


def sample(rows: Rows, size: int) -> Rows:
    """Returns at most `size` of the rows that count, one from each stretch, on every shard.

    The choice depends on the rows' order alone. If too few count, the rest have weight 0.
    """
    if axes.length(rows.weights, rows.axis) <= size:
        return gather(rows)
    # Without the barrier, XLA would work through weights that are constant while it compiles.
    mass = lax.optimization_barrier((rows.weights > 0).astype(rows.weights.dtype))
    n = count(mass, rows.axis)
    index = np.arange(size + 1, dtype=mass.dtype)
    ends = jnp.floor(index * jnp.maximum(n / size, 1))
    within = np.random.default_rng(0).uniform(0, 0.999, size).astype(mass.dtype)
    places = ends[:-1] + jnp.floor(within * jnp.diff(ends))
    levels = (jnp.minimum(places, n - 1) + 0.5) / n
    chosen = at_quantiles(rows._replace(axis=None), mass, levels, rows.axis)
    return chosen._replace(weights=jnp.where(places < n, chosen.weights, 0))


def by_label(values: Array, labels: Array, count: int) -> Array:
    """Adds up the rows of `values` (n, m) that share a label, into (count, m).

    A GPU's scatter adds in an order that changes from run to run, so there it works with
    indicators. Many labels are split into two digits, which keeps the indicators small.
    """
    if device.on_cpu():
        sums = jnp.zeros_like(values, shape=(count, values.shape[1]))
        return sums.at[labels].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    if count * values.shape[1] <= 256:  # As fast as a product, and much quicker to compile.
        has_label = jnp.arange(count, dtype=labels.dtype)[:, None] == labels[None]
        return jnp.where(has_label[:, None], values.T[None], 0).sum(axis=2)
    # A product with few results and many terms would leave most of a GPU idle, so it is sliced.
    n, m = values.shape
    base = min(count, 128)
    slices = max(1, min(n // 256, 256, 2**22 // (count * m)))
    values = jnp.pad(values, ((0, -n % slices), (0, 0))).reshape(slices, -1, m)
    labels = jnp.pad(labels, (0, -n % slices)).reshape(slices, -1)
    low = jax.nn.one_hot(labels % base, base, dtype=values.dtype)
    high = jax.nn.one_hot(labels // base, -(-count // base), dtype=values.dtype)
    sums = jnp.einsum("anl,anhm->ahlm", low, high[..., None] * values[:, :, None]).sum(axis=0)
    return sums.reshape(-1, m)[:count]


def at_quantiles(values: T, mass: Array, levels: Array, axis: Axis | None) -> T:
    """Returns the rows of `values` at which the running sum of `mass` passes these fractions.

    Uniform levels draw rows in proportion to their mass, and a row's repeats act as its weight.
    """
    if axis is None:
        return trees.take(values, _passing(mass, levels))
    masses = axes.by_shard(jnp.sum(mass), axis)
    shards = _passing(masses, levels)
    ends = jnp.cumsum(masses)
    within = (levels * ends[-1] - (ends - masses)[shards]) / masses[shards]
    return _from(shards, trees.take(values, _passing(mass, within.clip(0))), axis)


def at_largest(values: Array, scores: Array, axis: Axis | None) -> Array:
    """Returns the first row of `values` with the largest score."""
    if axis is None:
        return values[_largest(scores)]
    shard = _largest(axes.by_shard(scores.max(), axis))
    return _from(shard[None], values[_largest(scores)][None], axis)[0]


def gather(rows: R) -> R:
    """Returns the whole table on every shard: the rows that count, in order, and then zeros."""
    axis = rows.axis
    if axis is None:
        return rows
    counts = (rows.weights > 0).astype(jnp.int32)
    sizes = axes.by_shard(counts.sum(dtype=jnp.int32), axis)
    before = (jnp.cumsum(sizes) - sizes)[axes.position(axis)]
    places = jnp.where(counts > 0, before + jnp.cumsum(counts) - 1, axis.rows)

    def placed(a: Array) -> Array:
        return jnp.zeros_like(a, shape=(axis.rows, *a.shape[1:])).at[places].set(a, mode="drop")

    return axes.add(jax.tree.map(placed, rows._replace(axis=None)), axis)


def searchsorted(ordered: Array, values: Array, side: str = "left") -> Array:
    """Returns `jnp.searchsorted`, which a GPU runs as one kernel and not as a loop of them."""
    if len(values) < 16:
        return jnp.searchsorted(ordered, values, side=side, method="compare_all")
    if device.on_cpu():
        return jnp.searchsorted(ordered, values, side=side)
    # Without the barrier, XLA searches again for every column of the rows that it then gathers.
    places = jnp.searchsorted(ordered, values, side=side, method="scan_unrolled")
    return lax.optimization_barrier(places)


def _passing(mass: Array, levels: Array) -> Array:
    running = jnp.cumsum(mass)
    places = searchsorted(running, levels * running[-1], side="right")
    return jnp.where(mass.at[places].get(mode="fill", fill_value=0) > 0, places, _largest(mass))


def _largest(values: Array) -> Array:
    return lax.argmax(values, 0, jnp.int32)


def _from(shards: Array, values: T, axis: Axis) -> T:
    """Returns each row of `values` as the shard named for it has it."""
    is_here = (shards == axes.position(axis)).astype(jnp.int32)
    return axes.add(jax.tree.map(lambda a: mask(a, is_here, 0), values), axis)


def _larger(a: T, b: T) -> T:
    return jax.tree.map(jnp.maximum, a, b)


def _slice(rows: R, start: Array, size: int) -> R:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size) if a.ndim else a, rows)


def _chunk(values: Array) -> int:
    """Returns the rows in a chunk for work that is done once, where only memory matters."""
    return device.chunk_rows(max(values.size // len(values), 1))


def _split(n: int, most: int) -> tuple[int, int]:
    """Returns the number and size of the fewest equal chunks that cover n rows."""
    count = -(-n // most)
    return count, -(-n // count)
