"""What jbrnn is measured against: R's packages, where they are installed, and linear regression."""

import functools
import os
import pathlib
import shutil
import subprocess
import tempfile
from typing import NamedTuple

import numpy as np


class RFits(NamedTuple):
    """One entry for each seed."""

    seconds: np.ndarray
    epochs: np.ndarray
    gamma: np.ndarray
    predictions: np.ndarray


@functools.cache
def has_r(package: str = "brnn") -> bool:
    probe = ["Rscript", "-e", f"library({package})"]
    return (
        bool(shutil.which("Rscript")) and not subprocess.run(probe, capture_output=True).returncode
    )


def r_brnn(
    x: np.ndarray,
    y: np.ndarray,
    new: np.ndarray,
    *,
    neurons: int,
    epochs: int = 1000,
    seeds: int = 1,
    threads: int | None = None,
) -> RFits:
    """Fits in R with its default settings. The time is that of the call to `brnn` alone."""
    environment = os.environ | ({"OPENBLAS_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory() as folder:
        for name, values in (("x", x), ("y", y), ("new", new)):
            np.asarray(values, np.float64).tofile(pathlib.Path(folder, name))
        script = pathlib.Path(__file__).with_name("brnn.R")
        command = map(str, ["Rscript", script, folder, x.shape[1], neurons, epochs, seeds])
        subprocess.run(list(command), env=environment, check=True, stdout=subprocess.DEVNULL)
        results = np.fromfile(pathlib.Path(folder, "results")).reshape(seeds, -1)
    return RFits(*results.T[:3], results[:, 3:])


def r_mixed(
    method: str, y: np.ndarray, *more: int, **inputs: np.ndarray
) -> tuple[float, np.ndarray]:
    """The seconds that rrBLUP or BGLR took, and the rest of what mixed.R writes."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in (inputs | {"y": y}).items():
            np.asarray(values, np.float64).tofile(pathlib.Path(folder, name))
        command = [
            "Rscript",
            pathlib.Path(__file__).with_name("mixed.R"),
            folder,
            len(y),
            method,
            *more,
        ]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        results = np.fromfile(pathlib.Path(folder, "results"))
    return results[0], results[1:]


def least_squares(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    center = x.mean(axis=0)
    return y.mean() + (new - center) @ np.linalg.lstsq(x - center, y - y.mean())[0]


def ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray, *, scaled: bool = True) -> np.ndarray:
    """Ridge regression (GBLUP) with the penalty of highest evidence, on standardised or raw x."""
    center, scale = (
        x.mean(axis=0),
        np.where(np.ptp(x, axis=0) > 0, x.std(axis=0) if scaled else 1, np.inf),
    )
    x, new, centred = (x - center) / scale, (new - center) / scale, y - y.mean()
    u, singular, vt = np.linalg.svd(x, full_matrices=False)
    projected = u.T @ centred
    penalties = np.mean(singular**2) * np.logspace(-6, 4, 501)
    ratios = singular**2 / penalties[:, None]
    error = centred @ centred - (projected**2 * ratios / (1 + ratios)).sum(axis=1)
    penalty = penalties[np.argmin((len(y) - 1) * np.log(error) + np.log1p(ratios).sum(axis=1))]
    return y.mean() + new @ (vt.T @ (singular * projected / (singular**2 + penalty)))
