"""Text with a separator between its cells."""

import codecs
import contextlib
import csv
import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from typing import IO

from jbrnn.cli.tables import grid, heading, numerals
from jbrnn.cli.tables.heading import Record
from jbrnn.cli.tables.table import Dialect, Table, require_room

MOST_LINE = 2**26  # Characters

_SEPARATORS = ("\t", ";", ",", "|", " ")
_NONE = "\x1f"  # For a single column: a separator that no table holds.
_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "none": _NONE}


def read(path: str, dialect: Dialect, expected: Collection[str]) -> Table:
    sep = _WORDS.get(dialect.sep or "", dialect.sep)
    if sep is not None and (len(sep) != 1 or sep in '"\r\n'):
        raise ValueError(f"--sep must be one character, tab, space or none, not {sep!r}.")
    try:
        return _read(path, dialect, sep, expected, dialect.encoding or _encoding(path))
    except UnicodeError:
        if dialect.encoding or _encoding(path) != "utf-8-sig":
            raise _undecodable(path) from None
    try:
        return _read(path, dialect, sep, expected, "cp1252")
    except UnicodeError:
        raise _undecodable(path) from None


def _read(
    path: str, dialect: Dialect, sep: str | None, expected: Collection[str], encoding: str
) -> Table:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        file = open(path, encoding=encoding, newline="")  # noqa: SIM115
    except LookupError:
        raise ValueError(f"--encoding: {encoding!r} is not known. Try utf-8 or cp1252.") from None
    with file:
        lines, sample, size = itertools.islice(_lines(path, file), dialect.skip, None), [], 0
        for line in lines:
            sample.append(line)
            size += len(line)
            if len(sample) == 400 or (size > 2**18 and len(sample) >= 12):
                break
        if any("\0" in line for line in sample):
            raise _undecodable(path)
        sep = sep or _separator(sample, dialect.decimal)
        cells = sum(len(line.split(None if sep == " " else sep)) for line in sample)
        total = os.path.getsize(path) / (2 if encoding.startswith("utf-16") else 1)
        require_room(path, cells * total / max(size, 1), total)
        records = _records(path, itertools.chain(sample, lines), sep, dialect.skip)
        return grid.table(path, records, dataclasses.replace(dialect, sep=sep), expected, "line")


def _encoding(path: str) -> str:
    with open(path, "rb") as file:
        start = file.read(2)
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(0), "utf-8-sig")


def _undecodable(path: str) -> ValueError:
    return ValueError(
        f"{path} cannot be read as text. Give its encoding with --encoding; or, if it is another "
        "kind of file, give it its ending: .xlsx, .parquet, .npy or .bed."
    )


def _lines(path: str, file: IO[str]) -> Iterator[str]:
    while line := file.readline(MOST_LINE + 1):
        if len(line) > MOST_LINE:
            raise ValueError(f"{path} has a line of over {MOST_LINE:,} characters, the limit.")
        yield line


def _records(path: str, lines: Iterable[str], sep: str, skipped: int = 0) -> Iterator[Record]:
    if sep == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, before = csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=True), 0
    try:
        for cells in reader:
            yield skipped + before + 1, cells
            before = reader.line_num
    except csv.Error:
        raise ValueError(
            f"{path}, line {skipped + before + 1}: a quotation mark is not closed where its cell "
            f"ends, or a cell has over {csv.field_size_limit():,} characters."
        ) from None


def _separator(sample: list[str], decimal: str | None) -> str:
    """The one that cuts the most lines into equally many cells, and the most text into numbers."""
    sample = [line[:20_000] + "\n" * (len(line) > 20_000) for line in sample]
    cut = any(len(line) > 20_000 for line in sample)

    def score(sep: str) -> float:
        head: list[Record] = []
        with contextlib.suppress(ValueError):  # The sample may end within quotation marks.
            head.extend(r for r in _records("", sample, sep) if any(map(str.strip, r[1])))
        if not head or ((width := heading.usual_width(head)) == 1) != (sep == _NONE):
            return 0
        body = [cell for _, cells in head[len(head) // 2 :][:50] for cell in cells[:50]]
        numbers = sum(map(len, filter(numerals.is_number, body))) / max(sum(map(len, body)), 1)
        if sep == _NONE:  # Words with a comma are a header of several columns.
            several = any("," in cell and not numerals.is_number(cell) for _, (cell, *_) in head)
            return 1 + numbers if numbers > 0.5 and not several else 0.7
        alike = 1 if cut else sum(len(cells) == width for _, cells in head) / len(head)
        return alike * (1 + numbers) if numbers or sep != " " else 0.6 * alike

    candidates = [sep for sep in (*_SEPARATORS, _NONE) if sep != decimal]
    return max(candidates, key=score)
