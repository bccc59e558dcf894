"""The estimators' default on 48 small tables, beside CatBoost's where that is installed.

"network" and "kernel" are parts of the default: the plain network, and the first member's terms
with only a linear model beside them. A ratio is a score or a time over CatBoost's.
"""

import argparse
import dataclasses
import importlib.util
import pathlib
import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd

from experiments import harness, plots, suite, timing
from experiments.results import Row, Tables, grouped
from jbrnn.pipeline.recipe import Recipe
from jbrnn.sklearn import BRNNClassifier, BRNNRegressor

LEARNERS = "CatBoost", "both", "kernel", "network"


class _KernelAlone:
    def _recipe(self) -> Recipe:
        return dataclasses.replace(super()._recipe(), neurons=())


def estimator(learner: str, task: suite.Task, seed: int) -> Any:
    if learner == "CatBoost":
        import catboost

        kind = catboost.CatBoostClassifier if task.is_classes else catboost.CatBoostRegressor
        return kind(verbose=0, allow_writing_files=False, cat_features=_categories(task.x))
    kind = BRNNClassifier if task.is_classes else BRNNRegressor
    if learner == "network":
        return kind(kernel=None, random_state=seed)
    kind = type("Kernel", (_KernelAlone, kind), {}) if learner == "kernel" else kind
    return kind(random_state=seed)


def for_learner(learner: str, x: pd.DataFrame) -> pd.DataFrame:
    """CatBoost takes no gap in a column of categories."""
    if learner != "CatBoost":
        return x
    categories = _categories(x)
    return x.astype(dict.fromkeys(categories, object)).fillna(dict.fromkeys(categories, "?"))


def predictions(model: Any, task: suite.Task, x: pd.DataFrame) -> np.ndarray:
    """The means, or the probabilities of all classes."""
    if not task.is_classes:
        return model.predict(x)
    probabilities = np.zeros((len(x), task.y.max() + 1))
    probabilities[:, model.classes_] = model.predict_proba(x)
    return probabilities


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--tables", suite.NAMES)
    harness.choose(parser, "--learners", LEARNERS)


def measure(run: harness.Run) -> None:
    has_peer = importlib.util.find_spec("catboost") and not run.quick
    learners = [name for name in run.flags.learners if has_peer or name != "CatBoost"]
    for name in run.some(run.flags.tables):
        task = suite.stand_in() if run.quick else suite.load(name)
        for learner in run.some(learners):
            row = {"Table": name, "Kind": "classes" if task.is_classes else "regression"}
            run.record("Small tables", row | {"Learner": learner} | _figures(run, learner, task))


def draw(tables: Tables, folder: pathlib.Path) -> None:
    """Prints the ratios of all runs so far, and draws those of the small tables."""
    for title, rows in tables.items():
        for names, own in grouped(_with_ratios(rows), "Kind", "Learner").items():
            print(f"{title}, {', '.join(names)}: {_summary(own)}")
    if not (rows := _with_ratios(tables.get("Small tables", []))):
        return
    with plots.panels(folder / "tables.png", 2, height=5.5) as grid:
        for axes, (kind, own) in zip(grid, grouped(rows, "Kind").items(), strict=False):
            own = sorted(own, key=lambda row: (row["Learner"] != "both", -row["Ratio"]))
            for learner, marker in zip(LEARNERS[1:], "o+x", strict=True):
                points = [(row["Ratio"], row["Table"]) for row in own if row["Learner"] == learner]
                axes.semilogx([a for a, _ in points], [b for _, b in points], marker, label=learner)
            axes.axvline(1, color="0.5", lw=1)
            axes.set(xlabel=f"{'log loss' if kind == 'classes' else 'RMSE'} over CatBoost's")
            axes.set_xticks([0.25, 0.5, 1, 2], ["0.25", "0.5", "1", "2"])
            axes.minorticks_off()
            axes.tick_params(axis="y", labelsize=8)


def _with_ratios(rows: list[Row]) -> list[Row]:
    """Each learner's latest row for each table that CatBoost has. Times compare on one device."""
    latest, found = {(row["Table"], row["Learner"]): row for row in rows}, []
    for (name, learner), row in latest.items():
        if learner != "CatBoost" and (peer := latest.get((name, "CatBoost"))):
            time = row["Seconds"] / peer["Seconds"] if row["Device"] == peer["Device"] else np.nan
            found.append(row | {"Ratio": row["Score"] / peer["Score"], "Time ratio": time})
    return found


def _figures(run: harness.Run, learner: str, task: suite.Task) -> Row:
    """The time is the median fit's. Ours are warm: each is fitted again if it had to compile."""
    x, losses, inside, seconds, shapes = for_learner(learner, task.x), [], [], [], set()
    for train, test in task.splits():
        model = estimator(learner, task, 1000 * run.flags.seed)
        with warnings.catch_warnings(action="ignore"):
            took = timing.once(model.fit, x.iloc[train], task.y[train])[1]
            if learner != "CatBoost" and (shape := _shape(model)) not in shapes:
                shapes.add(shape)
                took = timing.once(model.fit, x.iloc[train], task.y[train])[1]
            seconds.append(took)
            losses.append(task.losses(predictions(model, task, x.iloc[test]), test))
            if hasattr(model, "predict_interval"):
                low, high = model.predict_interval(x.iloc[test])
                inside.append((low <= task.y[test]) & (task.y[test] <= high))
    return {
        "Score": task.score(np.concatenate(losses)),
        "Covered, %": 100 * np.concatenate(inside).mean() if inside else None,
        "Seconds": np.median(seconds),
    }


def _summary(rows: list[Row]) -> str:
    ratios, times = np.array([(row["Ratio"], row["Time ratio"]) for row in rows]).T
    text = f"median {np.median(ratios):.3f}, {np.sum(ratios < 1)} wins of {len(ratios)}"
    text += f", worst {ratios.max():.2f}"
    if covered := [row["Covered, %"] for row in rows if row["Covered, %"] is not None]:
        text += f", {np.sum(np.array(covered) < 90)} cover under 90% (least {min(covered):.1f})"
    return text + f", median time {np.median(times):.2f}" * bool(np.isfinite(times).all())


def _shape(model: Any) -> tuple:
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(model.model_))


def _categories(x: pd.DataFrame) -> list[str]:
    return [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]


if __name__ == "__main__":
    harness.main("tables")
