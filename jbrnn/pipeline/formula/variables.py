"""A formula's variables on the rows of a data frame."""

import dataclasses
import difflib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulae import expr

from jbrnn.pipeline.formula import levels, syntax
from jbrnn.pipeline.formula.syntax import Variable
from jbrnn.tables.messages import listed

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}
_SHARE_OF_NUMBERS = 0.9  # Text that is numbers in so many of its levels is no factor.
_FEWEST_NUMBERS = 12


def as_frame(data: Any, name: str) -> pd.DataFrame:
    """Returns a pandas frame for one of pandas, Polars or Arrow, or for a dict of columns."""
    if isinstance(data, Mapping):
        data = pd.DataFrame(dict(data))
    elif hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if not isinstance(data, pd.DataFrame):
        raise ValueError(
            f"{name} must be a data frame or a dict of columns, not a {type(data).__name__}. "
            "jbrnn.tables.read makes one from a file."
        )
    return data


def only(frame: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    """Returns these columns, with empty text as gaps. It refuses one that is not there."""
    titles = list(map(str, frame.columns))
    chosen = {}
    for name in dict.fromkeys(columns):
        if name not in titles:
            raise ValueError(f"The data {lack_of(name, titles)}")
        if titles.count(name) > 1:
            raise ValueError(f"The data has several columns named {name!r}. Rename them.")
        column = frame.iloc[:, titles.index(name)].infer_objects().reset_index(drop=True)
        if not _holds_numbers(column) and column.dtype.kind != "b":
            column = column.mask(column.isin([""]))
        chosen[name] = column
    return pd.DataFrame(chosen, index=pd.RangeIndex(len(frame)), copy=False)


def lack_of(name: str, titles: Sequence[str]) -> str:
    """Says that a table has no such column, and which it has."""
    near = difflib.get_close_matches(name, titles, 1)
    if near:
        hint = f"Did you mean {near[0]!r}?"
    else:
        hint = f"It has {listed(titles, 12)}."
    return f"has no column {name!r}. {hint}"


def is_factor(variable: Variable, frame: pd.DataFrame) -> bool:
    """Returns whether a predictor has levels: by factor(), or as text, categories or booleans."""
    if syntax.function_of(variable.node) in syntax.FACTORS:
        return True
    name = syntax.column_of(variable.node)
    if name is None or variable.degree or _holds_numbers(frame[name]):
        return False
    if not isinstance(frame[name].dtype, pd.CategoricalDtype):
        _refuse_numbers_as_text(name, frame[name])
    return True


@dataclasses.dataclass
class Variables:
    """What the training rows have shown of the variables, each by its name.

    Attributes:
        levels: Those of each variable that is a factor or a grouping.
        constants: What scale and poly have learned, by the text of their argument.
    """

    levels: dict[str, pd.Index] = dataclasses.field(default_factory=dict)
    constants: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def values(self, variable: Variable, frame: pd.DataFrame) -> pd.Series:
        """Returns a variable as a factor takes it."""
        node = variable.node
        if syntax.function_of(node) in syntax.FACTORS:
            node = node.args[0]
        name = syntax.column_of(node)
        if name is not None:
            return frame[name]
        return pd.Series(self.numbers(dataclasses.replace(variable, node=node), frame))

    def codes(self, variable: Variable, frame: pd.DataFrame) -> np.ndarray:
        """Returns each row's level. The first rows that it is asked about decide the levels."""
        values = self.values(variable, frame)
        if variable.name in self.levels:
            return levels.codes_among(self.levels[variable.name], values)
        codes, self.levels[variable.name] = levels.coded(values)
        return codes

    def numbers(self, variable: Variable, frame: pd.DataFrame) -> np.ndarray:
        """Returns a variable's numbers. Only a gap in one of its columns may leave one NaN."""
        with np.errstate(all="ignore"):
            values = self._evaluated(variable.node, frame, variable.name)
            if variable.degree:
                values = self._polynomial(values, variable)
        is_wrong = ~np.isfinite(values)
        if is_wrong.any():
            is_wrong &= frame[variable.columns].notna().all(axis=1).to_numpy()
        if is_wrong.any():
            row = frame.index[int(is_wrong.argmax())]
            cells = " and ".join(f"{name} is {frame[name][row]}" for name in variable.columns)
            raise ValueError(f"{variable.name} is not finite in row {row + 1}, where {cells}.")
        return values

    def _evaluated(self, node: Any, frame: pd.DataFrame, place: str) -> Any:
        """Returns an expression's numbers. `place` tells it from the formula's others."""
        name = syntax.column_of(node)
        if name is not None:
            return _numbers_in(name, frame[name])
        if isinstance(node, expr.Literal):
            return np.float64(node.value)
        if isinstance(node, expr.Grouping):
            return self._evaluated(node.expression, frame, place)
        if isinstance(node, expr.Unary):
            return _ARITHMETIC[node.operator.lexeme](0, self._evaluated(node.right, frame, place))
        if isinstance(node, expr.Binary):
            return self._of_operator(node, frame, place)
        function = syntax.function_of(node)
        values = self._evaluated(node.args[0], frame, f"{place}()")
        if function in syntax.FACTORS:
            raise ValueError(f"{function}() gives levels, which cannot be calculated with.")
        if function == "scale":
            mean, deviation = self.constants.setdefault(place, [values.mean(), values.std(ddof=1)])
            return (values - mean) / deviation
        return values if function == "I" else getattr(np, str(function))(values)

    def _of_operator(self, node: Any, frame: pd.DataFrame, place: str) -> Any:
        """The parser reads -a^b as (-a)^b and a^b^c from the left, where R does neither."""
        symbol = node.operator.lexeme
        if symbol == "**" and isinstance(node.left, expr.Unary):
            power = expr.Binary(node.left.right, node.operator, node.right)
            return self._evaluated(expr.Unary(node.left.operator, power), frame, place)
        if symbol == "**" and isinstance(node.left, expr.Binary):
            raise ValueError(f"{place} has a power of a power. Put brackets round one of them.")
        left = self._evaluated(node.left, frame, f"{place}<")
        return _ARITHMETIC[symbol](left, self._evaluated(node.right, frame, f"{place}>"))

    def _polynomial(self, x: np.ndarray, variable: Variable) -> np.ndarray:
        """Returns the polynomial of unit length that is orthogonal to those of lower degrees."""
        if variable.name not in self.constants and len(np.unique(x)) <= variable.degree:
            raise ValueError(f"{variable.name} needs more different values than its degree.")
        earlier = np.zeros_like(x)
        latest = np.ones_like(x)
        length = 0.0
        for degree in range(variable.degree + 1):
            squares = latest @ latest
            learned = [squares, x @ latest**2 / squares]
            squares, center = self.constants.setdefault(f"{variable.name} {degree}", learned)
            if degree < variable.degree:
                ratio = squares / length if degree else 0
                earlier, latest = latest, (x - center) * latest - ratio * earlier
            length = squares
        self.constants[variable.name] = []
        return latest / np.sqrt(length)


def _holds_numbers(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return column.dtype.kind in "iufmM" or bool(column.isna().all())


def _numbers_in(name: str, column: pd.Series) -> np.ndarray:
    """Returns a column as numbers. Dates and durations are in days."""
    if column.dtype.kind == "M":
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if column.dtype.kind in "iufb":
        return column.to_numpy(float, na_value=np.nan)
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    is_word = (numbers.isna() & column.notna()).to_numpy()
    if is_word.any():
        row = int(is_word.argmax())
        raise ValueError(
            f"Column {name!r} has {column.iloc[row]!r} in row {column.index[row] + 1}, where the "
            "formula needs a number. Correct or empty it."
        )
    return numbers.to_numpy(float, na_value=np.nan)


def _refuse_numbers_as_text(name: str, column: pd.Series) -> None:
    """A stray word among measurements would give every measurement an effect of its own."""
    distinct = pd.Series(column.dropna().unique(), dtype=object)
    numbers = pd.to_numeric(distinct, errors="coerce")
    words = distinct[numbers.isna()]
    are_numbers = len(distinct) >= _FEWEST_NUMBERS and numbers.notna().mean() > _SHARE_OF_NUMBERS
    if are_numbers and (len(words) or (numbers % 1).any()):
        if len(words):
            among = f"has {listed(words, 3)} among numbers"
        else:
            among = "has numbers as text"
        raise ValueError(
            f"Column {name!r} {among}. Make it numbers, or for levels write factor({name})."
        )
