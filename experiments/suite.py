"""Public tables, with their categories and gaps as they are, and the rules for scoring."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import jbrnn.tables
from experiments import data

_FILES = {
    file.split("/")[-1].removesuffix(".arff").removesuffix(".csv.gz"): file
    for file in data.files("tables/")
} | {name: f"uci/{name}.txt" for name in ("concrete", "energy", "yacht", "power-plant")}
NAMES = [name for name, file in _FILES.items() if "/large/" not in file]  # The 48 small ones.
LARGE = ["cal.housing", "cpu.act", "elevators", "kin40k", "pol", "puma8NH", "power-plant"]
LARGE += ["page.blocks"]
WHOLE = ["bike", "keggdirected", "kin40k", "pol", "elevators", "cal.housing"]
_WHOLE_CLASSES = ["eeg-eye-state", "robot-nav-24"]
WHOLE += _WHOLE_CLASSES


class Task(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    is_classes: bool

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Five folds, or three draws of 1,000 training and 1,000 test rows."""
        n, generator = len(self.y), np.random.RandomState(1)
        if n > 1250:
            return [(a[:1000], a[1000:2000]) for a in (generator.permutation(n) for _ in range(3))]
        rows = np.arange(5 * (n // 5))
        return [(rows[rows % 5 != fold], rows[rows % 5 == fold]) for fold in range(5)]

    def losses(self, predicted: np.ndarray, test: np.ndarray) -> np.ndarray:
        if not self.is_classes:
            return (predicted - self.y[test]) ** 2
        return -np.log(np.maximum(predicted[np.arange(len(test)), self.y[test]], 1e-4))

    def score(self, losses: np.ndarray) -> float:
        """The log loss, or the RMSE in standard deviations of y."""
        return losses.mean() if self.is_classes else np.sqrt(losses.mean()) / self.y.std()


def load(name: str, *, whole: bool = False) -> Task:
    """The rows that have a target, shuffled. Unless the table is `whole`, at most 10,000."""
    path = data.path(file := _FILES[name])
    if path.name.endswith(".arff"):
        frame = jbrnn.tables.read(path)
    else:
        frame = pd.read_csv(path, header=None, sep="," if file.endswith(".gz") else r"\s+")
    frame = frame[frame.iloc[:, -1].notna()].rename(columns=str)
    frame = frame.iloc[
        np.random.RandomState(0).permutation(len(frame))[: None if whole else 10_000]
    ]
    y, is_classes = frame.iloc[:, -1], "classification" in file or name in _WHOLE_CLASSES
    y = np.unique(y.astype(str), return_inverse=True)[1] if is_classes else y.to_numpy(float)
    return Task(frame.iloc[:, :-1], y, is_classes)


def stand_in() -> Task:
    x, y, *_ = data.made_up(60, 2)
    return Task(pd.DataFrame(x).rename(columns=str), y, False)
