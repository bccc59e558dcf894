"""Refusals of numbers that 32 bits would spoil."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.core import checks
from jbrnn.core.trees import PyTree
from jbrnn.lsq import index as indexing
from jbrnn.lsq import probing
from jbrnn.lsq.index import Index
from jbrnn.lsq.probing import is_whole

# A column that lies this many of its widths from 0 has an offset, as times since 1970 do.
_OFFSET = 300
_LARGE_FLOAT = 1e5  # float32 rounds it by about 0.01.
_LARGE_INTEGER = 1290  # Its cube overflows 32 bits.
_TOLERATED = 0.003  # The share of the residuals by which 32 bits may change them.


def require_precision(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Refuses a cast that loses a column's variation, or the spacing of its values."""
    if np.can_cast(values.dtype, dtype) or dtype == np.float64 or not values.size:
        return
    table = values.reshape(len(values) if values.ndim else 1, -1)
    table = table[np.isfinite(table).all(axis=1)].astype(float)
    if not len(table):
        return
    checks.check_precision(name, table, None, dtype, None)
    for column in np.flatnonzero(_has_offset(table) | is_whole(values)):
        distinct = np.unique(table[:, column])
        if len(distinct) < 2:
            continue
        rounding = abs(distinct.astype(dtype) - distinct).max()
        spacing = np.median(np.diff(distinct))
        if rounding > spacing / 10:
            raise ValueError(
                f"float32 rounds {name} by up to {rounding:.3g}, and its values are {spacing:.3g} "
                f"apart. {checks.ENABLE_X64}, or subtract an offset from it."
            )


def require_precise_constants(
    name: str, call: Callable[..., PyTree], arguments: PyTree, captured: list[Any]
) -> None:
    """Refuses a NumPy array that the function reads from outside, if 32 bits have spoilt it.

    The function may subtract an offset from such an array, or raise it to a power, before JAX sees
    it. So it is the arrays that reach JAX that count: those that still have the offset, and whole
    numbers that are near the limit of their type, or whose products would pass it.
    """
    if jax.enable_x64.value:
        return
    risky = {value.shape for value in captured if _is_at_risk(value)}
    if not risky:
        return
    most = 2**15.5 if probing.multiplies_integers(call, arguments) else 2**29
    for constant in probing.constants(call, arguments):
        if constant.shape not in risky or constant.dtype.kind not in "if":
            continue
        values = constant.astype(float)
        has_overflowed = is_whole(constant) and abs(values).max() > most
        has_offset = not is_whole(constant) and _has_offset(values).any() and np.ptp(values) > 0
        if has_overflowed or has_offset:
            raise ValueError(
                f"{name} reads an array of shape {constant.shape} that {constant.dtype} cannot "
                f"hold. {checks.ENABLE_X64}, or centre and rescale it."
            )


def require_the_same_in_64_bits(
    name: str,
    call: Callable[..., PyTree],
    start: PyTree,
    index: Index,
    given: PyTree,
    narrow: PyTree,
) -> None:
    """Refuses large numbers in the data if they give other residuals in 32 bits than in 64.

    This sees what a look at each column cannot, which is what the function does with it.

    Args:
        name: The function's.
        call: Gives one row's residuals from the parameters, the row and the traced arguments.
        start: The parameters.
        index: Which blocks of them each row gets.
        given, narrow: The rows and those arguments, as they came and as the fit takes them.
    """
    leaves = jax.tree.leaves((start, given))
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in [*leaves, *index.values()])
    if jax.enable_x64.value or is_traced or not any(map(_is_large, leaves)):
        return
    # JAX remembers how it has cast a constant, whether x64 was on or off.
    for_a_row = indexing.shapes_for_a_row(start, index)
    if probing.constants(call, (for_a_row, probing.one_row(narrow[0]), narrow[1])):
        return
    try:
        is_spoilt = _is_spoilt(call, start, index, given, narrow)
    except TypeError:  # It closes over a traced value, or fixes its own dtypes.
        return
    if is_spoilt:
        raise ValueError(
            f"{name} gives other residuals in 32 bits than in 64, because its numbers are large. "
            f"{checks.ENABLE_X64}, or centre and rescale them."
        )


def unless_merged(integers: Any, dtype: np.dtype) -> Any:
    """Returns a device's integers as floats, or NaN if their differences would be lost."""
    floats = integers.astype(dtype)
    rounding = abs(floats.astype(integers.dtype) - integers).astype(dtype)
    is_lost = rounding.max(initial=0) * _OFFSET > jnp.ptp(floats) if floats.size > 1 else False
    return jnp.where(is_lost, jnp.nan, floats)


def _is_spoilt(
    call: Callable[..., PyTree], start: PyTree, index: Index, given: PyTree, narrow: PyTree
) -> bool:
    def residuals(params: PyTree, data: PyTree) -> np.ndarray:
        arrays = jax.device_get(_at_all_rows(call, *jax.device_put((params, index, *data))))
        return np.concatenate([np.ravel(np.asarray(a)) for a in jax.tree.leaves(arrays)])

    rounded = residuals(start, narrow)
    start = jax.tree.map(np.float64, jax.device_get(start))
    given = jax.tree.map(np.array, jax.device_get(given))  # JAX has not cast these copies yet.
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        exact = residuals(start, given)
        # At a start that is already the solution, the residuals' own size says nothing.
        nearby = residuals(jax.tree.map(lambda leaf: 1.01 * leaf, start), given)
    size = np.linalg.norm(np.r_[exact, nearby if np.isfinite(nearby).all() else 0])
    return bool(np.linalg.norm(rounded - exact) > _TOLERATED * size)


@functools.partial(jax.jit, static_argnums=0)
def _at_all_rows(
    call: Callable[..., PyTree], params: PyTree, index: Index, rows: PyTree, args: PyTree
) -> PyTree:
    def of_row(row: tuple[Index, PyTree]) -> PyTree:
        return call(indexing.gathered(params, row[0]), row[1], args)

    if rows is None and not index:
        return call(params, None, args)
    return jax.lax.map(of_row, (index, rows), batch_size=1024)


def _is_at_risk(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf" or value.size < 2:
        return False
    try:
        require_precision("", value, np.dtype(np.float32))
    except ValueError:
        return True
    return is_whole(value)


def _is_large(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or not array.size:
        return False
    if array.dtype.kind == "f":
        return array.dtype.itemsize > 4 and np.fmax.reduce(abs(array), axis=None) > _LARGE_FLOAT
    return abs(array).max() > _LARGE_INTEGER


def _has_offset(table: np.ndarray) -> np.ndarray:
    return abs(table).max(axis=0) > _OFFSET * np.ptp(table, axis=0)
