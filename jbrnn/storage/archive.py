"""The container: a zip file of one JSON manifest and plain .npy arrays."""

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
_HEADERS = {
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


class _Passing(Exception):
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
        raise _Passing(error) from None


class Archive:
    """An open file, whose version and size have been checked."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self.zipped = zipped
        if _MANIFEST not in zipped.namelist():
            raise Refusal("it is not a file that jbrnn.save wrote.")
        total = sum(entry.file_size for entry in zipped.infolist())
        _require_size(total, zipped.getinfo(_MANIFEST).file_size)
        if total > (room := device.host_memory() or total):
            raise Refusal(f"it holds {total / 1e9:,.1f} GB, and memory is {room / 1e9:,.1f} GB.")
        self.manifest = json.loads(zipped.read(_MANIFEST))
        if (version := self.manifest["version"]) > VERSION:
            raise Refusal(
                f"it has format {version}, from a newer release. This one reads up to format "
                f"{VERSION}, so upgrade jbrnn."
            )

    def has_array(self, name: str) -> bool:
        return f"{name}.npy" in self.zipped.namelist()

    def array(self, name: str) -> np.ndarray:
        """The header is checked first, so that it cannot ask for more than the entry holds."""
        entry = self.zipped.getinfo(f"{name}.npy")
        with self.zipped.open(entry) as stream:
            shape, _, dtype = _HEADERS[np.lib.format.read_magic(stream)](stream)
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
    _require_size(len(text) + sum(a.nbytes + 128 for a in arrays.values()), len(text))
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
    """Opens a file. A fault of its own in the block comes out as a ValueError that names it."""
    name = os.fspath(file) if _is_path(file) else name
    with open(name, "rb") if _is_path(file) else contextlib.nullcontext(file) as stream:
        try:
            with _unzipped(stream) as zipped:
                yield Archive(zipped)
        except _Passing as passing:
            raise passing.args[0] from passing.args[0].__cause__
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
        cause = (
            "is cut short or damaged" if begins_as_zip else "is not a file that jbrnn.save wrote"
        )
        raise Refusal(f"it {cause}.") from None


def _require_size(total: int, manifest: int) -> None:
    for size, most, what in (total, MOST_BYTES, "data"), (manifest, MOST_MANIFEST_BYTES, "text"):
        if size > most:
            raise Refusal(f"{size / 1e9:,.2f} GB of {what} is over the {most / 1e9:,.2f} allowed.")


def _is_path(file: Any) -> TypeGuard[str | os.PathLike[str]]:
    if not isinstance(file, str | os.PathLike) and not hasattr(file, "seek"):
        raise ValueError(f"The first argument must be a path, not a {type(file).__name__}.")
    return isinstance(file, str | os.PathLike)
