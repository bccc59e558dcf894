"""The files that commands write."""

import csv
import io
import itertools
import os
import pathlib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

import numpy as np

from jbrnn.storage import atomic
from jbrnn.tables.reading import located

TABLES = (".csv", ".tsv", ".txt", "")
PICTURES = (".png", ".svg", ".pdf")
MODELS = (".npz",)

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_ROWS_AT_ONCE = 50_000


def check(
    outputs: Mapping[str, tuple[pathlib.Path | None, tuple[str, ...]]],
    inputs: Iterable[pathlib.Path | None],
    remedy: str = "Choose another name.",
) -> None:
    """Refuses, before any work is done, a file that could not be written or would destroy data."""
    taken = {_identity(located(path)[0]): "an input" for path in inputs if path}
    for flag, (path, endings) in outputs.items():
        if path is None:
            continue
        target = pathlib.Path(os.path.realpath(path))
        if other := taken.get(_identity(path)):
            raise ValueError(f"{flag}: {path} is also {other}. {remedy}")
        if path.is_dir() or not target.parent.is_dir():
            problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
            raise ValueError(f"{flag}: {path} {problem}.")
        if path.suffix.lower() not in endings:
            raise ValueError(f"{flag}: {path} must end in {' or '.join(filter(None, endings))}.")
        if not os.access(target if target.exists() else target.parent, os.W_OK):
            raise ValueError(f"{flag}: {path} may not be written.")
        taken[_identity(path)] = flag


def table(path: pathlib.Path | None, *parts: Mapping[str, np.ndarray]) -> None:
    """Writes groups of columns side by side, as CSV or TSV. Without a path it prints them."""
    columns: dict[str, np.ndarray] = {}
    for part in reversed(parts):  # Where a user's column has the name of one of ours, it gives way.
        columns = {f"input_{n}" if n in columns else n: a for n, a in part.items()} | columns
    if path is None:
        _write(sys.stdout, columns, ",")
        return
    texts = [values for values in columns.values() if values.dtype == object]
    # Without a byte-order mark, Excel reads UTF-8 as Windows-1252.
    plain = all(str(cell).isascii() for cell in itertools.chain(columns, *texts))
    with atomic.writing(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8" if plain else "utf-8-sig", newline="")
        _write(text, columns, "\t" if path.suffix.lower() == ".tsv" else ",")
        text.detach()


def by_target(columns: Mapping[str, np.ndarray], targets: Sequence[str]) -> dict[str, np.ndarray]:
    """From arrays (n, targets). With several, each column has its target's name in front."""
    prefixes = [""] if len(targets) == 1 else [f"{name}_" for name in targets]
    return {p + name: a[:, j] for j, p in enumerate(prefixes) for name, a in columns.items()}


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _identity(path: pathlib.Path) -> object:
    """The same for all names of a file, also where a file system ignores their case."""
    found = path.stat() if os.path.exists(path) else None
    return (found.st_dev, found.st_ino) if found and found.st_ino else os.path.realpath(path)


def _write(stream: IO[str], columns: Mapping[str, np.ndarray], sep: str) -> None:
    def cells(values: np.ndarray) -> list[object]:
        if values.dtype == object:  # A lone CR would not be quoted, and would end the row.
            return [as_text(re.sub("\r\n?", "\n", str(cell))) for cell in values]
        return ["" if value != value else value for value in values.tolist()]

    writer = csv.writer(stream, delimiter=sep, lineterminator="\n")
    writer.writerow(cells(np.array(list(columns), object)))
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_ONCE):
        parts = (cells(values[start : start + _ROWS_AT_ONCE]) for values in columns.values())
        writer.writerows(zip(*parts, strict=True))
