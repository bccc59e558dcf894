"""An experiment's figures: as JSON, with the versions and hardware, and as Markdown on the way."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import pathlib
import platform
import sys
from typing import Any, TypeAlias

import jax
import numpy as np

from jbrnn.runtime import atomic

Row: TypeAlias = dict[str, Any]
Tables: TypeAlias = dict[str, list[Row]]

_PACKAGES = "jbrnn jax jaxlib optax numpy scipy scikit-learn bkmeans optimistix ott-jax"
_PACKAGES += " catboost gpytorch flash-kmeans flashlib faiss-cpu gtsam jaxls"


class File:
    """It is written again after each row, so a run that is cut short keeps what it has."""

    def __init__(self, path: pathlib.Path, about: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.tables, self.heading = path, {}, None
        self.about = about | {
            "began": datetime.datetime.now(datetime.UTC).isoformat(),
            "device": jax.default_backend().upper(),
            "hardware": hardware(),
            "versions": _versions(),
            "environment": {n: os.environ.get(n) for n in ("OPENBLAS_NUM_THREADS", "XLA_FLAGS")},
        }

    def record(self, title: str, row: Row) -> None:
        """Adds a row to a table. Arrays in it are kept for the plots, and not shown."""
        row = {name: _plain(value) for name, value in row.items()}
        self.tables.setdefault(title, []).append(row)
        text = json.dumps(self.about | {"tables": self.tables}, default=str, allow_nan=False)
        with atomic.writing(self.path) as file:
            file.write(text.encode())
        shown = {name: value for name, value in row.items() if not isinstance(value, list)}
        if self.heading != (title, *shown):
            self.heading = title, *shown
            print(f"\n{title}\n", _line(shown), _line(["---"] * len(shown)), sep="\n")
        print(_line(shown.values()), flush=True)


def read(folder: pathlib.Path, name: str) -> Tables:
    """The rows of all an experiment's runs, oldest first, each with its "Device"."""
    runs, tables = [], {}
    for path in folder.glob(f"{name}-*.json"):
        try:
            run = json.loads(path.read_text())
            runs.append((run["began"], run["device"], run["tables"]))
        except (ValueError, KeyError, TypeError):
            print(f"{path} is damaged, or is not a run's. It is left out.", file=sys.stderr)
    for _, device, own in sorted(runs, key=lambda run: run[0]):
        for title, rows in own.items():
            tables.setdefault(title, []).extend(row | {"Device": device} for row in rows)
    return tables


def grouped(rows: list[Row], *columns: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        values = tuple(row[column] for column in columns)
        groups.setdefault(values if len(values) > 1 else values[0], []).append(row)
    return groups


def hardware() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {next(names, platform.machine())}"


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _plain(value: Any) -> Any:
    """JSON has no arrays and no NaN."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _line(cells: Any) -> str:
    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return f"{cell:,.0f}" if 1e4 <= abs(cell) < 1e7 else f"{cell:,.5g}"
        return "" if cell is None else str(cell)

    return f"| {' | '.join(map(text, cells))} |"
