"""NumPy's files of one array."""

import dataclasses
import io
import os
from collections.abc import Collection

import numpy as np

from jbrnn.tables import limits
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import columns, grid, text
from jbrnn.tables.messages import blaming
from jbrnn.tables.table import Table


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    unpacked = None
    if text.is_packed(path):
        unpacked = io.BytesIO(text.content(path, is_text=False))
    with blaming(path, "a .npy file of numbers or text"):
        if unpacked:
            array = np.lib.format.read_array(unpacked)
        else:
            array = np.lib.format.open_memmap(path, "r")
    if array.ndim not in (1, 2) or array.dtype.kind not in "biufU":
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}, not rows of numbers or text."
        )
    limits.require_room(path, array.size, os.path.getsize(path))
    if array.ndim == 1:
        array = array[:, None]
    if array.dtype.kind != "U":
        return columns.of_numbers(path, np.array(array, float, order="C"), dialect)
    rows = grid.Rows(list(enumerate(array.tolist(), 1)))
    return grid.table(path, rows, dataclasses.replace(dialect, header=False), (), "row")
