"""The fitted function along one input or two, with the others at their medians."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jbrnn.brnn import predictive
from jbrnn.core.checks import Data
from jbrnn.likelihoods.counts import Counts
from jbrnn.plot import canvas
from jbrnn.posterior import prediction
from jbrnn.posterior.model import Model

_MOST_IN_A_LEGEND = 12  # Classes.
_AT_MEDIANS = "other inputs at their medians"


def curve(
    model: Model,
    x: Data,
    y: Data | None = None,
    *,
    along: int | str = 0,
    output: int | str = 0,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draws the prediction and its band for a new y, or each class's probability, over x's range.

    With several inputs, the dots for y are the curve plus each row's residual.

    Args:
        model, x, y: One fit's result, and rows for it: (n, p), and (n,) or (n, outputs).
        along, output: The input and the column of y, by position or name.
        level: The band's probability.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    with canvas.using(model):
        x = canvas.inputs(model, x)
        index, name = canvas.output(model, output)
        j = canvas.column(model.columns, x.shape[1], along)
        truth = _observed(model, y, len(x), index)
        grid = np.linspace(x[:, j].min(), x[:, j].max(), 200)
        on_grid = predictive(model, _at_medians(x, {j: grid}))
        ax = canvas.axes(ax)
        if model.classes:
            lines = ax.plot(grid, on_grid.probs)
            if truth is not None and x.shape[1] == 1:
                _rug(ax, x[:, j], truth, lines)
            labels = [canvas.text(label) for label in model.classes]
            ax.legend(lines[:_MOST_IN_A_LEGEND], labels[:_MOST_IN_A_LEGEND])
            ax.set_ylabel("probability")
        else:
            mean = _of_output(on_grid.mean, index)
            lower, upper = (_of_output(end, index) for end in on_grid.interval(level))
            band_label = f"{100 * level:g}% interval"
            ax.fill_between(grid, lower, upper, alpha=0.2, linewidth=0, label=band_label)
            ax.plot(grid, mean, label="prediction")
            if truth is not None:
                on_curve = np.interp(x[:, j], grid, mean)
                heights, label = _partial_residuals(model, x, truth, on_curve, index)
                canvas.dots(ax, x[:, j], heights, color="0.25", alpha=0.6, label=label)
            ax.legend()
            ax.set_ylabel(name)
    ax.set_xlabel(canvas.name(model.columns, j))
    if x.shape[1] > 1:
        ax.set_title(_AT_MEDIANS, fontsize="medium")
    return ax


def _rug(ax: Axes, positions: np.ndarray, classes: np.ndarray, lines: list[Any]) -> None:
    """Marks each row under the curves, in the colour of its class's line."""
    for code, line in enumerate(lines):
        of_class = positions[classes == code]
        ax.plot(of_class, np.full_like(of_class, -0.03), "|", color=line.get_color())


def _partial_residuals(
    model: Model, x: np.ndarray, truth: np.ndarray, on_curve: np.ndarray, output: int
) -> tuple[np.ndarray, str]:
    """Returns where each row's y would lie with its other inputs at their medians, and a label."""
    if x.shape[1] == 1:
        return truth, "observed"
    fitted = _of_output(prediction.predict(model, x), output)
    if isinstance(model.likelihood, Counts):
        return on_curve * truth / fitted, "curve x observed / predicted"
    return on_curve + truth - fitted, "curve + residual"


def surface(
    model: Model,
    x: Data,
    y: Data | None = None,
    *,
    along: tuple[int | str, int | str] = (0, 1),
    output: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draws contours of the prediction, or the most probable class, with the rows as dots.

    Args:
        model, x, y: One fit's result, and rows for it: (n, p), and (n,) or (n, outputs).
        along, output: The two inputs and the column of y, by position or name.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    with canvas.using(model):
        x = canvas.inputs(model, x)
        index, name = canvas.output(model, output)
        i, j = canvas.two_columns(model.columns, x.shape[1], along)
        truth = _observed(model, y, len(x), index)
        side = 50
        if model.classes and x.shape[1] < 100:  # The borders between classes show a coarse grid.
            side = 120
        across, up = np.meshgrid(_span(x[:, i], side), _span(x[:, j], side))
        on_grid = predictive(model, _at_medians(x, {i: across.ravel(), j: up.ravel()}))
        mean = np.array(on_grid.mean).reshape(side, side, -1)
    ax = canvas.axes(ax)
    if model.classes:
        colours = canvas.by_number(len(model.classes))
        regions = ax.pcolormesh(
            across, up, mean.argmax(axis=2), alpha=0.35, rasterized=True, **colours
        )
        ticks = canvas.ticks(len(model.classes))
        labels = [canvas.text(model.classes[code]) for code in ticks]
        ax.figure.colorbar(regions, ax=ax).set_ticks(ticks, labels=labels)
    else:
        contours = ax.contourf(across, up, mean[:, :, index], 20)
        colours = {"cmap": contours.cmap, "norm": contours.norm}
        ax.figure.colorbar(contours, ax=ax, label=f"predicted {name}")
    if truth is None:
        colours = {"color": "0.2"}
    canvas.dots(ax, x[:, i], x[:, j], truth, edgecolors="white", linewidths=0.4, **colours)
    ax.set(xlabel=canvas.name(model.columns, i), ylabel=canvas.name(model.columns, j))
    if x.shape[1] > 2:
        ax.set_title(_AT_MEDIANS, fontsize="medium")
    return ax


def _observed(model: Model, y: Data | None, n: int, output: int) -> np.ndarray | None:
    """Returns one column of any y, (n,)."""
    if y is None:
        return None
    return canvas.targets(model, y, n)[:, output]


def _at_medians(x: np.ndarray, varied: dict[int, np.ndarray]) -> np.ndarray:
    """Returns rows with these values in some columns, and the medians of x in the others.

    Columns of two values come from one typical row instead, so that a category's indicators agree.
    """
    center = np.median(x, axis=0)
    is_indicator = np.all((x == x.min(axis=0)) | (x == x.max(axis=0)), axis=0)
    indicators = x[:, is_indicator]
    distances = np.sum((indicators - indicators.mean(axis=0)) ** 2, axis=1)
    center[is_indicator] = indicators[distances.argmin()]
    values = np.column_stack(list(varied.values()))
    rows = np.tile(center, (len(values), 1))
    rows[:, list(varied)] = values
    return rows


def _span(values: np.ndarray, count: int) -> np.ndarray:
    """Returns evenly spaced numbers over a little more than the values' range."""
    margin = 0.02 * np.ptp(values) or 0.5
    return np.linspace(values.min() - margin, values.max() + margin, count)


def _of_output(values: Data, output: int) -> np.ndarray:
    return np.array(values).reshape(len(values), -1)[:, output]
