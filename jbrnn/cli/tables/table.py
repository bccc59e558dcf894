"""A file's cells, and the limits on their number."""

import collections
import dataclasses
import difflib
import functools
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jbrnn.core import device

MOST_CELLS = 2_000_000_000
_BYTES_A_CELL = 24  # The table, the inputs picked from it, and their copy on the device.

# Names that mark a column as naming its rows. The empty one is R's row names or pandas's index.
IDENTIFIER = re.compile(
    r"|[fig]?id|name|row(\.?names?)?|index|unnamed: 0|__index_level_\d+__", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a file is written. What is None is worked out from the file."""

    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int = 0
    encoding: str | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    path: str
    names: tuple[str, ...]
    named: bool  # Whether the names are the file's own.
    values: np.ndarray  # (n, p), with NaN where a cell is empty or a word.
    words: np.ndarray  # How many words each column has.
    text: Callable[[int], np.ndarray]  # A column as it is written, with "" where it is empty.
    lines: np.ndarray  # Where each row is in the file, counted from 1.
    unit: str = "line"
    alleles: tuple[str, ...] | None = None  # For a marker, the one counted and the other: "A/G".

    def __post_init__(self) -> None:
        if not self.values.size:
            raise ValueError(f"{self.path} has no rows of data.")
        if len(self.positions) < len(self.names):
            name = collections.Counter(self.names).most_common(1)[0][0]
            raise ValueError(f"{self.path} has several columns named {name!r}. Rename them.")

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names)}

    def find(self, given: str, flag: str) -> str:
        """The column that a flag means: by name, by position from 1, or as "last"."""
        if given in self.positions:
            return given
        if given == "last" or (given.isdecimal() and 1 <= int(given) <= len(self.names)):
            return self.names[-1 if given == "last" else int(given) - 1]
        folded = {name.lower(): name for name in self.names[:1000]}
        if close := difflib.get_close_matches(given.lower(), folded, 1):
            advice = f"Did you mean {folded[close[0]]!r}?"
        elif self.named:
            advice = f"It has {listed(self.names)}."
        else:
            advice = f"It has no header, so give a position from 1 to {len(self.names)}."
        raise ValueError(f"{flag}: {self.path} has no column {given!r}. {advice}")

    def place(self, row: int, name: str) -> str:
        column = repr(name) if self.named else self.positions[name] + 1
        return f"{self.path}, {self.unit} {self.lines[row]}, column {column}"

    def labels(self, name: str) -> np.ndarray:
        """A column's text, spelt so that what programs write differently is equal."""
        cells = self.text(self.positions[name])
        spelt = {cell: label(cell) for cell in set(cells)}
        return np.array([spelt[cell] for cell in cells], object)

    def numbers(self, names: Sequence[str], rows: np.ndarray, remedy: str = "") -> np.ndarray:
        """Some rows of columns that must hold finite numbers or nothing."""
        columns = np.array([self.positions[name] for name in names], int)
        for j in columns[self.words[columns] > 0]:
            cells = self.text(j)
            row = int(np.argmax((cells != "") & np.isnan(self.values[:, j])))
            if re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*", cells[row]):
                remedy = "Write all numbers alike, and give their decimal mark with --decimal."
            elif row == 0 and not self.named:
                remedy = "If that line names the columns, pass --header."
            else:
                remedy = f"Correct it, or if it marks a gap, pass it to --missing. {remedy}"
            place = self.place(row, self.names[j])
            raise ValueError(f"{place}: {cells[row][:60]!r} is not a number. {remedy}".strip())
        values = self.values[np.ix_(rows, columns)]
        if (infinite := np.isinf(values)).any():
            row, j = np.unravel_index(infinite.argmax(), values.shape)
            raise ValueError(f"{self.place(rows[row], names[j])} is infinite. Correct or empty it.")
        return values


def label(cell: str) -> str:
    """1.0 as 1, 2,5 as 2.5, TRUE as true, and an accent joined to its letter."""
    if re.fullmatch(r"-?\d+[.,]\d+", cell):
        return re.sub(r"\.0+$", "", cell.replace(",", "."))
    truth = cell in ("TRUE", "True", "FALSE", "False")
    return cell.lower() if truth else unicodedata.normalize("NFC", cell)


def note_look_alikes(table: Table, name: str, labels: Iterable[str]) -> None:
    """Warns of labels that differ as typing slips do. They stay apart, as Aa and aa must."""
    groups = collections.defaultdict(list)
    for one in labels:
        folded = unicodedata.normalize("NFKC", one).casefold()
        groups["".join(folded.split()).rstrip(".")].append(one)
    if alike := next((group for group in groups.values() if len(group) > 1), None):
        message = f"{table.path}: {listed(alike)} in column {name!r} are taken as different."
        warnings.warn(message, stacklevel=1)


def numbered(count: int) -> tuple[str, ...]:
    return tuple(f"column{j + 1}" for j in range(count))


def as_text(values: np.ndarray) -> np.ndarray:
    cells = ["" if value != value else repr(value).removesuffix(".0") for value in values.tolist()]
    return np.array(cells, object)


def listed(names: Iterable[object], most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(repr(str(name)[:40]) for name in names[:most]) + more


def require_room(path: str, cells: float, text: float = 0) -> None:
    """Refuses a table before it is read, given its number of cells and bytes of text."""
    needed, room = cells * _BYTES_A_CELL + text, device.host_memory() or np.inf
    if cells > MOST_CELLS:
        limit = f"the limit is {MOST_CELLS:,}"
    elif needed > room:
        limit = f"they need about {needed / 1e9:,.1f} GB of memory, of {room / 1e9:,.1f} GB"
    else:
        return
    raise ValueError(f"{path} has about {cells:,.0f} cells, and {limit}. Use fewer of them.")
