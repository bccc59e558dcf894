"""What the pictures share: axes, names, and rows on the host."""

import contextlib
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

MOST_DOTS = 100_000  # More would only be slower to draw.


def axes(ax: Axes | None, **shape: Any) -> Any:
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
    """A user's label, short enough to show and safe from being read as mathematics."""
    plain = "".join(c if c.isprintable() else " " for c in str(label))
    return (plain if len(plain) <= 32 else f"{plain[:29]}...").replace("$", r"\$")


def name(names: Names, column: int) -> str:
    return text(names[column]) if names else f"column {column}"


def column(names: Names, count: int, given: int | str, argument: str = "along") -> int:
    if names and given in names:
        return names.index(str(given))
    if isinstance(given, numbers.Integral) and -count <= int(given) < count:
        return int(given) % count
    raise ValueError(f"{argument} must name or number one of {count} columns, not be {given!r}.")


def two_columns(names: Names, count: int, given: Any) -> tuple[int, int]:
    chosen = [column(names, count, one) for one in given] if isinstance(given, tuple | list) else []
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise ValueError(f"along must be two different columns, not {given!r}.")
    return chosen[0], chosen[1]


def rows(x: Data, count: int, names: Names, counted: np.ndarray | None = None) -> np.ndarray:
    """(n, count), with named columns in the order of the fit.

    If x has as many rows as `counted`, those that are not counted may hold anything.
    """
    values = np.asarray(checks.as_numbers("x", checks.in_order("x", x, names, count)), float)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] != (count,) or not len(values):
        raise ValueError(f"x must have shape (n, {count}) and some rows, not {values.shape}.")
    counted = counted if counted is not None and len(counted) == len(values) else None
    checks.check_finite("x", values, names, "Drop the row, or fill it in.", counted)
    return values


def two_valued(x: np.ndarray) -> np.ndarray:
    return np.all((x == x.min(axis=0)) | (x == x.max(axis=0)), axis=0)


def inputs(model: Model, x: Data) -> np.ndarray:
    return rows(x, model.x_scaling.scale.shape[-1], model.columns)


def targets(model: Model, y: Data, n: int) -> np.ndarray:
    """(n, outputs), with classes as their numbers, and NaN where y is missing."""
    if (classes := model.layout.classes) is None:
        values = np.asarray(checks.as_numbers("y", model.layout.in_order(y)), float)
    else:
        codes = np.asarray(classes.encode(y, gaps=True))
        values = np.where(codes < 0, np.nan, codes)
    if values.size != n * (outputs := model.targets):
        raise ValueError(f"y must have {n} rows of {outputs}, as x has, not shape {values.shape}.")
    return values.reshape(n, outputs)


def output(model: Model, given: int | str) -> tuple[int, str]:
    """One of the outputs' position and name."""
    names, count = model.layout.outputs, model.targets
    index = column(names, count, given, "output")
    return index, text(names[index]) if names else "y" if count == 1 else f"y[{index}]"


def dots(ax: Axes, a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None, **style: Any) -> Any:
    """A scatter plot whose dots shrink as they grow in number."""
    shown = np.random.default_rng(0).permutation(len(a))[:MOST_DOTS]
    size = np.clip(18_000 / max(len(shown), 1), 1.5, 18)
    style = {"s": size, "linewidths": 0, "rasterized": len(shown) > 5000} | style
    return ax.scatter(a[shown], b[shown], c=None if c is None else c[shown], **style)


def distinct(count: int) -> ListedColormap:
    """Colours for things in no order: those that lines get, as far as they last."""
    palette = matplotlib.colormaps["tab10" if count <= 10 else "turbo"]
    return ListedColormap(palette(np.arange(count) if count <= 10 else np.linspace(0, 1, count)))
