"""The estimators' default on 48 small tables, beside CatBoost's where that is installed.

"network" and "kernel" are the default's two halves: the plain network, and the automatic terms with
only a linear model beside them. A ratio is a score or a time over CatBoost's in the same run.
"""

import argparse
import importlib.util
import pathlib
import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd

from experiments import harness, plots, suite, timing
from experiments.results import Row, Tables, grouped
from jbrnn.sklearn import BRNNClassifier, BRNNRegressor

LEARNERS = "CatBoost", "both", "kernel", "network"


class _KernelAlone:
    def _architecture(self, rows: int) -> dict[str, Any]:
        return super()._architecture(rows) | {"neurons": ()}


def estimator(learner: str, task: suite.Task, seed: int, inducing: Any) -> Any:
    if learner == "CatBoost":
        import catboost

        kind = catboost.CatBoostClassifier if task.is_classes else catboost.CatBoostRegressor
        return kind(verbose=0, allow_writing_files=False, cat_features=_categories(task.x))
    kind = BRNNClassifier if task.is_classes else BRNNRegressor
    if learner == "network":
        return kind(kernel=None, random_state=seed)
    kind = type("Kernel", (_KernelAlone, kind), {}) if learner == "kernel" else kind
    return kind(random_state=seed, inducing=inducing)


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--tables", suite.NAMES)
    harness.choose(parser, "--learners", LEARNERS)
    parser.add_argument("--large", action="store_true", help="trains on 4/5 of the largest tables")
    parser.add_argument("--exact", action="store_true", help="without inducing rows")


def measure(run: harness.Run) -> None:
    has_peer, rows = importlib.util.find_spec("catboost") and not run.quick, []
    learners = [name for name in LEARNERS if name in run.flags.learners]
    for name in run.some(n for n in run.flags.tables if n in suite.LARGE or not run.flags.large):
        task, peer = suite.stand_in() if run.quick else suite.load(name), None
        for learner in run.some(name for name in learners if has_peer or name != "CatBoost"):
            row = {"Table": name, "Kind": "classes" if task.is_classes else "regression"}
            row |= {"Learner": learner} | _figures(run, learner, task)
            peer = row if learner == "CatBoost" else peer
            row["Ratio"] = peer and row["Score"] / peer["Score"]
            row["Time ratio"] = peer and row["Seconds"] / peer["Seconds"]
            run.record("Large tables" if run.flags.large else "Small tables", row)
            rows.append(row)
        if not run.quick:
            jax.clear_caches()  # The programs of all tables would exhaust the memory maps.
    for (kind, learner), own in grouped([r for r in rows if r["Ratio"]], "Kind", "Learner").items():
        if learner != "CatBoost":
            run.record("Beside CatBoost", {"Kind": kind, "Learner": learner} | _summary(own))


def draw(tables: Tables, folder: pathlib.Path) -> None:
    rows = tables.get("Small tables", [])
    scores = {(row["Table"], row["Learner"]): row for row in rows}
    if not any(learner == "CatBoost" for _, learner in scores):
        return
    with plots.panels(folder / "tables.png", 2, height=5.5) as grid:
        for axes, (kind, own) in zip(grid, grouped(rows, "Kind").items(), strict=False):
            names = [name for name in grouped(own, "Table") if (name, "CatBoost") in scores]

            def ratio(name: str, learner: str) -> float:
                own = scores.get((name, learner), {"Score": np.nan})
                return own["Score"] / scores[name, "CatBoost"]["Score"]

            names.sort(key=lambda name: -ratio(name, "both"))
            for learner, marker in zip(LEARNERS[1:], "o+x", strict=True):
                axes.semilogx(
                    [ratio(name, learner) for name in names], names, marker, label=learner
                )
            axes.axvline(1, color="0.5", lw=1)
            axes.set(xlabel=f"{'log loss' if kind == 'classes' else 'RMSE'} over CatBoost's")
            axes.set_xticks([0.25, 0.5, 1, 2], ["0.25", "0.5", "1", "2"])
            axes.minorticks_off()
            axes.tick_params(axis="y", labelsize=8)


def _figures(run: harness.Run, learner: str, task: suite.Task) -> Row:
    """The time is the median fit's. Ours are warm: each is fitted again if it had to compile."""
    x, losses, inside, seconds, shapes = task.x, [], [], [], set()
    if learner == "CatBoost":
        x = x.astype(dict.fromkeys(_categories(x), object)).fillna(
            dict.fromkeys(_categories(x), "?")
        )
    for train, test in task.splits(large=run.flags.large):
        model = estimator(
            learner, task, 1000 * run.flags.seed, False if run.flags.exact else "auto"
        )
        with warnings.catch_warnings(action="ignore"):
            took = timing.once(model.fit, x.iloc[train], task.y[train])[1]
            if learner != "CatBoost" and (shape := _shape(model)) not in shapes:
                shapes.add(shape)
                took = timing.once(model.fit, x.iloc[train], task.y[train])[1]
            seconds.append(took)
            if task.is_classes:
                predicted = np.zeros((len(test), task.y.max() + 1))
                predicted[:, model.classes_] = model.predict_proba(x.iloc[test])
            else:
                predicted = model.predict(x.iloc[test])
            losses.append(task.losses(predicted, test))
            if hasattr(model, "predict_interval"):
                low, high = model.predict_interval(x.iloc[test])
                inside.append((low <= task.y[test]) & (task.y[test] <= high))
    return {
        "Score": task.score(np.concatenate(losses)),
        "Covered, %": 100 * np.concatenate(inside).mean() if inside else None,
        "Seconds": np.median(seconds),
    }


def _summary(rows: list[Row]) -> Row:
    ratios, covered = np.array([row["Ratio"] for row in rows]), [r["Covered, %"] for r in rows]
    return {
        "Median ratio": np.median(ratios),
        "Wins": f"{np.sum(ratios < 1)} of {len(ratios)}",
        "Worst": ratios.max(),
        "Cover under 90%": covered[0] and int(np.sum(np.array(covered) < 90)),
        "Least covered, %": covered[0] and min(covered),
        "Median time ratio": np.median([row["Time ratio"] for row in rows]),
    }


def _shape(model: Any) -> tuple:
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(model.model_))


def _categories(x: pd.DataFrame) -> list[str]:
    return [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]


if __name__ == "__main__":
    harness.main("tables")
