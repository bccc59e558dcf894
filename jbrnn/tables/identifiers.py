"""The columns that name or number the rows, and so are no inputs."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from jbrnn.tables import dates, units
from jbrnn.tables.messages import note, setting
from jbrnn.tables.table import Table

TITLE = re.compile(r"|[fig]?id|name|row(\.?names?)?|index|unnamed: 0|__index_level_\d+__", re.I)

_MOSTLY = 0.8  # The share of distinct cells in an identifier that has copied rows.
_ENDS_IN_ID = re.compile(r".*([ _.-][iI][dD]|[a-z]I[dD])|[iI][dD][ _.-].*")
# These could name a measurement too, so their numbers must also run as row numbers do.
_NUMBERING = re.compile(
    r"(.*[ _.-])?(#|n[or°º]|num|numb?er|nummer|n[uú]m[eé]ro|idx|index|key|code)\.?|"
    r"(s|sl|sr|lfd|row|rec|obs|case|ser)(n[or]|num|number|id|idx)|(?-i:X|X\.1|V1)|\.\.\.1|_n_|"
    r"(obs|observation|case|serial|seq|record|line|item|entry|sample|subject|patient|participant|"
    r"respondent|person|student|customer|specimen|individual|animal|plot|unit|instance|run)\.?#?|"
    r"level_0|unnamed: \d+(\.\d+)?",
    re.IGNORECASE,
)
_AXES = re.compile(
    r".*(time|day|week|month|year|age|step|period|date|hour).*|[txy]|column\d+", re.I
)


def find(table: Table, besides: Collection[str] = ()) -> list[str]:
    """By their titles, or as text that never repeats. Dates that never repeat are among them."""
    if table.alleles:
        return [name for name in ("FID", "IID") if name in table.positions]
    return [
        name for name in table.names if name not in besides and _names_rows(table, name, besides)
    ]


def carried(table: Table, names: Sequence[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    """For the output: those of these columns that the table has, or else row numbers from 1."""
    present = [name for name in names if name in table.positions]
    return {name: table.text(name)[rows] for name in present} or {"row": rows + 1}


def counts_rows(table: Table, name: str) -> bool:
    """R numbers rows from 1 and pandas from 0, so such a column says no more than position."""
    steps = np.diff(table.column(name))
    return name in ("row", "Unnamed: 0") and bool(np.all((steps == 1) | _restarts(table, name)))


def note_a_count(table: Table, inputs: Collection[str]) -> None:
    """Of a first input that counts the rows under a name that could mean anything."""
    name = table.names[0]
    values = table.values[:, 0]
    if name not in inputs or len(inputs) < 2 or len(table) < 10 or _AXES.fullmatch(name):
        return
    if values[0] in (0, 1) and np.all(np.diff(values) == 1):
        remedy = table.advice(f"pass {setting('id', name)}", "drop it")
        note(f"{table.path}: {name!r} counts the rows, and is an input. If it is none, {remedy}.")


def _names_rows(table: Table, name: str, besides: Collection[str]) -> bool:
    is_titled = bool(TITLE.fullmatch(name) or _ENDS_IN_ID.fullmatch(name))
    is_certain = (
        name.lower() in ("id", "fid", "iid", "unnamed: 0")
        or name.startswith("__index_level")
        or (table.row_names and name == table.names[0])
    )
    if table.is_text(name):
        texts, codes = table.distinct(name)
        if units.are_measures(texts[codes[:200]]) or (not is_titled and units.of(table, name)):
            return False
        filled = codes[texts[codes] != ""]
        are_enough = len(filled) >= (1 if is_titled else max(3, len(table) / 2))
        return (is_certain and name != "row") or (are_enough and _is_unique(table, name, besides))
    if not is_titled and not _NUMBERING.fullmatch(name):
        return False
    values = table.column(name)[~np.isnan(table.column(name))]
    if not np.isfinite(values).all() or np.any(values % 1):
        return False
    if is_titled:
        is_unique = len(values) > 0 and _is_unique(table, name, besides)
        return is_certain or is_unique or any(_restarts(table, name))
    if len(values) < 3 or len(table.names) < 3 or dates.are_in(table, name):
        return False
    steps = np.diff(values)
    are_shuffled = np.all(np.diff(np.sort(values)) == 1)
    are_thinned = steps.min() > 0 and np.median(steps) == 1
    return bool(are_shuffled or are_thinned)


def _is_unique(table: Table, name: str, besides: Collection[str]) -> bool:
    """Returns whether no cell repeats, except in a few rows that repeat all other inputs too."""
    texts, codes = table.distinct(name)
    rows = np.flatnonzero(texts[codes] != "")
    _, firsts, positions = np.unique(codes[rows], return_index=True, return_inverse=True)
    if len(firsts) == len(rows):
        return True
    others = [other for other in table.names if other != name and other not in besides]
    if not others or len(firsts) < _MOSTLY * len(rows):
        return False
    originals = rows[firsts][positions]
    is_copy = originals != rows
    copied = table.some(others, originals[is_copy])
    copies = table.some(others, rows[is_copy])
    with_words = filter(table.has_words, others)
    return np.array_equal(copied.values, copies.values, equal_nan=True) and all(
        np.array_equal(copied.text(other), copies.text(other)) for other in with_words
    )


def _restarts(table: Table, name: str) -> np.ndarray:
    """Where pandas's index begins again, as it does in frames that were joined."""
    values = table.column(name)
    restarts = values[1:] == 0
    is_index = name in ("row", "index", "Unnamed: 0") and np.all(restarts | (np.diff(values) == 1))
    return restarts & is_index & (len(values) > 20 * restarts.sum())
