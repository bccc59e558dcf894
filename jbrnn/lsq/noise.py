"""Checks the `noise` argument: for each array of residuals its known variances, or "learn"."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.trees import PyTree

LEARN = "learn"


class Noise(NamedTuple):
    """The variances of one function's arrays of residuals.

    Attributes:
        variances: One number for each array. It is 1 where it is learned or goes by row.
        by_row: For each array None, or the variance of each of its residuals, (n, ...).
        learned: For each array, whether the evidence sets its variance.
    """

    variances: Any
    by_row: tuple[Any, ...]
    learned: tuple[bool, ...]


def checked(label: str, given: Any, shapes: PyTree, n: int | None, dtype: np.dtype) -> Noise:
    """Returns one function's noise.

    Args:
        label: What a message calls it.
        given: One value for all arrays, or values in the structure of the function's result.
        shapes: Those of the function's result, for one row.
        n: How many rows it has, or None if its residuals come whole.
    """
    try:
        spread = jax.tree.broadcast(given, shapes, is_leaf=lambda node: node is None)
    except (TypeError, ValueError):
        raise ValueError(
            f'{label} must be a variance or "{LEARN}", or have one of those for each array of the '
            f"residuals, whose shapes are {jax.tree.map(lambda array: array.shape, shapes)}."
        ) from None
    values = jax.tree.leaves(spread, is_leaf=lambda node: node is None)
    variances: list[Any] = []
    by_row: list[Any] = []
    for (path, array), value in zip(jax.tree.leaves_with_path(shapes), values, strict=True):
        name = label + jax.tree_util.keystr(path)
        variance = _positive(name, 1 if _is_learned(value) else value, dtype)
        if variance.ndim:
            variances.append(np.ones((), dtype))
            by_row.append(_for_each_residual(name, variance, array.shape, n))
        else:
            variances.append(variance)
            by_row.append(None)
    xp: Any = jnp if any(isinstance(variance, Array) for variance in variances) else np
    return Noise(xp.stack(variances), tuple(by_row), tuple(map(_is_learned, values)))


def _is_learned(value: Any) -> bool:
    return isinstance(value, str) and value == LEARN


def _positive(name: str, value: Any, dtype: np.dtype) -> Any:
    if value is None or isinstance(value, str | bool):
        raise ValueError(f'{name} must be a variance or "{LEARN}", not {value!r}.')
    variance = checks.as_numbers(name, value).astype(dtype)
    if isinstance(variance, np.ndarray):
        is_bad = ~(np.isfinite(variance) & (variance > 0))
        if is_bad.any():
            place = f" at {np.argwhere(is_bad)[0].tolist()}" if variance.ndim else ""
            raise ValueError(
                f"{name} holds {variance[is_bad][0]}{place}, but a variance must be positive and "
                "finite. To fix a parameter, give it equal bounds."
            )
    return variance


def _for_each_residual(name: str, variance: Any, of_a_row: tuple[int, ...], n: int | None) -> Any:
    """Broadcasts variances to (n, ...), along the first axes or the last, whichever they fit."""
    shape = of_a_row if n is None else (n, *of_a_row)
    ones = (1,) * (len(shape) - variance.ndim)
    fitting = {
        aligned
        for aligned in (variance.shape + ones, ones + variance.shape)
        if len(aligned) == len(shape)
        and all(size in (1, wanted) for size, wanted in zip(aligned, shape, strict=True))
    }
    if len(fitting) != 1:
        fault = "may go by row or by column" if fitting else "does not fit them"
        raise ValueError(
            f"The residuals have the shape {shape}, and {name} of shape {variance.shape} {fault}. "
            "Give it their shape."
        )
    xp: Any = jnp if isinstance(variance, Array) else np
    return xp.broadcast_to(variance.reshape(fitting.pop()), (n or 1, *of_a_row))
