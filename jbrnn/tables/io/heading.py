"""The top of a table: its titles, and whether lines name the columns and their units.

A header has words where the rows under it have numbers. So each line is reduced to a signature,
with a letter for each cell: n for a number, w for a word, and - for a gap.
"""

import collections
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from jbrnn.tables import numerals, units
from jbrnn.tables.identifiers import TITLE
from jbrnn.tables.messages import listed, note, setting

Record: TypeAlias = tuple[int, list[str]]  # A line's number and its cells.

_MOST_COLUMNS = 200  # That are looked at.
_MOST_TITLES = 50
_UNIT = re.compile(r"[(\[].*[)\]]|\S{1,5}/\S{1,6}|[-\N{EN DASH}]|(deg|°) ?[CF]")


class Heading(NamedTuple):
    header: list[str] | None
    start: int  # How many records come before the data.


def usual_width(records: Sequence[Record]) -> int:
    widths = collections.Counter(len(cells) for _, cells in records)
    return max(widths, key=lambda width: (widths[width], width))


def find(
    path: str,
    head: Sequence[Record],
    wanted: bool | None,
    expected: Collection[str],
    missing: Collection[str],
) -> Heading:
    """Finds the header and the start of the data.

    Args:
        path: The file, for messages.
        head: Its first records that are not blank.
        wanted: Whether the user says that it has a header.
        expected: Names that the header should have.
        missing: The marks for gaps.
    """
    top = _Top(path, head, expected, missing)
    if wanted is False:
        return Heading(None, top.first)
    row = top.row_with_expected_names()
    if row is None:
        row = top.row_of_words(is_wanted=bool(wanted))
    if row is not None:
        return top.headed_by(row, is_wanted=bool(wanted))
    if wanted or top.begins_with_a_header():
        return Heading(top.rows[top.first], top.first + 1)
    return Heading(None, top.first)


