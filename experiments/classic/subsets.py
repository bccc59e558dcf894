"""1, 2, 4 and 8 neurons against least squares, on ten random subsets of the year rows.

Each subset has 1,000 training and 100 test rows, and is scored by the test rows' correlation. A
paired t test compares each method with least squares. Kruskal and Wallis's test, which ignores
the pairing, asks whether any of a method's sizes differs from the others or from least squares.
"""

import numpy as np
import scipy.stats

import jbrnn
from experiments import harness, peers, plots, results, scores

METHODS = {"fit": jbrnn.fit, "compat.brnn": jbrnn.compat.brnn}


def measure(run: harness.Run) -> None:
    parts = list(run.table("year-subsets").parts())

    def record(method: str, neurons: int | None, predictions: list, linear: list | None) -> list:
        found = [scores.correlation(a[3], b) for a, b in zip(parts, predictions, strict=True)]
        t, p = (None, None) if linear is None else scipy.stats.ttest_rel(found, linear)
        row = {"Method": method, "Neurons": neurons, "Correlation": np.mean(found)}
        run.record("Subsets", row | {"sd": np.std(found, ddof=1), "t": t, "p": p, "Each": found})
        return found

    linear = record("Least squares", None, [peers.least_squares(*a[:3]) for a in parts], None)
    for method, fit in run.some(METHODS.items()):
        sizes = []
        for neurons in run.size([1, 2, 4, 8], [4, 4]):
            models = (fit(run.key(i), *a[:2], neurons=neurons) for i, a in enumerate(parts))
            predictions = [jbrnn.predict(b, a[2]) for a, b in zip(parts, models, strict=True)]
            sizes.append(record(method, neurons, predictions, linear))
        for among, groups in ("its sizes", sizes), ("those and least squares", [*sizes, linear]):
            h, p = scipy.stats.kruskal(*groups)
            run.record("Kruskal-Wallis", {"Method": method, "Among": among, "H": h, "p": p})


def draw(tables: results.Tables, folder) -> None:
    latest = {(row["Method"], row["Neurons"]): row["Each"] for row in tables["Subsets"]}
    linear = latest.pop(("Least squares", None))
    methods = dict.fromkeys(method for method, _ in latest)
    with plots.panels(folder / "subsets.png", len(methods), sharey=True) as grid:
        for axes, method in zip(grid, methods, strict=True):
            boxes = {"Least\nsquares": linear} | {
                s: a for (m, s), a in latest.items() if m == method
            }
            axes.boxplot(list(boxes.values()))
            axes.set(title=method, xlabel="Neurons", xticklabels=list(boxes))
        grid[0].set_ylabel("Test correlation")
