"""A table's cells, both as numbers and as they were written."""

import collections
import dataclasses
import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa

from jbrnn.tables.messages import listed, note, setting
from jbrnn.tables.numerals import Numerals

# It begins a reading such as <0.05 or <LOD.
LIMIT = re.compile(r"([<>]=?|[≤≥]) ?(?=[-+]?[.,]?\d|[LU]?LO[DQR]$|M?DL$)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Table:
    """What every reader gives.

    Attributes:
        path: What messages call it.
        names: Of its p columns.
        values: (n, p), with NaN where a cell is empty or a word.
        words: How many words each column has.
        cells: Each column's text, with null for gaps. It is None where `values` says it all.
        numerals: How it writes numbers.
        named: Whether the names are the file's own.
        row_names: Whether the first column had no name, as R's row names have none.
        factors: The positions of the columns that the source declares to be categories.
        line, unit: Where a row is in the file, and what such places are called.
        date_order: That of day and month, if the user or the file says.
        missing: The user's own marks for gaps.
        is_file: Whether it was read with a dialect, which a remedy can change.
        alleles: For each column that is a marker, the one counted and the other, as in "A/G".
        places: Where a cell is, if tables were joined.
        code_page: The encoding of its text, unless that is Unicode.
        shows_percent: Whether a spreadsheet shows a column's fractions as percentages.
    """

    path: str
    names: tuple[str, ...]
    values: np.ndarray
    words: np.ndarray
    cells: Sequence[pa.ChunkedArray | None]
    numerals: Numerals = dataclasses.field(default_factory=Numerals)
    named: bool = True
    row_names: bool = False
    factors: Collection[int] = ()
    line: Callable[[int], int] = lambda row: row + 1
    unit: str = "row"
    date_order: str | None = None
    missing: Sequence[str] = ()
    is_file: bool = True
    alleles: tuple[str, ...] | None = None
    places: Callable[[int, str], str] | None = None
    code_page: str | None = None
    shows_percent: Callable[[str], bool] = lambda name: False

    def __post_init__(self) -> None:
        if not len(self.values) or not (self.names or self.places):
            raise ValueError(f"{self.path} has no rows of data.")
        require_distinct(self.path, self.names)

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names)}

    def find(self, given: str, role: str) -> str:
        """Returns the column that the user means: by name, by position from 1, or as "last"."""
        if given in self.positions:
            return given
        if given == "last":
            return self.names[-1]
        if given.isdecimal() and 1 <= int(given) <= len(self.names):
            return self.names[int(given) - 1]
        by_lower_case = {name.lower(): name for name in self.names[:1000]}
        close = difflib.get_close_matches(given.lower(), by_lower_case, 1)
        if close:
            advice = f"Did you mean {by_lower_case[close[0]]!r}?"
        elif self.named:
            advice = f"It has {listed(self.names)}."
        else:
            advice = (
                f"It has no header, so give a position from 1 to {len(self.names)}, or "
                f"{setting('header', True)}."
            )
        raise ValueError(f"{setting(role)}: {self.path} has no column {given!r}. {advice}")

    def column(self, name: str) -> np.ndarray:
        return self.values[:, self.positions[name]]

    def has_words(self, name: str) -> bool:
        return bool(self.words[self.positions[name]])

    def is_text(self, name: str) -> bool:
        """Returns whether a column is of words, and not of numbers with words astray among them.

        Its words must outnumber its numbers. Even then it is of numbers if they differ far more
        than the words do, or if a word is a limit of detection.
        """
        if not self.has_words(name):
            return False
        values = self.column(name)
        numbers = values[~np.isnan(values)]
        if self.words[self.positions[name]] <= len(numbers):
            return False
        if not len(numbers):
            return True
        texts, codes = self.distinct(name)
        words = [text for text in texts[np.unique(codes[np.isnan(values)])] if text]
        are_measured = len(np.unique(numbers)) > max(2 * len(words), 4)
        return not (are_measured or any(map(LIMIT.match, words)))

    def distinct(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a column's different texts, with "" for a gap, and each row's among them."""
        cells = self.cells[self.positions[name]]
        if cells is None:
            values, codes = np.unique(self.column(name), return_inverse=True)
            return np.array(list(map(written, values.tolist())), object), codes
        coded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode("encode")
        texts = np.array([text or "" for text in coded.dictionary.to_pylist()], object)
        return texts, np.from_dlpack(coded.indices)

    def text(self, name: str) -> np.ndarray:
        """Returns a column as it is written, with "" where it is empty."""
        texts, codes = self.distinct(name)
        return texts[codes]

    def labels(self, name: str) -> np.ndarray:
        """Returns a column's text, spelt so that what programs write differently is equal."""
        texts, codes = self.distinct(name)
        return np.array(list(map(label, texts)), object)[codes]

    def gaps(self, names: Sequence[str]) -> np.ndarray:
        """Returns which cells of these columns are empty, (rows, names)."""
        positions = np.array([self.positions[name] for name in names], int)
        is_empty = np.isnan(self.values)[:, positions]
        for j in np.flatnonzero(self.words[positions]).tolist():
            is_empty[:, j] = self.text(names[j]) == ""
        return is_empty

    def some(self, names: Sequence[str], rows: np.ndarray) -> "Table":
        """Returns these columns of these rows, with gaps for a row of -1."""
        positions = [self.positions[name] for name in names]
        is_absent = rows < 0
        values = self.values[np.ix_(rows, np.array(positions, int))]
        values[is_absent] = np.nan
        index = pa.array(rows, mask=is_absent)
        columns = [self.cells[j] for j in positions]
        words = self.words[positions].copy()
        for j in np.flatnonzero(words).tolist():
            is_filled = (self.text(names[j])[rows] != "") & ~is_absent
            words[j] = np.sum(is_filled & np.isnan(values[:, j]))
        return dataclasses.replace(
            self,
            names=tuple(names),
            values=values,
            words=words,
            cells=[None if column is None else column.take(index) for column in columns],
            row_names=self.row_names and positions[:1] == [0],
            factors={i for i, j in enumerate(positions) if j in self.factors},
            line=lambda row: self.line(rows[row]),
            alleles=self.alleles and tuple(self.alleles[j] for j in positions),
            places=lambda row, name: self.place(rows[row], name),
        )

    def with_gaps_in(self, names: Sequence[str]) -> "Table":
        """Returns the table with more columns, which are empty."""
        if not names:
            return self
        return dataclasses.replace(
            self,
            names=(*self.names, *names),
            values=np.pad(self.values, ((0, 0), (0, len(names))), constant_values=np.nan),
            words=np.pad(self.words, (0, len(names))),
            cells=[*self.cells, *[None] * len(names)],
            alleles=self.alleles and (*self.alleles, *[""] * len(names)),
        )

    def with_text_of(self, other: "Table", names: Iterable[str]) -> "Table":
        """Returns the table with these columns' words from another reading of the same rows."""
        words = self.words.copy()
        cells = list(self.cells)
        for name in names:
            words[self.positions[name]] = other.words[other.positions[name]]
            cells[self.positions[name]] = other.cells[other.positions[name]]
        return dataclasses.replace(self, words=words, cells=cells)

    def row_place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.line(row)}"

    def place(self, row: int, name: str) -> str:
        if self.places:
            return self.places(row, name)
        column = repr(name) if self.named else self.positions[name] + 1
        return f"{self.row_place(row)}, column {column}"

    def advice(self, for_file: str, for_frame: str = "") -> str:
        """Returns a remedy in the user's terms. A file can be read anew, and a frame converted."""
        return for_file if self.is_file else for_frame

    def refuse(self, row: int, name: str, problem: str) -> NoReturn:
        cell = self.text(name)[row][:60]
        raise ValueError(f"{self.place(row, name)}: {cell!r} {problem}".strip())


