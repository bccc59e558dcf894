"""MATLAB's .mat files, by SciPy."""

import io
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import scipy.io

from jbrnn.tables import limits
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import text, workspaces
from jbrnn.tables.messages import blaming
from jbrnn.tables.table import Table

_KIND = "a file of MATLAB's"


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    content = text.content(path, is_text=False)
    if content.startswith(b"MATLAB 7.3"):
        raise ValueError(
            f"{path} is in MATLAB's version 7.3, which is not read. Save it with save -v7."
        )
    has_classes = b"MCOS" in content[:4096]  # SciPy cannot list those.
    with blaming(path, _KIND):
        listing = [] if has_classes else scipy.io.whosmat(io.BytesIO(content))
    limits.require_room(path, sum(np.prod(shape, dtype=float) for _, shape, _ in listing))
    with blaming(path, _KIND), warnings.catch_warnings(action="ignore"):
        variables = scipy.io.loadmat(io.BytesIO(content), simplify_cells=True)
    named = {name: value for name, value in variables.items() if not name.startswith("__")}
    objects = {name: _with_gaps(values) for name, values in workspaces.objects(named).items()}
    chosen = workspaces.chosen(path, objects, dialect, expected, by_columns=True)
    return workspaces.table(path, objects, chosen, dialect, by_columns=True)


def _with_gaps(values: Any) -> Any:
    """Returns a cell array's series or frame with a gap for each empty cell, [] or ''."""
    if np.asarray(values).dtype != object:
        return values
    return values.map(lambda cell: None if isinstance(cell, np.ndarray) and not cell.size else cell)
