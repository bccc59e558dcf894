"""From a file, packed or not, to its bytes or its text, within the limits on size."""

import codecs
import contextlib
import io
import os
import pathlib
import zipfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from jbrnn.tables import limits
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.messages import blaming, listed, note, setting

_PACKED = ".gz", ".bz2", ".xz", ".zip"
_PACKED_BY_R = ".rdata", ".rda", ".rds"
_UNICODE = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"
# Those in which Windows saves a table. With rarer ones on offer, these are often mistaken.
_CODE_PAGES = *(f"cp{number}" for number in range(1250, 1257)), "gb18030", "cp932", "cp949"
_BLOCK = 2**24  # Bytes
_SAMPLE = 2**16


class Decoded(NamedTuple):
    utf8: bytes
    code_page: str | None  # The file's encoding, unless that is Unicode.


def ending(path: str) -> str:
    """Returns that of the file itself, or of the one that is packed in it."""
    file = pathlib.PurePath(path.lower())
    if file.suffix == ".zip":
        return pathlib.PurePath(_member(path).filename.lower()).suffix
    return (file.with_suffix("") if file.suffix in _PACKED else file).suffix


def is_packed(path: str) -> bool:
    return path.lower().endswith(_PACKED)


def content(path: str, *, is_text: bool = True) -> bytes:
    """Returns the unpacked bytes. Their number is foreseen from the share read so far."""
    blocks = []
    cells = 0.0
    line_length = 0
    with _opened(path) as (file, stream):
        while True:
            with blaming(path, "packed as it seems to be"):
                block = stream.read(_BLOCK)
            blocks.append(block)
            if len(block) < _BLOCK:
                return b"".join(blocks)
            line_length = 0 if b"\n" in block or b"\r" in block else line_length + _BLOCK
            if is_text and line_length >= limits.MOST_LINE:
                raise too_long(path)
            cells += _BLOCK * (_cells_a_byte(block[-_SAMPLE:]) if is_text else 1 / 8)
            growth = os.path.getsize(path) / file.tell()
            limits.require_room(path, cells * growth, len(blocks) * _BLOCK * growth)
            if stream is file and not (is_text and line_length):
                file.seek(0)  # Reading it in one piece saves a copy.
                return file.read()


def decoded(path: str, dialect: Dialect) -> Decoded:
    """Returns a file's text, in the dialect's encoding or else in the one that chardet finds."""
    data = content(path).removesuffix(b"\x1a")  # DOS ends a text with Ctrl-Z.
    encoding = _encoding(path, data, dialect)
    if encoding != "ascii":
        with _as_text(path):
            data = data.decode(encoding).removeprefix("\ufeff").encode()
    if b"\0" in data[:_SAMPLE]:
        raise _not_text(path)
    return Decoded(data, None if encoding in _UNICODE else encoding)


def lines(path: str, dialect: Dialect) -> Iterator[str]:
    """Yields the lines of a file that is too large to hold. Its start shows the encoding."""
    with _opened(path) as (_, stream), blaming(path, "packed as it seems to be"):
        first_lines = stream.read(_BLOCK) + stream.readline(_BLOCK)
    encoding = _encoding(path, first_lines, dialect).replace("ascii", "utf-8")
    with (
        _opened(path) as (_, stream),
        blaming(path, f"text in {encoding}"),
        io.TextIOWrapper(stream, encoding) as file,
    ):
        yield from (line.removeprefix("\ufeff") for line in file)


def start(path: str) -> str:
    """Returns the first ASCII characters, whatever the encoding."""
    with _opened(path) as (_, stream), blaming(path, "packed as it seems to be"):
        return stream.read(400).decode("ascii", "ignore").replace("\0", "")


def too_long(path: str) -> ValueError:
    return ValueError(f"{path} has a line of over {limits.MOST_LINE:,} characters, the limit.")


def _encoding(path: str, data: bytes, dialect: Dialect) -> str:
    """Returns Python's name for the encoding. A code page is a guess, and so gets a note."""
    if dialect.encoding:
        return codecs.lookup(dialect.encoding).name.replace("ascii", "utf-8")
    if data.isascii() and b"\0" not in data[:_SAMPLE]:
        return "ascii"  # There is nothing to detect, and chardet takes 0.1 s to start.
    import chardet

    candidates = [*_UNICODE, *([dialect.code_page] if dialect.code_page else _CODE_PAGES)]
    # All of it counts, since a first accent may come at the very end.
    guess = chardet.detect(data, max_bytes=len(data), include_encodings=candidates)["encoding"]
    if guess is None:
        raise _not_text(path)
    encoding = codecs.lookup(guess).name
    if encoding not in (*_UNICODE, dialect.code_page):
        note(f"{path} is read as {guess}. If its text looks wrong, pass {setting('encoding')}.")
    return encoding


@contextlib.contextmanager
def _as_text(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise _not_text(path) from None


def _not_text(path: str) -> ValueError:
    return ValueError(
        f"{path} cannot be read as text. Give its encoding with {setting('encoding')}; or, if it "
        "is another kind of file, give it its ending, such as .xlsx, .parquet or .gz."
    )


def _cells_a_byte(sample: bytes) -> float:
    separators = max(len(sample.split()), *(sample.count(sep) for sep in b",;\t|"))
    return min(separators + sample.count(b"\n"), len(sample) / 2) / len(sample)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields the file, and the stream of what it holds."""
    with open(path, "rb") as file, contextlib.ExitStack() as stack:
        stream: IO[bytes]
        if path.lower().endswith(".zip"):
            member = _member(path)
            with blaming(path, "a zip file that can be opened"):
                stream = stack.enter_context(zipfile.ZipFile(file)).open(member)
        elif path.lower().endswith((*_PACKED, *_PACKED_BY_R)):
            import xopen

            stream = xopen.xopen(file, "rb", threads=0)
        else:
            stream = file
        yield file, stream


def _member(path: str) -> zipfile.ZipInfo:
    """Returns the one file in a zip file, besides the hidden ones that macOS adds."""
    with blaming(path, "a zip file"), zipfile.ZipFile(path) as archive:
        files = [entry for entry in archive.infolist() if not entry.is_dir()]
    files = [entry for entry in files if not pathlib.PurePath(entry.filename).name.startswith(".")]
    if len(files) != 1:
        names = listed(entry.filename for entry in files) or "no file"
        raise ValueError(f"{path} holds {names}. Unpack it, and give the one table to read.")
    return files[0]
