"""What `jbrnn demo` draws."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.base import BaseEstimator
from sklearn.metrics import root_mean_squared_error

from jbrnn.cli import piston
from jbrnn.sklearn import BRNNRegressor

_JBRNN = "#1565c0"
_BOOSTING = "#ef7c1a"
_FORMULA = "#222222"


def draw(
    model: BRNNRegressor,
    boosting: BaseEstimator,
    new_pistons: pd.DataFrame,
    measured: np.ndarray,
    importances: pd.DataFrame,
) -> Figure:
    """Returns three panels: the errors on new pistons, the fitted curves, and the importances."""
    figure = Figure((12, 3.9), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(4, 4, 3))
    _errors(left, model, boosting, new_pistons, measured)
    _curves(middle, model, boosting)
    _importances(right, importances)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def _errors(
    ax: Axes,
    model: BRNNRegressor,
    boosting: BaseEstimator,
    new_pistons: pd.DataFrame,
    measured: np.ndarray,
) -> None:
    mean, _ = model.predict(new_pistons, return_std=True)
    methods = [
        ("tuned boosting", boosting.predict(new_pistons), _BOOSTING),
        ("jbrnn", mean, _JBRNN),
    ]
    for name, predicted, colour in methods:
        label = f"{name}: RMSE {root_mean_squared_error(measured, predicted):.1f} ms"
        ax.scatter(measured, predicted, s=5, color=colour, alpha=0.6, linewidths=0, label=label)
    ax.axline((measured.mean(), measured.mean()), slope=1, color=_FORMULA, linewidth=0.7)
    ax.set(xlabel="measured cycle time (ms)", ylabel="predicted (ms)")
    ax.set_title(f"{len(measured):,} new pistons, simulated", loc="left", weight="bold")
    ax.legend(loc="lower right", handletextpad=0, frameon=False, markerscale=3, reverse=True)


def _curves(ax: Axes, model: BRNNRegressor, boosting: BaseEstimator) -> None:
    pistons = piston.along("surface area", 300)
    area = 1e4 * pistons["surface area"]
    mean, _ = model.predict(pistons, return_std=True)
    lower, upper = model.predict_interval(pistons, 0.95)
    band = ax.fill_between(area, lower, upper, color=_JBRNN, alpha=0.17, linewidth=0)
    (trees,) = ax.plot(area, boosting.predict(pistons), color=_BOOSTING, linewidth=1.5)
    (curve,) = ax.plot(area, mean, color=_JBRNN, linewidth=2)
    (exact,) = ax.plot(area, piston.cycle_time(pistons), "--", color=_FORMULA, linewidth=1.2)
    ax.set(xlabel="surface area (cm²)", ylabel="cycle time (ms)")
    ax.set_title("One input, the others mid-range", loc="left", weight="bold")
    ax.legend(
        [(band, curve), trees, exact],
        ["jbrnn, with its 95% interval", "tuned boosting", "exact formula"],
        frameon=False,
    )


def _importances(ax: Axes, importances: pd.DataFrame) -> None:
    names = importances.index
    ax.barh(names, importances["jbrnn"], height=0.6, color=_JBRNN, label="jbrnn")
    ax.scatter(
        importances["formula"], names, s=330, marker="|", color=_FORMULA, label="exact formula"
    )
    ax.invert_yaxis()
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set_xlabel("importance")
    ax.set_title("Which inputs matter", loc="left", weight="bold")
    ax.legend(loc="lower right", frameon=False, markerscale=0.6, reverse=True)
