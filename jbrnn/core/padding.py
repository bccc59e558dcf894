"""Host rows in few shapes, since every new shape is compiled anew.

A fit's rows are filled up with rows of weight 0, and new rows are taken a block at a time. A
table's features may be filled up with spare ones, which are always 0 and are known by their names.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jbrnn.core.checks import Data, Named, Names
from jbrnn.runtime import device

T = TypeVar("T")

_SPARE = re.compile(r"\(spare feature \d+\)$")


@dataclasses.dataclass(frozen=True)
class Padded(Named):
    """Inputs that have been filled up. A fit's defaults follow the `rows` that they had."""

    rows: int


def size(n: int, columns: int) -> int:
    """Returns up to 64 rows more than n, or a sixteenth. Small tables all share one size."""
    step = max(2 ** (n.bit_length() - 5), _power_of_two(2**18 // columns, 1, 64))
    return max(-(-n // step) * step, min(256, 2**13 // columns), 2)


def rounded_up(count: int, least_step: int = 8) -> int:
    """Returns a positive count up to a part in 32 larger, so that like ones share a compilation."""
    step = max(least_step, 2 ** max(int(count).bit_length() - 6, 0))
    return int(max(-(-count // step), 1) * step)


def padded(values: np.ndarray, n: int) -> np.ndarray:
    """Returns the values with their first row repeated until there are n."""
    extra = np.repeat(values[:1], n - len(values), axis=0)
    if not len(extra):
        return values
    return np.concatenate([values, extra])


def table(x: Named, weights: np.ndarray, fewest: int = 1) -> tuple[Padded, np.ndarray]:
    """Returns the rows and their weights, filled up. Fewer than `fewest` count as that many."""
    rows = max(len(x), fewest)
    n = size(rows, x.values.shape[1])
    return Padded(padded(x.values, n), x.columns, rows), np.pad(weights, (0, n - len(x)))


def rows_of(x: Data, length: int) -> int:
    """Returns how many rows x had before any filling up, if it has this length."""
    if isinstance(x, Padded):
        return x.rows
    return length


def spare_name(number: int) -> str:
    """Returns the name by which a spare feature is known."""
    return f"(spare feature {number})"


def real_inputs(names: Names, count: int) -> np.ndarray:
    """Returns the positions of those among `count` inputs that are not spare."""
    if names is None:
        return np.arange(count)
    return np.flatnonzero([not _SPARE.search(name) for name in names])


def in_blocks(function: Callable[[Any], T], rows: Any, width: int, *, at_once: int = 0) -> T:
    """Returns `function(rows)` as NumPy arrays, by one program for any number of rows.

    It maps a pytree of arrays by row to another, and works with `width` numbers for each row.

    Args:
        at_once: Up to so many rows share some work. Many rows then get one of two more programs.
    """
    n = len(jax.tree.leaves(rows)[0])
    block = _power_of_two(2**21 // width, 128, 4096)
    block = min(block * (1 if device.on_cpu() else 16), _power_of_two(2**27 // width, 1, 2**16))
    for larger in (at_once // 16, at_once):
        if 4 * n > larger:
            block = max(block, larger)

    def at(start: int) -> T:
        return function(jax.tree.map(lambda a: padded(a[start : start + block], block), rows))

    parts = jax.device_get([at(start) for start in range(0, max(n, 1), block)])
    return jax.tree.map(lambda *each: np.concatenate(each)[:n], *parts)


def _power_of_two(most: int, low: int, high: int) -> int:
    return 2 ** (min(max(most, low), high).bit_length() - 1)
