"""Inputs that are no table, such as images, tokens or a pytree of arrays by row.

The engine works on one matrix of floats. So such rows travel packed into that matrix, and a user's
network gets them back as they came. An integer of over 16 bits takes a column for each 16, which
float32 holds exactly, and a complex number takes two columns.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import checks, nodes, trees
from jbrnn.core.checks import Data, Values
from jbrnn.core.trees import PyTree
from jbrnn.runtime import compiling

_FLOAT = "float"
_COMPLEX = "complex"


@dataclasses.dataclass(frozen=True)
class LeafFormat:
    """One row of an array. Its type is "float", "complex", or the name of a dtype of integers."""

    shape: tuple[int, ...]
    type: str

    @classmethod
    def of(cls, values: Values) -> "LeafFormat":
        if jnp.issubdtype(values.dtype, jnp.complexfloating):
            return cls(values.shape[1:], _COMPLEX)
        if jnp.issubdtype(values.dtype, jnp.floating):
            return cls(values.shape[1:], _FLOAT)
        return cls(values.shape[1:], jax.dtypes.canonicalize_dtype(values.dtype).name)

    @property
    def is_whole(self) -> bool:
        return self.type not in (_FLOAT, _COMPLEX)

    @property
    def pieces(self) -> int:
        """How many columns one number takes."""
        if self.is_whole:
            return max(1, np.dtype(self.type).itemsize // 2)
        return 2 if self.type == _COMPLEX else 1

    def check(self, name: str, values: Values) -> None:
        """Refuses other rows, and values that would not come back as they are."""
        if not values.ndim or values.shape[1:] != self.shape:
            wanted = ", ".join(map(str, ("n", *self.shape)))
            raise ValueError(
                f"{name} must have shape ({wanted}) for this model, not {values.shape}."
            )
        given = LeafFormat.of(values)
        if given.type == _COMPLEX and self.type != _COMPLEX:
            raise ValueError(f"{name} must hold real numbers for this model, not {values.dtype}.")
        if not self.is_whole:
            return
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(self.type))
        if isinstance(values, Array):
            is_exact = given.is_whole and np.can_cast(values.dtype, dtype)
        else:
            with np.errstate(invalid="ignore"):
                is_exact = np.array_equal(values.astype(dtype), values)
        if not is_exact:
            raise ValueError(f"{name} must hold values of {dtype}, and these are {values.dtype}.")

    def columns(self, values: Values) -> Values:
        """Returns an array's rows as real numbers, (n, columns)."""
        namespace = np if isinstance(values, np.ndarray) else jnp
        pieces = [values]
        if self.type == _COMPLEX:
            pieces = [values.real, values.imag]
        elif self.is_whole and self.pieces > 1:
            wide = values.astype(jax.dtypes.canonicalize_dtype(np.dtype(self.type)))
            shifts = np.minimum(16 * np.arange(self.pieces), 8 * wide.dtype.itemsize - 1)
            pieces = [(wide >> shift) & 0xFFFF for shift in shifts.tolist()]
        width = math.prod(self.shape) * self.pieces
        return namespace.stack(pieces, axis=-1).reshape(len(values), width)

    def restored(self, pieces: Array) -> Array:
        """Undoes `columns`, from an array (n, ..., pieces)."""
        if self.type == _COMPLEX:
            return lax.complex(pieces[..., 0], pieces[..., 1])
        if not self.is_whole:
            return pieces[..., 0]
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(self.type))
        whole = pieces.astype(dtype)
        values = whole[..., 0]
        for i in range(1, dtype.itemsize // 2):
            values |= whole[..., i] << 16 * i
        return values


@dataclasses.dataclass(frozen=True, init=False)
class RowFormat:
    """The structure of x, and the format of each of its arrays."""

    structure: Any
    leaves: tuple[LeafFormat, ...]
    classes: tuple[type, ...] = dataclasses.field(default=(), repr=False)

    def __init__(self, tree: PyTree) -> None:
        leaves, structure = jax.tree.flatten(tree)
        object.__setattr__(self, "structure", structure)
        object.__setattr__(self, "classes", nodes.classes(structure))
        object.__setattr__(self, "leaves", tuple(leaves))

    @classmethod
    def of(cls, x: PyTree) -> "RowFormat":
        row_format = cls(jax.tree.map(lambda leaf: LeafFormat.of(as_array("x", leaf)), x))
        if not row_format.size:
            raise ValueError("x must hold at least one number for each row.")
        return row_format

    @property
    def tree(self) -> PyTree:
        """The leaves' formats, in x's structure."""
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def size(self) -> int:
        """How many numbers a row holds."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    def packed(self, x: Data) -> Values:
        """Checks rows of this format, and returns their matrix. Rows of the host stay there."""
        try:
            given = self.structure.flatten_up_to(x)
        except (TypeError, ValueError):
            raise ValueError(
                f"x must have the structure of the training rows, {self.structure}."
            ) from None
        names = [
            f"x{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(self.tree)
        ]
        arrays = list(map(as_array, names, given))
        for name, leaf, values in zip(names, self.leaves, arrays, strict=True):
            leaf.check(name, values)
        if len(set(map(len, arrays))) > 1:
            lengths = {name: len(values) for name, values in zip(names, arrays, strict=True)}
            raise ValueError(f"All of x's arrays must have the same number of rows, not {lengths}.")
        if all(isinstance(values, np.ndarray) for values in arrays):
            return _joined(self.leaves, arrays)
        return _joined_on_device(self.leaves, jax.device_put(arrays))

    def unpacked(self, x: Array) -> PyTree:
        """Undoes `packed`. Floats keep the matrix's dtype, which is the fit's."""
        by_leaf = trees.split(x, [(*leaf.shape, leaf.pieces) for leaf in self.leaves])
        arrays = [leaf.restored(pieces) for leaf, pieces in zip(self.leaves, by_leaf, strict=True)]
        return jax.tree.unflatten(self.structure, arrays)

    def made_valid(self, x: np.ndarray) -> np.ndarray:
        """Returns any matrix of this width with 0 or 1 for each integer."""
        by_leaf = trees.split(x, [(*leaf.shape, leaf.pieces) for leaf in self.leaves])  # type: ignore[arg-type]
        columns = []
        for leaf, pieces in zip(self.leaves, by_leaf, strict=True):
            if leaf.is_whole:
                pieces = (pieces > 0) & (np.arange(leaf.pieces) == 0)
            columns.append(pieces.reshape(len(x), -1))
        return np.concatenate(columns, axis=1, dtype=x.dtype)


def as_array(name: str, data: Data) -> Values:
    """Returns `checks.as_numbers`, or a complex array as it is."""
    if isinstance(data, np.ndarray | Array) and jnp.issubdtype(data.dtype, jnp.complexfloating):
        return data
    return checks.as_numbers(name, data)


def _joined(leaves: Sequence[LeafFormat], arrays: Sequence[Values]) -> Values:
    """Returns the matrix. Without any floats it is of integers, and leaves the dtype to y."""
    columns = [leaf.columns(values) for leaf, values in zip(leaves, arrays, strict=True)]
    dtypes = {values.dtype for values in columns}
    sizes = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    if sizes:
        dtype = np.dtype(np.float64 if max(sizes) > 4 else np.float32)
    elif dtypes == {np.dtype(np.uint8)}:
        dtype = np.dtype(np.uint8)
    else:
        dtype = np.dtype(np.int32)
    namespace = np if isinstance(columns[0], np.ndarray) else jnp
    return namespace.concatenate([values.astype(dtype) for values in columns], axis=1)


_joined_on_device = compiling.program("leaves")(_joined)
