"""The estimators' default on tables of 5,000 rows and more, beside CatBoost's if it is installed.

"tables" trains on four fifths of each table. "forms" takes the default apart on some of them.
"growth" trains on ever more rows of kin40k, and "huge" on a made-up table. A ratio is a score over
CatBoost's, from this run or from an earlier one with the same `--out`.
"""

import argparse
import dataclasses
import importlib.util
import io
import pathlib
import resource
import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd

import jbrnn
from experiments import data, harness, plots, suite, tables, timing
from experiments.results import Row, Tables, grouped
from jbrnn.latent import Local

PARTS = "tables", "forms", "growth", "huge"
SIZES = 1000, 2250, 4500, 9000, 18_000, 36_000
FORMS = {
    "Sample, inducing rows": {"inducing": 1536},
    "Sample, local": {"form": Local(steps=0)},
    "Sample, exact": {"form": Local(steps=0, exact=True)},
    "Blocks, local": {"form": Local()},
    "Blocks, exact": {"form": Local(exact=True)},
}
_SUFFIX = ", whole"
_NAMES = [*suite.LARGE, *(name + _SUFFIX for name in suite.WHOLE)]


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--parts", PARTS, PARTS[:3])
    harness.choose(parser, "--tables", _NAMES)
    harness.choose(parser, "--learners", ("CatBoost", "jbrnn"))
    harness.choose(parser, "--forms", FORMS)
    parser.add_argument("--rows", nargs="*", type=harness.within(50, 36_000), default=SIZES)
    parser.add_argument("--once", action="store_true", help="times the first call, not a warm one")


def measure(run: harness.Run) -> None:
    has_peer = importlib.util.find_spec("catboost") and not run.quick
    learners = [name for name in run.flags.learners if has_peer or name != "CatBoost"]
    for name in run.some(run.flags.tables):
        task = _task(run, name)
        train, test = np.split(np.arange(len(task.y)), [4 * len(task.y) // 5])
        row = {"Table": name, "Kind": "classes" if task.is_classes else "regression"}
        for learner in learners * ("tables" in run.flags.parts):
            run.record("Tables", row | _figures(run, learner, task, train, test))
        if "forms" in run.flags.parts and name in suite.LARGE and not task.is_classes:
            for form in run.some(run.flags.forms):
                run.record(
                    "Forms", row | {"Learner": form} | _of_form(run, form, task, train, test)
                )
    if "growth" in run.flags.parts:
        task = _task(run, "kin40k" + _SUFFIX)
        train, test = np.split(np.arange(len(task.y)), [9 * len(task.y) // 10])
        for rows in run.some(run.flags.rows):
            for learner in learners:
                run.record("Growth", _figures(run, learner, task, train[:rows], test))
    if "huge" in run.flags.parts:
        for rows in run.size([463_715, 115_929], [48]):
            x, y, *_ = data.made_up(rows + run.size(20_000, 12), run.size(90, 2))
            task = suite.Task(pd.DataFrame(x).rename(columns=str), y, False)
            run.record("Huge", _figures(run, "jbrnn", task, *np.split(np.arange(len(y)), [rows])))


def draw(results: Tables, folder: pathlib.Path) -> None:
    """Prints the ratios of all runs so far, and draws error and time against the rows."""
    rows = results.get("Tables", []) + results.get("Forms", [])
    peers = {row["Table"]: row for row in rows if row["Learner"] == "CatBoost"}
    for row in rows:
        if row["Learner"] != "CatBoost" and (peer := peers.get(row["Table"])):
            scores = (row.get(key) or np.nan for key in ("Score", "First alone", "Second alone"))
            ratios = " ".join(f"{score / peer['Score']:.3f}" for score in scores)
            print(f"{row['Table']:<22}{row['Learner']:<23}{row['Device']:<24}{ratios}")
    if not (growth := results.get("Growth")):
        return
    with plots.panels(folder / "large-tables.png", 2) as grid:
        for axes, column in zip(grid, ("Score", "Seconds"), strict=True):
            for name, points in sorted(grouped(growth, "Learner", "Device").items()):
                latest = sorted({point["Rows"]: point[column] for point in points}.items())
                axes.loglog(*zip(*latest, strict=True), "o-", markersize=3.5, label=", ".join(name))
            axes.set(xlabel="Rows", ylabel="RMSE" if column == "Score" else column)
            axes.grid(alpha=0.3)


def _task(run: harness.Run, name: str) -> suite.Task:
    if run.quick:
        return suite.stand_in()
    return suite.load(name.removesuffix(_SUFFIX), whole=name.endswith(_SUFFIX))


def _figures(
    run: harness.Run, learner: str, task: suite.Task, train: np.ndarray, test: np.ndarray
) -> Row:
    x = tables.for_learner(learner, task.x)
    model = tables.estimator(learner, task, 1000 * run.flags.seed)

    def score() -> float:
        return task.score(task.losses(tables.predictions(model, task, x.iloc[test]), test))

    with warnings.catch_warnings(action="ignore"):
        for _ in range(1 if learner == "CatBoost" or run.flags.once else 2):
            _, seconds = timing.once(model.fit, x.iloc[train], task.y[train])
        row = {"Learner": learner, "Rows": len(train), "Score": score(), "Seconds": seconds}
        if learner == "CatBoost":
            return row
        if not task.is_classes:
            low, high = model.predict_interval(x.iloc[test])
            row["Covered, %"] = 100 * np.mean((low <= task.y[test]) & (task.y[test] <= high))
        whole = model.model_
        with jax.enable_x64():
            jbrnn.save(file := io.BytesIO(), whole)
        row |= {"File, MB": file.tell() / 1e6, "Peak so far, GB": _peak_bytes() / 1e9}
        if whole.second is not None:
            row["Weight"] = whole.second.weight
            for weight, column in enumerate(("First alone", "Second alone")):
                model.model_ = _with_weight(whole, weight)
                row[column] = score()
    return row


def _of_form(
    run: harness.Run, form: str, task: suite.Task, train: np.ndarray, test: np.ndarray
) -> Row:
    """Returns the library's scores in this form. With inducing rows it has no second member."""
    x = task.x.to_numpy(float)
    settings: dict[str, Any] = {"kernel": "auto", "standardize": "robust", **FORMS[form]}
    model = jbrnn.fit(run.key(), x[train], task.y[train], **settings)
    models = {"Score": model}
    if model.second is not None:
        models["First alone"] = _with_weight(model, 0)
    predictions = {name: np.array(jbrnn.predict(each, x[test])) for name, each in models.items()}
    return {name: task.score(task.losses(each, test)) for name, each in predictions.items()}


def _peak_bytes() -> int:
    """Returns the most memory that the GPU has held, or on a CPU the process."""
    of_process = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", of_process)


def _with_weight(model: jbrnn.Model, weight: float) -> jbrnn.Model:
    second = dataclasses.replace(model.second, weight=0 * model.second.weight + weight)
    return dataclasses.replace(model, second=second)


if __name__ == "__main__":
    harness.main("large_tables")