def require_distinct(path: str, names: Sequence[str]) -> None:
    """Refuses columns that share a name."""
    if len(set(names)) < len(names):
        name = collections.Counter(names).most_common(1)[0][0]
        raise ValueError(f"{path} has several columns named {name!r}. Rename them.")


def label(cell: str) -> str:
    """Returns 1.0 as 1, 2,5 as 2.5, TRUE as true, and an accent joined to its letter."""
    if re.fullmatch(r"-?\d+[.,]\d+", cell):
        return re.sub(r"\.0+$", "", cell.replace(",", "."))
    if cell in ("TRUE", "True", "FALSE", "False"):
        return cell.lower()
    return unicodedata.normalize("NFC", cell)


def codes_of(cells: np.ndarray, known: Sequence[str]) -> np.ndarray:
    """Returns each cell's position among the known labels, or NaN."""
    positions = {label: float(i) for i, label in enumerate(known)}
    return np.array([positions.get(cell, np.nan) for cell in cells], float)


def note_look_alikes(table: Table, name: str, labels: Iterable[str]) -> None:
    """Warns of labels that differ as typing slips do. They stay apart, as Aa and aa must."""
    groups = collections.defaultdict(list)
    for text in labels:
        folded = unicodedata.normalize("NFKC", text).casefold()
        groups["".join(folded.split()).rstrip(".")].append(text)
    alike = next((group for group in groups.values() if len(group) > 1), None)
    if alike:
        note(f"{table.path}: {listed(alike)} in column {name!r} are taken as different.")


def numbered(count: int) -> tuple[str, ...]:
    return tuple(f"column{j + 1}" for j in range(count))


def written(value: float) -> str:
    """Returns a number as the shortest text that gives it back, and "" for NaN."""
    return "" if value != value else repr(value).removesuffix(".0")
