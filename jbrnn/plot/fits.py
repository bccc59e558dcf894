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


def history(model: Model, *, ax: Sequence[Axes] | None = None) -> Any:
    """The training error, the log evidence and gamma by epoch, on three axes. A line a member.

    Args:
        model: One fit's result.
        ax: Three axes to draw on. The default is a new figure.

    Returns:
        The three axes.
    """
    with canvas.using(model):
        m = members.stacked(jax.device_get(model))
    if ax is not None and np.shape(np.array(ax, object)) != (3,):
        raise ValueError("history draws three panels, so ax must hold three axes.")
    panels = canvas.axes(None, ncols=3, figsize=(11, 3.2)) if ax is None else ax
    error = "root of half the Brier score" if m.classes else "training RMSE"
    series = m.history.rmse, m.history.log_evidence, m.history.gamma
    labels = error, "log evidence", "effective parameters"
    for panel, values, label in zip(panels, series, labels, strict=True):
        for own, epochs in zip(values, m.epochs, strict=True):
            own = own[:epochs]
            panel.set_prop_cycle(None)
            panel.plot(np.arange(1, len(own) + 1), own, lw=1.5 if len(values) == 1 else 0.9)
        panel.set(xlabel="epoch", ylabel=label)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5]))
    if (errors := m.history.rmse[m.history.rmse > 0]).size and errors.max() > 20 * errors.min():
        panels[0].set_yscale("log")
    if m.layout.outputs and len(m.layout.outputs) <= 10:
        named = [canvas.text(name) for name in m.layout.outputs]
        panels[0].legend(panels[0].lines[: len(named)], named)
    return panels


def observed(
    model: Model,
    x: Data,
    y: Data,
    *,
    output: int | str = 0,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Predicted against observed, or for classes a table of counts. Rows without y are left out.

    To show training and test rows together, call it twice on one `ax` with a `label` each.

    Args:
        model, x, y: One fit's result, and rows for it: (n, p), and (n,) or (n, outputs).
        output: Which column of y, by position or name.
        label: The rows' name in the legend.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.
    """
    with canvas.using(model):
        (index, name), x = canvas.output(model, output), canvas.inputs(model, x)
        truth, p = canvas.targets(model, y, len(x))[:, index], predictive(model, x)
        mean = np.array(p.mean).reshape(len(x), -1)
    if model.classes:
        return counts(canvas.axes(ax), truth, mean.argmax(axis=1), model.classes, label)
    return pairs(canvas.axes(ax), truth, mean[:, index], name, label)


def pairs(ax: Axes, truth: np.ndarray, guess: np.ndarray, name: str, label: str | None) -> Axes:
    truth, guess = (a[~np.isnan(truth)] for a in (truth, guess))
    if not len(truth):
        raise ValueError("y has no values to show.")
    error = f"RMSE {np.sqrt(np.mean((truth - guess) ** 2)):.3g}"
    if not ax.collections:
        ax.axline((truth.mean(), truth.mean()), slope=1, color="0.6", lw=1, zorder=0)
    canvas.dots(
        ax, truth, guess, alpha=0.7, label=f"{canvas.text(label)}: {error}" if label else error
    )
    ax.set(xlabel=f"observed {name}", ylabel=f"predicted {name}")
    ax.set_aspect("equal", "datalim")
    ax.legend(loc="upper left")
    return ax


def counts(
    ax: Axes, truth: np.ndarray, guess: np.ndarray, classes: Sequence[Any], label: str | None
) -> Axes:
    k, known = len(classes), ~np.isnan(truth)
    table = np.bincount(guess[known] * k + truth[known].astype(int), minlength=k * k).reshape(k, k)
    ax.imshow(table, cmap="Blues", origin="lower", vmin=0)
    for (row, column), count in np.ndenumerate(table if k <= 12 else table[:0]):
        shade = "white" if count > table.max() / 2 else "black"
        ax.text(column, row, str(count), ha="center", va="center", color=shade)
    shown = range(0, k, -(-k // 20))
    names = [canvas.text(classes[i]) for i in shown]
    ax.set_xticks(shown, names, rotation=0 if sum(map(len, names)) < 36 else 90)
    ax.set_yticks(shown, names)
    right = f"{np.trace(table) / max(table.sum(), 1):.1%} right"
    title = f"{canvas.text(label)}: {right}" if label else right
    ax.set(xlabel="observed", ylabel="predicted", title=title)
    return ax


def relevance(
    model: Model, x: Data | None = None, *, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Bars for the `top` inputs along which the output is steepest, in scaled units.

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
    first = np.argsort(-scores, kind="stable")[:top]
    ax.barh(-np.arange(len(first)), scores[first])
    ax.set_yticks(-np.arange(len(first)), [canvas.name(names, i) for i in first])
    ax.set_ylim(0.4 - max(len(first), 6), 0.6)  # Few bars stay slim.
    ax.set_xlabel("relevance" + f" (top {top} of {len(scores):,})" * (len(scores) > top))
    return ax


def steepness(model: Model, x: Data | None) -> np.ndarray:
    with canvas.using(model):
        if x is None and model.relevance is None:
            raise ValueError('Pass x, or fit with prior="input", which measures the relevance.')
        found = model.relevance if x is None else _slopes(model, canvas.inputs(model, x))
        return np.atleast_2d(np.array(found)).mean(axis=0)


@compiling.program()
def _slopes(model: Model, x: jax.Array) -> jax.Array:
    def of(member: Model) -> jax.Array:
        scaled = outputs.scaled(member, x)
        ones = jax.numpy.ones_like(scaled[:, 0])
        return diagnostics.relevance(member, Rows(scaled, ones, ones))

    return members.each(of, model)
