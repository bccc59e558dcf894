"""The fitted function along one input or two, with the others at their medians."""

import numpy as np
from matplotlib.axes import Axes

from jbrnn.brnn import predictive
from jbrnn.core.checks import Data
from jbrnn.likelihoods.counts import Counts
from jbrnn.plot import canvas
from jbrnn.posterior import prediction
from jbrnn.posterior.model import Model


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
    """The prediction and its band for a new y, or each class's probability, over x's range.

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
        x, (index, name) = canvas.inputs(model, x), canvas.output(model, output)
        j = canvas.column(model.columns, x.shape[1], along)
        truth = None if y is None else canvas.targets(model, y, len(x))[:, index]
        grid = np.linspace(x[:, j].min(), x[:, j].max(), 200)
        p, ax = predictive(model, _at_medians(x, {j: grid})), canvas.axes(ax)
        if model.classes:
            lines, labels = ax.plot(grid, p.probs), list(map(canvas.text, model.classes))
            for code, line in enumerate(lines if truth is not None and x.shape[1] == 1 else ()):
                own = x[truth == code, j]
                ax.plot(own, np.full_like(own, -0.03), "|", color=line.get_color())
            ax.legend(lines[:12], labels[:12])
        else:
            mean, low, high = (_of(a, index) for a in (p.mean, *p.interval(level)))
            ax.fill_between(grid, low, high, alpha=0.2, lw=0, label=f"{100 * level:g}% interval")
            ax.plot(grid, mean, label="prediction")
            if truth is not None:
                fitted = _of(prediction.predict(model, x), index)
                curve_at = np.interp(x[:, j], grid, mean)
                label, heights = "curve + residual", curve_at + truth - fitted
                if x.shape[1] == 1:
                    label, heights = "observed", truth
                elif isinstance(model.likelihood, Counts):
                    label, heights = "curve x observed / predicted", curve_at * truth / fitted
                canvas.dots(ax, x[:, j], heights, color="0.25", alpha=0.6, label=label)
            ax.legend()
    ax.set(xlabel=canvas.name(model.columns, j), ylabel="probability" if model.classes else name)
    ax.set_title("other inputs at their medians" * (x.shape[1] > 1), fontsize="medium")
    return ax


def surface(
    model: Model,
    x: Data,
    y: Data | None = None,
    *,
    along: tuple[int | str, int | str] = (0, 1),
    output: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Contours of the prediction, or the most probable class, with the rows as dots.

    Args:
        model, x, y: One fit's result, and rows for it: (n, p), and (n,) or (n, outputs).
        along, output: The two inputs and the column of y, by position or name.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    with canvas.using(model):
        x, (index, name) = canvas.inputs(model, x), canvas.output(model, output)
        i, j = canvas.two_columns(model.columns, x.shape[1], along)
        truth = None if y is None else canvas.targets(model, y, len(x))[:, index]
        side = 120 if model.classes and x.shape[1] < 100 else 50
        a, b = np.meshgrid(*(_span(x[:, column], side) for column in (i, j)))
        p = predictive(model, _at_medians(x, {i: a.ravel(), j: b.ravel()}))
        mean, ax = np.array(p.mean).reshape(side, side, -1), canvas.axes(ax)
    if model.classes:
        k = len(model.classes)
        colours = {"cmap": canvas.distinct(k), "vmin": -0.5, "vmax": k - 0.5}
        drawn = ax.pcolormesh(a, b, mean.argmax(axis=2), alpha=0.35, rasterized=True, **colours)
        bar = ax.figure.colorbar(drawn, ax=ax)
        shown = range(0, k, -(-k // 20))
        bar.set_ticks(shown, labels=[canvas.text(model.classes[code]) for code in shown])
    else:
        filled = ax.contourf(a, b, mean[:, :, index], 20)
        colours = {"cmap": filled.cmap, "norm": filled.norm}
        ax.figure.colorbar(filled, ax=ax, label=f"predicted {name}")
    style = {"color": "0.2"} if truth is None else colours
    canvas.dots(ax, x[:, i], x[:, j], truth, edgecolors="white", linewidths=0.4, **style)
    ax.set(xlabel=canvas.name(model.columns, i), ylabel=canvas.name(model.columns, j))
    ax.set_title("other inputs at their medians" * (x.shape[1] > 2), fontsize="medium")
    return ax


def _at_medians(x: np.ndarray, varied: dict[int, np.ndarray]) -> np.ndarray:
    """Columns of two values come from one typical row, so that a category's indicators agree."""
    center, flags = np.median(x, axis=0), canvas.two_valued(x)
    own = x[:, flags]
    center[flags] = own[np.sum((own - own.mean(axis=0)) ** 2, axis=1).argmin()]
    rows = np.tile(center, (len(next(iter(varied.values()))), 1))
    rows[:, list(varied)] = np.column_stack(list(varied.values()))
    return rows


def _span(values: np.ndarray, count: int) -> np.ndarray:
    margin = 0.02 * np.ptp(values) or 0.5
    return np.linspace(values.min() - margin, values.max() + margin, count)


def _of(values: Data, output: int) -> np.ndarray:
    return np.array(values).reshape(len(values), -1)[:, output]
