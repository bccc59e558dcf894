"""`jbrnn demo`: the default model beside gradient boosting, on a simulated piston."""

import pathlib
import time

import numpy as np
import pandas as pd
import typer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV

from jbrnn.cli import checks, demo_picture, pictures, piston
from jbrnn.cli.commands.demo import Demo
from jbrnn.sklearn import BRNNRegressor

_TRAINING_ROWS = 250
_TEST_ROWS = 2000
_LONGEST_BAR = 20  # In characters.

_INTRODUCTION = f"""\
How long does a piston take for one cycle? We simulate {_TRAINING_ROWS} measurements by the
formula of Kenett and Zacks, with {piston.NOISE:g} ms of noise, and fit them with no settings:

    model = BRNNRegressor().fit(pistons, cycle_time)
"""
_LIMITS = """\
jbrnn gains most on smooth functions like this one. Boosted trees stay ahead
where a few thresholds decide the outcome, and they fit large tables faster.
"""


def demo(args: Demo) -> None:
    typer.echo(_INTRODUCTION)
    rng = np.random.default_rng(args.seed)
    pistons, cycle_time = piston.measure(rng, _TRAINING_ROWS)
    new_pistons, measured = piston.measure(rng, _TEST_ROWS)

    model = BRNNRegressor(random_state=args.seed)
    first_seconds = _timed_fit(model, pistons, cycle_time)
    later_seconds = _timed_fit(model, pistons, cycle_time)
    typer.echo(
        f"That took {first_seconds:.1f} s, since a first fit is compiled or loaded. "
        f"A second took {later_seconds:.1f} s.\n"
    )

    boosting = _tuned_boosting(args.seed).fit(pistons, cycle_time)
    line = LinearRegression().fit(pistons, cycle_time)
    predicted, _ = model.predict(new_pistons, return_std=True)  # The intervals' program.
    predictions = {
        "least squares": line.predict(new_pistons),
        "gradient boosting, tuned by cross-validation": boosting.predict(new_pistons),
        "jbrnn": predicted,
        "the exact formula, which leaves only the noise": piston.cycle_time(new_pistons),
    }
    typer.echo(f"Error on {_TEST_ROWS:,} new pistons (RMSE)")
    for name, values in predictions.items():
        typer.echo(f"  {name:<47} {root_mean_squared_error(measured, values):5.1f} ms")

    lower, upper = model.predict_interval(new_pistons, 0.95)
    coverage = np.mean((lower <= measured) & (measured <= upper))
    typer.echo(f"\njbrnn's 95% intervals hold {coverage:.1%} of the new measurements.\n")

    importances = pd.DataFrame(
        {
            "jbrnn": pd.Series(model.feature_importances_, model.feature_names_in_),
            "formula": piston.importances(pistons),
        }
    ).sort_values("jbrnn", ascending=False)
    typer.echo(_importance_table(importances))
    typer.echo(_LIMITS)

    figure = demo_picture.draw(model, boosting, new_pistons, measured, importances)
    path = args.plot or checks.free_name(pathlib.Path("jbrnn-demo.png"))
    replaces_a_file = path.exists()
    pictures.save(figure, path)
    if replaces_a_file:
        typer.echo(f"Wrote the picture to {path}, in place of the file that was there")
    else:
        typer.echo(f"Wrote the picture to {path}")


def _timed_fit(model: BRNNRegressor, pistons: pd.DataFrame, cycle_time: np.ndarray) -> float:
    """Fits the model, and returns how many seconds that took."""
    start = time.perf_counter()
    model.fit(pistons, cycle_time)
    return time.perf_counter() - start


def _tuned_boosting(seed: int) -> GridSearchCV:
    """Returns stochastic gradient boosting whose trees' depth is chosen by cross-validation."""
    boosting = GradientBoostingRegressor(
        n_estimators=400, learning_rate=0.05, subsample=0.5, min_samples_leaf=3, random_state=seed
    )
    return GridSearchCV(boosting, {"max_depth": [2, 3, 5]}, scoring="neg_mean_squared_error", cv=3)


def _importance_table(importances: pd.DataFrame) -> str:
    """Returns a line for each input, with its shares and a bar for the first of them."""
    lines = ["Which inputs matter    formula   jbrnn"]
    for name, shares in importances.iterrows():
        bar = "#" * round(_LONGEST_BAR * shares["jbrnn"] / importances["jbrnn"].max())
        line = f"  {name:<20} {shares['formula']:7.0%} {shares['jbrnn']:7.0%}  {bar}"
        lines.append(line.rstrip())
    return "\n".join(lines) + "\n"
