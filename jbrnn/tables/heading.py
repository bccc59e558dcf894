"""The top of a table: its titles, and whether lines name the columns and their units."""

import collections
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from jbrnn.tables import numerals, units
from jbrnn.tables.identifiers import TITLE
from jbrnn.tables.messages import listed, note

Record: TypeAlias = tuple[int, list[str]]  # A line's number and its cells.

_LOOKED_AT = 200  # Columns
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
    """Reads the first records. `wanted` is the user's word on a header, and `expected` its names.

    A header has words where the rows under it have numbers.
    """
    width, rows = usual_width(head), [cells for _, cells in head]
    # 400nm is a number only over a column of nanometres.
    last = (pair for row in rows[1:][-2:] for pair in enumerate(row[:_LOOKED_AT]))
    measured = {(j, unit) for j, cell in last if (unit := _unit(cell.strip()))}

    def kinds(cells: list[str]) -> str:
        """A letter a cell: n for a number, w for a word, and - for a gap."""
        return "".join(
            "-" if c in missing else "wn"[numerals.is_number(c) or (j, _unit(c)) in measured]
            for j, c in enumerate(map(str.strip, cells[:_LOOKED_AT]))
        )

    def fits(i: int) -> bool:
        return len(rows[i]) >= width - 1 and not any(map(str.strip, rows[i][width:]))

    def under_numbers(i: int) -> str:
        own = "-" * (len(rows[i]) < width) + shapes[i]  # R writes no name over its row names.
        return "".join(kind for kind, number in zip(own, numeric, strict=False) if number)

    def wordy(i: int) -> bool:
        return under_numbers(i).count("w") >= max(under_numbers(i).count("n"), 1)

    def is_title(i: int) -> bool:
        if i == 0 and shapes[0] == "nn" and width > 2 and rows[0][1].strip() == str(width):
            return True  # The numbers of rows and columns, as clustering benchmarks begin.
        sparse = len(rows[i]) != width or (width > 1 and not any(map(str.strip, rows[i][1:])))
        commented = rows[i][0].startswith("#") and wordy(i)
        return commented or (sparse and shapes[i].count("w") > shapes[i].count("n"))

    def names_units(i: int) -> bool:
        """Whether a line of units lies under a fuller line of words."""
        cells, over = ([c.strip() for c in rows[k][:_LOOKED_AT] if c.strip()] for k in (i, i - 1))
        asked = any(c in expected for c in cells) and not any(c in expected for c in over)
        marked = sum(bool(_UNIT.fullmatch(c) or units.SYMBOL.fullmatch(c)) for c in cells)
        under_words = i > 0 and fits(i - 1) and wordy(i - 1) and len(over) >= len(cells)
        return under_words and not asked and 2 * marked > len(cells)

    def headed(i: int) -> Heading:
        """Passes over lines of words between the header and the numbers."""
        start = i + 1
        while start < min(end, i + 3) and "n" not in shapes[start] and len(rows[start]) == width:
            words = {c.strip() for c, a in zip(rows[start], numeric, strict=False) if a} - {
                *missing
            }
            if len(words) < 2 and not names_units(start):
                break
            told = listed(filter(None, map(str.strip, rows[start])), 4)
            note(f"{path}: line {head[start][0]}, {told}, is taken for units and left out.")
            start += 1
        if not wanted and _like_data(rows[i]):
            note(
                f"{path}: the header on line {head[i][0]}, {listed(rows[i], 4)}, looks like data. "
                f"If it names no columns, pass --skip {head[i][0]}."
            )
        return Heading(rows[i], start)

    shapes = list(map(kinds, rows))
    body = [shape for shape, row in zip(shapes, rows, strict=True) if len(row) == width]
    lower = zip(*body[len(body) // 2 :], strict=True)
    numeric = [column.count("n") >= max(column.count("w"), 1) for column in lower]
    top = range(min(len(rows), 50))
    first = next((i for i in top if not is_title(i)), 0)
    if wanted is False:
        return Heading(None, first)
    data = (i for i in top if not is_title(i) and "n" in under_numbers(i) and not wordy(i))
    end = next(data, first if not any(numeric) else top[-1])
    above = [i for i in range(end + 1) if fits(i) and not (i < end and names_units(i))]
    if known := [i for i in above if any(c.strip("# \t") in expected for c in rows[i])]:
        return headed(known[-1])
    if filled := {i: len(shapes[i].replace("-", "")) for i in above if wordy(i)}:
        best = [i for i in filled if filled[i] == max(filled.values())]
        if "n" not in shapes[best[0]]:  # A line with a number under it is a row with a stray word.
            best = [i for i in best if "n" not in shapes[i]]
        if len(best) > 1 and not all(rows[i][0].startswith("#") for i in best[:-1]):
            highest, lowest = head[best[0]][0], head[best[-1]][0]
            raise ValueError(
                f"{path}: line {highest} or {lowest} could be the header. Skip a title with --skip "
                f"{lowest - 1}, or remove a second line of names or units."
            )
        if wanted or filled[best[-1]] > 1 or width < 3:
            return headed(best[-1])
    cells, rest = [cell.strip() for cell in rows[first]], rows[first + 1 :]
    counting = _counts(cells[1:] if shapes[first][0] != "n" else cells)
    of_years = shapes[first][0] == "w" and width > 2 and _years(cells[1:])
    of_years = of_years and not any(_years(row[1:2]) for row in rest[:5])
    if not any(numeric):
        pairs = (pair for row in rest for pair in zip(cells, row, strict=False))
        recurs = any(_form(a) == _form(b.strip()) for a, b in pairs)
        wanted = wanted or not recurs
    elif (cells[0] and TITLE.fullmatch(cells[0])) or (counting and not cells[0]) or of_years:
        wanted = True
    elif not wanted and (
        (counting and width > 2) or (_steps(cells) and not all(map(_whole, rest)))
    ):
        raise ValueError(
            f"{path}: line {head[first][0]} counts up from {cells[0]}, so it could be a header or "
            "a row. Pass --header or --no-header."
        )
    return Heading(rows[first], first + 1) if wanted else Heading(None, first)


def _unit(cell: str) -> str:
    found = units.split(cell)
    return units.singular(found.unit) if found and units.SYMBOL.fullmatch(found.unit) else ""


def _form(cell: str) -> str:
    """The same for all dates of one spelling, and for all amounts of one unit."""
    return re.sub(r"\d[\d.,]*", "0", cell) if re.match(r"\W?\d", cell) else cell


def _like_data(header: list[str]) -> bool:
    """Whether it has numbers that are not in order, as years or wavelengths would be."""
    numbers = [float(cell) for cell in header[:_LOOKED_AT] if re.fullmatch(r"-?\d+\.?\d*", cell)]
    rising = len(numbers) > 1 and numbers == sorted(set(numbers))
    falling = len(numbers) > 2 and numbers == sorted(set(numbers), reverse=True)
    return bool(numbers) and not rising and not falling


def _counts(cells: list[str]) -> bool:
    runs = ([str(i + start) for i in range(len(cells))] for start in (0, 1))
    return len(cells) > 1 and cells in runs


def _steps(cells: list[str]) -> bool:
    """Whole numbers that rise evenly, as years and wavelengths do."""
    if len(cells) < 3 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return _counts(cells)
    steps = {int(b) - int(a) for a, b in itertools.pairwise(cells)}
    return len(steps) == 1 and min(steps) > 0


def _years(cells: list[str]) -> bool:
    are_years = all(re.fullmatch(r"(19|20)\d\d", cell.strip()) for cell in cells)
    return bool(cells) and are_years and cells == sorted(set(cells))


def _whole(cells: list[str]) -> bool:
    return not any("." in cell or "," in cell for cell in cells)
