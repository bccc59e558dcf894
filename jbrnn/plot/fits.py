"""How a fit went, how well it predicts, and which inputs it uses."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jbrnn.brnn import predictive
from jbrnn.core import checks, padding
from jbrnn.core.checks import Data
from jbrnn.core.rows import Rows
from jbrnn.plot import canvas
from jbrnn.posterior import diagnostics, members, outputs
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling

_MOST_IN_A_LEGEND = 10  # Outputs.
_MOST_WITH_NUMBERS = 12  # Classes whose table of counts has room for the numbers.


def history(model: Model, *, ax: Sequence[Axes] | None = None) -> Any:
    """Draws the training error, the log evidence and gamma by epoch, with a line for each member.

    Args:
        model: One fit's result.
        ax: Three axes to draw on. The default is a new figure.

    Returns:
        The three axes.
    """
    with canvas.using(model):
        stacked = members.stacked(jax.device_get(model))
    if ax is None:
        panels = canvas.axes(None, ncols=3, figsize=(11, 3.2))
    elif np.shape(np.array(ax, object)) == (3,):
        panels = ax
    else:
        raise ValueError("history draws three panels, so ax must hold three axes.")
    of_error, of_evidence, of_gamma = panels
    error_label = "training RMSE"
    if stacked.classes:
        error_label = "root of half the Brier score"
    _by_epoch(of_error, stacked.history.rmse, stacked.epochs, error_label)
    _by_epoch(of_evidence, stacked.history.log_evidence, stacked.epochs, "log evidence")
    _by_epoch(of_gamma, stacked.history.gamma, stacked.epochs, "effective parameters")

    errors = stacked.history.rmse[stacked.history.rmse > 0]
    if errors.size and errors.max() > 20 * errors.min():
        of_error.set_yscale("log")
    output_names = stacked.layout.outputs
    if output_names and len(output_names) <= _MOST_IN_A_LEGEND:
        labels = [canvas.text(name) for name in output_names]
        of_error.legend(of_error.lines[: len(labels)], labels)
    return panels


def _by_epoch(ax: Axes, by_member: Any, epochs: Any, label: str) -> None:
    """Draws each member's values up to its last epoch. An output has one colour in all members."""
    width = 1.5
    if len(by_member) > 1:
        width = 0.9
    for values, last in zip(by_member, epochs, strict=True):
        shown = values[:last]
        ax.set_prop_cycle(None)
        ax.plot(np.arange(1, len(shown) + 1), shown, linewidth=width)
    ax.set(xlabel="epoch", ylabel=label)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5]))


def observed(
    model: Model,
    x: Data,
    y: Data,
    *,
    output: int | str = 0,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws predicted against observed values, or for classes a table of counts.

    Rows without y are left out. To show training and test rows together, call it twice on one `ax`
    with a `label` each.

    Args:
        model, x, y: One fit's result, and rows for it: (n, p), and (n,) or (n, outputs).
        output: Which column of y, by position or name.
        label: The rows' name in the legend.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    with canvas.using(model):
        index, name = canvas.output(model, output)
        x = canvas.inputs(model, x)
        truth = canvas.targets(model, y, len(x))[:, index]
        mean = np.array(predictive(model, x).mean).reshape(len(x), -1)
    if model.classes:
        return counts(canvas.axes(ax), truth, mean.argmax(axis=1), model.classes, label)
    return pairs(canvas.axes(ax), truth, mean[:, index], name, label)


def pairs(ax: Axes, truth: np.ndarray, predicted: np.ndarray, name: str, label: str | None) -> Axes:
    """Draws predictions, (n,), against the values of the target `name`, with NaN for gaps."""
    is_known = ~np.isnan(truth)
    if not is_known.any():
        raise ValueError("y has no values to show.")
    truth = truth[is_known]
    predicted = predicted[is_known]
    if not ax.collections:
        ax.axline((truth.mean(), truth.mean()), slope=1, color="0.6", linewidth=1, zorder=0)
    rmse = np.sqrt(np.mean((truth - predicted) ** 2))
    canvas.dots(ax, truth, predicted, alpha=0.7, label=canvas.titled(label, f"RMSE {rmse:.3g}"))
    ax.set(xlabel=f"observed {name}", ylabel=f"predicted {name}")
    ax.set_aspect("equal", "datalim")
    ax.legend(loc="upper left")
    return ax


def counts(
    ax: Axes, truth: np.ndarray, predicted: np.ndarray, classes: Sequence[Any], label: str | None
) -> Axes:
    """Draws the confusion matrix, from the numbers of the true and the predicted classes, (n,)."""
    k = len(classes)
    is_known = ~np.isnan(truth)
    table = np.zeros((k, k), int)
    np.add.at(table, (predicted[is_known], truth[is_known].astype(int)), 1)
    ax.imshow(table, cmap="Blues", origin="lower", vmin=0)
    if k <= _MOST_WITH_NUMBERS:
        shades = np.where(table > table.max() / 2, "white", "black")
        for (row, column), count in np.ndenumerate(table):
            ax.text(column, row, str(count), ha="center", va="center", color=shades[row, column])

    ticks = canvas.ticks(k)
    names = [canvas.text(classes[i]) for i in ticks]
    ax.set_xticks(ticks, names)
    ax.set_yticks(ticks, names)
    if sum(map(len, names)) >= 36:
        ax.tick_params(axis="x", labelrotation=90)
    accuracy = np.trace(table) / max(table.sum(), 1)
    title = canvas.titled(label, f"{accuracy:.1%} right")
    ax.set(xlabel="observed", ylabel="predicted", title=title)
    return ax


def relevance(
    model: Model, x: Data | None = None, *, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Draws bars for the `top` inputs along which the output is steepest, in scaled units.

    The slopes are taken over the rows of x. A model with `prior="input"` has its own.

    Args:
        model, x: One fit's result, and rows for it, (n, p).
        top: How many inputs to show.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    top = checks.whole_number("top", top)
    scores = steepness(model, x)
    real = padding.real_inputs(model.columns, len(scores))
    names = model.columns and tuple(model.columns[j] for j in real)
    return bars(canvas.axes(ax), scores[real], names, top)


def bars(ax: Axes, scores: np.ndarray, names: checks.Names, top: int) -> Axes:
    """Draws the `top` highest of the inputs' scores, with the highest uppermost."""
    shown = np.argsort(-scores, kind="stable")[:top]
    heights = -np.arange(len(shown))
    ax.barh(heights, scores[shown])
    ax.set_yticks(heights, [canvas.name(names, i) for i in shown])
    ax.set_ylim(0.4 - max(len(shown), 6), 0.6)  # Few bars stay slim.
    label = "relevance"
    if len(scores) > top:
        label += f" (top {top} of {len(scores):,})"
    ax.set_xlabel(label)
    return ax


def steepness(model: Model, x: Data | None) -> np.ndarray:
    """Returns each input's relevance over these rows, or the model's own, averaged over members."""
    with canvas.using(model):
        if x is not None:
            by_member = _relevance_by_member(model, canvas.inputs(model, x))
        elif model.relevance is not None:
            by_member = model.relevance
        else:
            raise ValueError('Pass x, or fit with prior="input", which measures the relevance.')
        return np.atleast_2d(np.array(by_member)).mean(axis=0)


@compiling.program()
def _relevance_by_member(model: Model, x: jax.Array) -> jax.Array:
    def of_member(member: Model) -> jax.Array:
        scaled = outputs.scaled(member, x)
        ones = jax.numpy.ones_like(scaled[:, 0])
        return diagnostics.relevance(member, Rows(scaled, y=ones, weights=ones))

    return members.each(of_member, model)
