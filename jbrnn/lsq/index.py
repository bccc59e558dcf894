"""Checks the `index` argument, which names the blocks of parameters that each row gets."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import axes, trees
from jbrnn.core.axes import Axis
from jbrnn.core.trees import PyTree

# By the name of an entry of the parameters, each row's block, (n,), or its k blocks, (n, k).
Index: TypeAlias = dict[Hashable, Any]


def with_arrays(params: PyTree, given: list[Any]) -> PyTree:
    """Returns the parameters with a list as an array, in each entry that has an index.

    A list is otherwise a pytree, and its first axis would be that of each of its items.
    """
    names = {name for index in given if hasattr(index, "keys") for name in index}
    if not isinstance(params, dict) or not names:
        return params

    def as_array(entry: Any) -> Any:
        if hasattr(entry, "columns"):
            return {column: np.asarray(entry[column]) for column in entry.columns}
        is_numbers = isinstance(entry, list) and not any(
            hasattr(leaf, "ndim") and leaf.ndim for leaf in jax.tree.leaves(entry)
        )
        return np.asarray(entry) if is_numbers else entry

    return params | {name: as_array(params[name]) for name in params if name in names}


def checked(label: str, index: Any, start: PyTree) -> Index:
    """Returns one function's index in int32. It is on the host unless it is traced."""
    if index is None:
        return {}
    if hasattr(index, "columns"):
        index = {name: index[name] for name in index.columns}
    if not isinstance(index, Mapping) or not isinstance(start, dict):
        raise ValueError(
            f"params and {label} must be dicts, as in params={{'points': points}} and "
            "index={'points': point_of_row}."
        )
    for name in index:
        if name not in start:
            raise ValueError(f"{label} names {name!r}, but params has only {list(start)}.")
    return {
        name: _positions(f"{label}[{name!r}]", positions, name, blocks_in(name, start[name]))
        for name, positions in index.items()
    }


def blocks_in(name: Hashable, entry: PyTree) -> int:
    """Returns how many blocks an entry of the parameters has."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(entry)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"params[{name!r}] has an index, so its arrays must share a first axis with an entry "
            f"for each block. Their shapes are {shapes}."
        )
    return shapes[0][0]


def count_rows(index: Index, rows: PyTree) -> int:
    """Returns how many rows a function has. Without `rows`, its index says so."""
    arrays = jax.tree.leaves(rows) or list(index.values())
    return len(arrays[0]) if arrays else 1


def require_length(label: str, index: Index, n: int, axis: Axis | None) -> None:
    """Refuses an index without an entry for each row, of this shard or of all shards."""
    lengths = {n} if axis is None else {n, axis.rows}
    for name, positions in index.items():
        if len(positions) not in lengths:
            raise ValueError(
                f"{label}[{name!r}] has the shape {positions.shape}, but there are {n:,} rows. It "
                f"must be ({n},), or ({n}, k) for k blocks a row."
            )


def of_all_shards(index: Index, axis: Axis | None) -> Index:
    """Returns the index with the rows of all shards, for those of its arrays on the host."""

    def repeated(positions: Any) -> Any:
        if axis is None or not isinstance(positions, np.ndarray):
            return positions
        return np.concatenate([positions] * (axis.rows // len(positions)))

    return {name: repeated(positions) for name, positions in index.items()}


def of_this_shard(index: Index, n: int, axis: Axis | None) -> Index:
    """Returns the index of this shard's n rows."""

    def sliced(positions: Any) -> Any:
        if axis is None or len(positions) == n:
            return positions
        return lax.dynamic_slice_in_dim(positions, axes.position(axis) * n, n)

    return {name: sliced(positions) for name, positions in index.items()}


def gathered(params: PyTree, index: Index) -> PyTree:
    """Returns the parameters as the function of the row with this index gets them."""
    if not index:
        return params
    return params | {name: trees.take(params[name], at) for name, at in index.items()}


def shapes_for_a_row(start: PyTree, index: Index) -> PyTree:
    """Returns the shapes of the parameters that a row's function gets."""

    def of_entry(entry: PyTree, positions: Any) -> PyTree:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(positions.shape[1:] + a.shape[1:], a.dtype), entry
        )

    if not index:
        return start
    return start | {name: of_entry(start[name], positions) for name, positions in index.items()}


def row_weights(start: PyTree, index: Index, n: int, dtype: np.dtype) -> Any:
    """Returns 1 for each row, but NaN where a traced index is out of range."""
    weights: Any = np.ones(n, dtype)
    for name, positions in index.items():
        if isinstance(positions, Array):
            is_within = (positions >= 0) & (positions < blocks_in(name, start[name]))
            weights = jnp.where(is_within.reshape(n, -1).all(axis=1), weights, jnp.nan)
    return weights


def _positions(label: str, given: Any, name: Hashable, blocks: int) -> Any:
    """Returns one entry's index in int32."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise ValueError(f"{label} has masked values. Leave those rows out.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in _arrays_in(given)):
        positions: Any = jnp.asarray(given)
    else:
        try:
            positions = np.asarray(jax.device_get(given) if isinstance(given, Array) else given)
        except ValueError:
            raise ValueError(
                f"The rows of {label} must all name as many blocks. Give rows of another length "
                "a function of their own."
            ) from None
    if positions.ndim not in (1, 2) or not positions.size:
        raise ValueError(
            f"{label} has the shape {positions.shape}. It must be (n,), with a block for each "
            "row, or (n, k) for k blocks a row."
        )
    kinds = "iuf" if isinstance(positions, np.ndarray) else "iu"
    if positions.dtype.kind not in kinds:
        raise ValueError(
            f"{label} must hold the positions of blocks in params[{name!r}] as whole numbers, not "
            f"{positions.dtype}. np.unique(labels, return_inverse=True) numbers any labels."
        )
    if isinstance(positions, np.ndarray):
        _require_within(label, positions, name, blocks)
    return positions.astype(np.int32)


def _arrays_in(given: Any) -> list[Any]:
    """Returns the JAX arrays that an index may be made of, without a walk through a long list."""
    if isinstance(given, list | tuple):
        return jax.tree.leaves(given[:1])
    return [given]


def _require_within(label: str, positions: np.ndarray, name: Hashable, blocks: int) -> None:
    is_good = (positions >= 0) & (positions < blocks)
    if positions.dtype.kind == "f":
        is_good &= positions == np.floor(positions)
    if not is_good.all():
        place = tuple(np.argwhere(~is_good)[0])
        raise ValueError(
            f"{label} holds {positions[place]} at row {place[0]}, which is out of range: "
            f"params[{name!r}] has {blocks:,} blocks, numbered from 0 to {blocks - 1}."
        )
