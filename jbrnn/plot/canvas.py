"""What the pictures share: axes, names, and rows on the host."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from jbrnn.core import checks
from jbrnn.core.checks import Data, Names
from jbrnn.posterior import members
from jbrnn.posterior.model import Model

_MOST_DOTS = 100_000  # More would only be slower to draw.
_MOST_TICKS = 20
_LONGEST_LABEL = 32


def axes(ax: Axes | None, **shape: Any) -> Any:
    """Returns the user's axes, or else those of a new figure, which `shape` describes."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Late, because importing it picks a backend.

    return pyplot.subplots(layout="constrained", **shape)[1]


@contextlib.contextmanager
def using(model: Model) -> Iterator[None]:
    """Checks a model, and turns x64 on while a float64 one is drawn."""
    with checks.holding(getattr(model, "dtype", None)):
        members.count(model)
        yield


def text(label: object) -> str:
    """Returns a user's label, short enough to show and safe from being read as mathematics."""
    shown = "".join(letter if letter.isprintable() else " " for letter in str(label))
    if len(shown) > _LONGEST_LABEL:
        shown = f"{shown[: _LONGEST_LABEL - 3]}..."
    return shown.replace("$", r"\$")


def name(names: Names, column: int) -> str:
    """Returns a column's label, or its number if the columns have no names."""
    if names:
        return text(names[column])
    return f"column {column}"


def titled(label: str | None, score: str) -> str:
    """Returns a score, after any name of the rows that it is for."""
    if label:
        return f"{text(label)}: {score}"
    return score


def ticks(count: int, most: int = _MOST_TICKS) -> range:
    """Returns which of so many things get a label along an axis, at even steps."""
    return range(0, count, math.ceil(count / most))


def column(names: Names, count: int, given: int | str, argument: str = "along") -> int:
    """Returns the position of the column that an argument names or numbers."""
    if names and given in names:
        return names.index(str(given))
    if isinstance(given, numbers.Integral) and -count <= int(given) < count:
        return int(given) % count
    raise ValueError(f"{argument} must name or number one of {count} columns, not be {given!r}.")


def two_columns(names: Names, count: int, given: Any) -> tuple[int, int]:
    """Returns the positions of the two columns that `along` names or numbers."""
    if isinstance(given, tuple | list):
        positions = [column(names, count, each) for each in given]
        if len(positions) == 2 and positions[0] != positions[1]:
            return positions[0], positions[1]
    raise ValueError(f"along must be two different columns, not {given!r}.")


def rows(x: Data, count: int, names: Names, is_counted: np.ndarray | None = None) -> np.ndarray:
    """Returns x as a checked array, (n, count), with named columns in the order of the fit.

    If x has as many rows as `is_counted`, those that are not counted may hold anything.
    """
    values = np.asarray(checks.as_numbers("x", checks.in_order("x", x, names, count)), float)
    if values.ndim == 1:
        values = values[:, None]
    if values.shape[1:] != (count,) or not len(values):
        raise ValueError(f"x must have shape (n, {count}) and some rows, not {values.shape}.")
    if is_counted is not None and len(is_counted) != len(values):
        is_counted = None
    checks.check_finite("x", values, names, "Drop the row, or fill it in.", is_counted)
    return values


def inputs(model: Model, x: Data) -> np.ndarray:
    """Returns `rows` for a model."""
    return rows(x, model.x_scaling.scale.shape[-1], model.columns)


def targets(model: Model, y: Data, n: int) -> np.ndarray:
    """Returns y as an array, (n, outputs), with classes as their numbers and NaN for gaps."""
    classes = model.layout.classes
    if classes is None:
        values = np.asarray(checks.as_numbers("y", model.layout.in_order(y)), float)
    else:
        codes = np.asarray(classes.encode(y, gaps=True))
        values = np.where(codes < 0, np.nan, codes)
    outputs = model.targets
    if values.size != n * outputs:
        raise ValueError(f"y must have {n} rows of {outputs}, as x has, not shape {values.shape}.")
    return values.reshape(n, outputs)


def output(model: Model, given: int | str) -> tuple[int, str]:
    """Returns the position and the label of the output that is named or numbered."""
    names = model.layout.outputs
    index = column(names, model.targets, given, "output")
    if names:
        return index, text(names[index])
    if model.targets == 1:
        return index, "y"
    return index, f"y[{index}]"


def dots(
    ax: Axes, x: np.ndarray, y: np.ndarray, colours: np.ndarray | None = None, **style: Any
) -> Any:
    """Draws a scatter plot in a random order, with dots that shrink as they grow in number."""
    shown = np.random.default_rng(0).permutation(len(x))[:_MOST_DOTS]
    if colours is not None:
        colours = colours[shown]
    size = np.clip(18_000 / max(len(shown), 1), 1.5, 18)
    defaults = {"s": size, "linewidths": 0, "rasterized": len(shown) > 5000}
    return ax.scatter(x[shown], y[shown], c=colours, **(defaults | style))


def by_number(count: int) -> dict[str, Any]:
    """Returns the style that gives each number below `count` a colour, for things in no order.

    The colours are those that lines get, as far as they last.
    """
    if count <= 10:
        colours = matplotlib.colormaps["tab10"](np.arange(count))
    else:
        colours = matplotlib.colormaps["turbo"](np.linspace(0, 1, count))
    return {"cmap": ListedColormap(colours), "vmin": -0.5, "vmax": count - 0.5}
