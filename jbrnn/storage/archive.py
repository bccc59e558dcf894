"""The container of model files and checkpoints: a zip file of JSON and plain .npy arrays.

The JSON is the *manifest*, which says what the arrays are. While a file is open, an error has one
of three causes. The file may be damaged, it may be sound but meet a `Refusal`, or the user's own
code may have failed. `reading` reports each in its own way.
"""

import contextlib
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, TypeAlias, TypeGuard

import jax
import numpy as np

from jbrnn.runtime import atomic, blame, device

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

VERSION = 1
MOST_BYTES = 2**36
MOST_MANIFEST_BYTES = 2**28

_MANIFEST = "jbrnn.json"
_ARRAY_HEADER_BYTES = 128
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
# What reading raises when the bytes, or the manifest's shape, are not what `write` left.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    TypeError,
    AttributeError,
    AssertionError,
    RuntimeError,
    OverflowError,
    ValueError,
    OSError,
)


class Refusal(ValueError):
    """A file that is valid, but cannot be loaded as asked."""


class _ErrorInUsersCode(Exception):
    """Carries an error of the user's own code past `reading`, which would blame the file."""


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Within `reading`, lets whatever goes wrong in the block come out as it is."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        error.add_note(f"This came from your own {what}, while a file was being loaded.")
        raise _ErrorInUsersCode(error) from None


class Archive:
    """An open file, whose version and size have been checked."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        if _MANIFEST not in zipped.namelist():
            raise Refusal("it is not a file that jbrnn.save wrote.")
        total = sum(entry.file_size for entry in zipped.infolist())
        _require_sizes(total, zipped.getinfo(_MANIFEST).file_size)
        memory = device.host_memory()
        if memory and total > memory:
            raise Refusal(f"it holds {total / 1e9:,.1f} GB, and memory is {memory / 1e9:,.1f} GB.")
        self.manifest = json.loads(zipped.read(_MANIFEST))
        version = self.manifest["version"]
        if version > VERSION:
            raise Refusal(
                f"it has format {version}, from a newer release. This one reads up to format "
                f"{VERSION}, so upgrade jbrnn."
            )

    def has_array(self, name: str) -> bool:
        return f"{name}.npy" in self._zipped.namelist()

    def array(self, name: str) -> np.ndarray:
        """Reads an array. Its header is checked first, lest it ask for more than the entry has."""
        entry = self._zipped.getinfo(f"{name}.npy")
        with self._zipped.open(entry) as stream:
            read_header = _HEADER_READERS[np.lib.format.read_magic(stream)]
            shape, _, dtype = read_header(stream)
            size = stream.tell() + math.prod(shape) * dtype.itemsize
            if dtype.kind not in "biuf" or size != entry.file_size:
                raise ValueError(f"{name} is not a whole array of numbers")
            stream.seek(0)
            array = np.lib.format.read_array(stream, allow_pickle=False)
        return array.astype(dtype.newbyteorder("="), copy=False)


def write(
    file: File, manifest: dict[str, Any], arrays: dict[str, np.ndarray], *, private: bool = False
) -> None:
    """Writes an archive. At a path, one that is `private` can be read by its owner alone."""
    text = json.dumps({"version": VERSION, **manifest}, separators=(",", ":")).encode()
    array_bytes = sum(array.nbytes + _ARRAY_HEADER_BYTES for array in arrays.values())
    _require_sizes(len(text) + array_bytes, len(text))
    opened: Any = contextlib.nullcontext(file)
    if _is_path(file):
        opened = atomic.writing(file, private=private)
    with opened as stream, zipfile.ZipFile(stream, "w") as zipped:
        # Entries made this way carry no date, so equal results give equal files.
        zipped.writestr(zipfile.ZipInfo(_MANIFEST), text)
        for name, array in arrays.items():
            with zipped.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


@contextlib.contextmanager
def reading(file: File, name: str = "the file") -> Iterator[Archive]:
    """Opens a file. Within the block, a fault of the file's becomes a ValueError that names it.

    Args:
        name: What to call a file that is already open.
    """
    with contextlib.ExitStack() as stack:
        stream: Any = file
        if _is_path(file):
            name = os.fspath(file)
            stream = stack.enter_context(open(name, "rb"))
        try:
            with _unzipped(stream) as zipped:
                yield Archive(zipped)
        except _ErrorInUsersCode as carrier:
            (original,) = carrier.args
            raise original from original.__cause__
        except Refusal as error:
            raise ValueError(f"Cannot load {name}: {error}") from None
        except _DAMAGE as error:
            if blame.is_the_systems(error) or isinstance(error, jax.errors.JaxRuntimeError):
                raise
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"Cannot load {name}: it is damaged ({cause}).") from error


def _unzipped(stream: Any) -> zipfile.ZipFile:
    start = stream.tell()
    begins_as_zip = stream.read(2) == b"PK"
    stream.seek(start)
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        if begins_as_zip:
            raise Refusal("it is cut short or damaged.") from None
        raise Refusal("it is not a file that jbrnn.save wrote.") from None


def _require_sizes(total_bytes: int, manifest_bytes: int) -> None:
    limits = [("data", total_bytes, MOST_BYTES), ("text", manifest_bytes, MOST_MANIFEST_BYTES)]
    for what, size, most in limits:
        if size > most:
            raise Refusal(f"{size / 1e9:,.2f} GB of {what} is over the {most / 1e9:,.2f} allowed.")


def _is_path(file: Any) -> TypeGuard[str | os.PathLike[str]]:
    """Returns True for a path and False for an open file, and raises for anything else."""
    if isinstance(file, str | os.PathLike):
        return True
    if hasattr(file, "seek"):
        return False
    raise ValueError(f"The first argument must be a path, not a {type(file).__name__}.")