class _Top:
    """A file's first rows.

    Attributes:
        signatures: Of each row.
        is_numeric: Which columns have mostly numbers further down.
        first: The first row that is no title.
        end: The first row that is plainly data.
    """

    def __init__(
        self, path: str, head: Sequence[Record], expected: Collection[str], missing: Collection[str]
    ) -> None:
        self.path = path
        self.expected = expected
        self.missing = missing
        self.lines = [line for line, _ in head]
        self.rows = [cells for _, cells in head]
        self.width = usual_width(head)
        self.signatures = self._signatures()
        self.is_numeric = self._numeric_columns()
        rows = range(min(len(self.rows), _MOST_TITLES))
        untitled = [i for i in rows if not self._is_title(i)]
        self.first = next(iter(untitled), 0)
        data = (i for i in untitled if "n" in self._over_numbers(i) and not self._is_wordy(i))
        self.end = next(data, rows[-1] if any(self.is_numeric) else self.first)

    def row_with_expected_names(self) -> int | None:
        """Returns the row with most of them. Of equals it is the lowest, unless that is data."""

        def rank(i: int) -> tuple[int, bool, int]:
            count = len({cell.strip("# \t") for cell in self.rows[i]}.intersection(self.expected))
            return count, i < self.end, i

        count, _, row = max(map(rank, self._candidates()), default=(0, False, 0))
        return row if count else None

    def row_of_words(self, *, is_wanted: bool) -> int | None:
        """Returns the fullest row with words over the numbers, and refuses two such rows."""
        wordy = filter(self._is_wordy, self._candidates())
        sizes = {i: len(self.signatures[i].replace("-", "")) for i in wordy}
        if not sizes:
            return None
        fullest = [i for i in sizes if sizes[i] == max(sizes.values())]
        if "n" not in self.signatures[fullest[0]]:  # A later one with a number has a stray word.
            fullest = [i for i in fullest if "n" not in self.signatures[i]]
        *upper, lowest = fullest
        if not all(self.rows[i][0].startswith("#") for i in upper):
            raise ValueError(
                f"{self.path}: line {self.lines[upper[0]]} or {self.lines[lowest]} could be the "
                f"header. Skip a title with {setting('skip', self.lines[lowest] - 1)}, or remove "
                "a second line of names or units."
            )
        return lowest if is_wanted or sizes[lowest] > 1 or self.width < 3 else None

    def headed_by(self, row: int, *, is_wanted: bool) -> Heading:
        """Passes over up to two lines of units between this header and the numbers."""
        start = row + 1
        while start < min(self.end, row + 3) and self._is_under_a_header(start):
            cells = listed(filter(None, map(str.strip, self.rows[start])), 4)
            line = self.lines[start]
            note(f"{self.path}: line {line}, {cells}, is taken for units and left out.")
            start += 1
        if not is_wanted and _looks_like_data(self.rows[row]):
            line = self.lines[row]
            note(
                f"{self.path}: the header on line {line}, {listed(self.rows[row], 4)}, looks like "
                f"data. If it names no columns, pass {setting('skip', line)}."
            )
        return Heading(self.rows[row], start)

    def begins_with_a_header(self) -> bool:
        """Judges a first row that its words do not set apart, and refuses one that is in doubt."""
        cells = [cell.strip() for cell in self.rows[self.first]]
        rest = self.rows[self.first + 1 :]
        if not any(self.is_numeric):  # A name does not recur in its column.
            pairs = (pair for row in rest for pair in zip(cells, row, strict=False))
            return not any(_form(name) == _form(cell.strip()) for name, cell in pairs)
        lead = self.signatures[self.first][0]
        counts_up = _counts_up(cells if lead == "n" else cells[1:])
        is_of_years = lead == "w" and self.width > 2 and _are_years(cells[1:])
        if is_of_years and not any(_are_years(row[1:2]) for row in rest[:5]):
            return True
        if TITLE.fullmatch(cells[0]) and (cells[0] or counts_up):
            return True
        over_fractions = not all(map(_are_whole, rest))
        if (counts_up and self.width > 2) or (_rises_evenly(cells) and over_fractions):
            raise ValueError(
                f"{self.path}: line {self.lines[self.first]} counts up from {cells[0]}, so it "
                f"could be a header or a row. Pass {setting('header', True)} or "
                f"{setting('header', False)}."
            )
        return False

    def _signatures(self) -> list[str]:
        # 400nm is a number only over a column of nanometres.
        last = (pair for row in self.rows[1:][-2:] for pair in enumerate(row[:_MOST_COLUMNS]))
        measured = {(j, _unit(cell.strip())) for j, cell in last if _unit(cell.strip())}

        def letter(j: int, cell: str) -> str:
            if cell in self.missing:
                return "-"
            return "n" if numerals.is_number(cell) or (j, _unit(cell)) in measured else "w"

        return [
            "".join(letter(j, cell.strip()) for j, cell in enumerate(row[:_MOST_COLUMNS]))
            for row in self.rows
        ]

    def _numeric_columns(self) -> list[bool]:
        full = [self.signatures[i] for i, row in enumerate(self.rows) if len(row) == self.width]
        columns = zip(*full[len(full) // 2 :], strict=True)
        return [column.count("n") >= max(column.count("w"), 1) for column in columns]

    def _candidates(self) -> list[int]:
        """Returns the rows that could be the header."""
        fitting = filter(self._fits, range(self.end + 1))
        return [i for i in fitting if i == self.end or not self._names_units(i)]

    def _fits(self, i: int) -> bool:
        row = self.rows[i]
        return len(row) >= self.width - 1 and not any(map(str.strip, row[self.width :]))

    def _over_numbers(self, i: int) -> str:
        """Returns a row's signature in the numeric columns."""
        signature = self.signatures[i]
        if len(self.rows[i]) < self.width:  # R writes no name over its row names.
            signature = "-" + signature
        return "".join(itertools.compress(signature, self.is_numeric))

    def _is_wordy(self, i: int) -> bool:
        letters = self._over_numbers(i)
        return letters.count("w") >= max(letters.count("n"), 1)

    def _is_title(self, i: int) -> bool:
        row = self.rows[i]
        signature = self.signatures[i]
        if i == 0 and signature == "nn" and self.width > 2 and row[1].strip() == str(self.width):
            return True  # The numbers of rows and columns, as clustering benchmarks begin.
        if row[0].startswith("#") and self._is_wordy(i):
            return True
        is_one_cell = self.width > 1 and not any(map(str.strip, row[1:]))
        is_sparse = len(row) != self.width or is_one_cell
        return is_sparse and signature.count("w") > signature.count("n")

    def _names_units(self, i: int) -> bool:
        """Returns whether this is a line of units under a fuller line of words."""
        if i == 0 or not (self._fits(i - 1) and self._is_wordy(i - 1)):
            return False
        cells = self._filled(i)
        above = self._filled(i - 1)
        if self._has_expected(cells) and not self._has_expected(above):
            return False
        count = sum(bool(_UNIT.fullmatch(cell) or units.SYMBOL.fullmatch(cell)) for cell in cells)
        return len(above) >= len(cells) and 2 * count > len(cells)

    def _is_under_a_header(self, i: int) -> bool:
        """Returns whether this row has units or other words where the data has numbers."""
        if "n" in self.signatures[i] or len(self.rows[i]) != self.width:
            return False
        cells = set(map(str.strip, itertools.compress(self.rows[i], self.is_numeric)))
        return len(cells.difference(self.missing)) > 1 or self._names_units(i)

    def _filled(self, i: int) -> list[str]:
        return [cell.strip() for cell in self.rows[i][:_MOST_COLUMNS] if cell.strip()]

    def _has_expected(self, cells: list[str]) -> bool:
        return any(cell in self.expected for cell in cells)


def _unit(cell: str) -> str:
    quantity = units.split(cell)
    is_common = quantity and units.SYMBOL.fullmatch(quantity.unit)
    return units.singular(quantity.unit) if quantity and is_common else ""


def _form(cell: str) -> str:
    """Returns the same for all dates of one spelling, and for all amounts of one unit."""
    return re.sub(r"\d[\d.,]*", "0", cell) if re.match(r"\W?\d", cell) else cell


def _looks_like_data(header: list[str]) -> bool:
    """Returns whether it has numbers that are not in order, as years or wavelengths would be."""
    cells = header[:_MOST_COLUMNS]
    numbers = [float(cell) for cell in cells if re.fullmatch(r"-?\d+\.?\d*", cell)]
    rise = len(numbers) > 1 and numbers == sorted(set(numbers))
    fall = len(numbers) > 2 and numbers == sorted(set(numbers), reverse=True)
    return bool(numbers) and not rise and not fall


def _counts_up(cells: list[str]) -> bool:
    runs = ([str(i + start) for i in range(len(cells))] for start in (0, 1))
    return len(cells) > 1 and cells in runs


def _rises_evenly(cells: list[str]) -> bool:
    """Returns whether these are whole numbers in equal steps, as years and wavelengths are."""
    if len(cells) < 3 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return _counts_up(cells)
    steps = {int(later) - int(earlier) for earlier, later in itertools.pairwise(cells)}
    return len(steps) == 1 and min(steps) > 0


def _are_years(cells: list[str]) -> bool:
    are_years = all(re.fullmatch(r"(19|20)\d\d", cell.strip()) for cell in cells)
    return bool(cells) and are_years and cells == sorted(set(cells))


def _are_whole(cells: list[str]) -> bool:
    return not any("." in cell or "," in cell for cell in cells)
