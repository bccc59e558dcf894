"""How the user's data was arranged, so that results can be arranged alike."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.checks import Data, Names
from jbrnn.core.labels import Labels


@dataclasses.dataclass(frozen=True)
class Layout:
    """The names and labels of the data. They stay outside the compiled programs.

    Attributes:
        columns: The names of x's columns.
        y_is_column: Whether a single target came as (n, 1).
        classes: The labels of y's classes.
        outputs: The names of y's columns, if it has several.
    """

    columns: Names = None
    y_is_column: bool = False
    classes: Labels | None = None
    outputs: Names = None

    def in_order(self, y: Data) -> Data:
        """Returns y with its columns in the order of the training data's."""
        if not self.outputs:
            return y
        return checks.in_order("y", y, self.outputs, len(self.outputs))

    def cells_in_order(self, cells: Any, y: Data) -> Any:
        """Returns an array that is like y, or None, with its columns as `in_order` has y's."""
        names = checks.column_names(y) or ()
        if cells is None or not self.outputs or not set(self.outputs) <= set(names):
            return cells
        return cells[:, np.array([names.index(name) for name in self.outputs])]

    def shaped_as_y(self, values: Array) -> Array:
        """Drops the outputs' axis of values (n, q, ...), if y had none."""
        if self.y_is_column or values.shape[1] > 1:
            return values
        return values[:, 0]
