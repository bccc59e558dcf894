"""A fit's state on disk. docs/format.md describes the file.

A fit's *identity* is a dict of all that decides its result, as JSON. A checkpoint holds the
identity of the fit that wrote it, and no other fit may go on from it.
"""

import base64
import dataclasses
import hashlib
import io
import json
import os
import pathlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jbrnn.core import checks
from jbrnn.core.trees import PyTree
from jbrnn.distributed.processes import Processes
from jbrnn.storage import archive, probes, records

T = TypeVar("T")

Path: TypeAlias = str | os.PathLike[str] | None

_HASH_DIGITS = 16


@dataclasses.dataclass
class Checkpoint:
    """A fit's file. The first host alone reads and writes it, so no file system need be shared.

    Attributes:
        path: Where the file is. With None, there is nothing to read and nothing is written.
        seconds: The least time between two writes, apart from the last.
    """

    processes: Processes
    path: Path
    seconds: float
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    _last_write: float = -np.inf

    def __post_init__(self) -> None:
        checks.within("checkpoint_seconds", self.seconds, 0)
        if self.path is None:
            return
        if not isinstance(self.path, str | os.PathLike):
            raise ValueError(f"checkpoint must be a file's path, not {self.path!r}.")
        path = pathlib.Path(self.path)
        is_writable = not path.is_dir() and os.access(path.resolve().parent, os.W_OK)
        if self.processes.rank == 0 and not is_writable:
            raise ValueError(f"checkpoint must name a file in a folder that can be written: {path}")

    def saved_identity(self) -> dict[str, Any]:
        """Returns the identity of the fit in the file, which is empty if there is no such fit."""
        return self._from_first_host(_identity_in) or {}

    def read(self, keys: T, defaults: Mapping[str, Any] | None = None) -> T | None:
        """Returns the file's array for each key in a tree of keys, or None if there is no file.

        Args:
            defaults: The values of any keys that a file need not have.

        Raises:
            ValueError: If the file is not this fit's checkpoint.
        """
        text = self._from_first_host(_contents_as_text)
        if self.path is None or text is None:
            return None
        stream = io.BytesIO(base64.b64decode(text))
        with archive.reading(stream, os.fspath(self.path)) as file:
            self._require_this_fit(file.manifest)

            def array_of(key: str) -> Any:
                if defaults and key in defaults and not file.has_array(key):
                    return defaults[key]
                return file.array(key)

            return jax.tree.map(array_of, keys)

    def write(
        self, keys_and_arrays: Callable[[], tuple[PyTree, PyTree]], *, now: bool = False
    ) -> None:
        """Replaces the file, if that is due or is asked for `now`.

        Args:
            keys_and_arrays: Gives two trees of one structure. It is called only for a write.
        """
        is_due = now or time.monotonic() - self._last_write >= self.seconds
        if self.path is None or self.processes.rank != 0 or not is_due:
            return
        keys, values = keys_and_arrays()
        arrays = [np.asarray(value) for value in jax.device_get(jax.tree.leaves(values))]
        by_key = dict(zip(jax.tree.leaves(keys), arrays, strict=True))
        archive.write(self.path, {"checkpoint": self.identity}, by_key, private=True)
        self._last_write = time.monotonic()

    def _from_first_host(self, read: Callable[[pathlib.Path], T]) -> T | None:
        """Returns to every host what the first one reads from the file, if there is a file."""
        if self.path is None:
            return None
        path = pathlib.Path(self.path)

        def answer() -> T | None:
            if self.processes.rank == 0 and path.exists():
                return read(path)
            return None

        return self.processes.ask(answer)[0]

    def _require_this_fit(self, manifest: dict[str, Any]) -> None:
        if "checkpoint" not in manifest:
            raise archive.Refusal("it is a result and not a checkpoint. Choose another path.")
        differing = _differences(manifest["checkpoint"], self.identity)
        if "dtype" in differing:  # Other entries then differ only because of that.
            differing = ["dtype"]
        if differing:
            raise archive.Refusal(
                f"it is the checkpoint of a fit that differs in its {', '.join(differing)}. "
                "Delete it, or choose another path."
            )


def hash_of_arrays(tree: PyTree) -> str:
    """Returns a hash of the values of a tree's arrays and keys, whatever their dtypes are."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        hashed.update(np.ascontiguousarray(jax.device_get(leaf), "<f8").data)
    return hashed.hexdigest()[:_HASH_DIGITS]


def hash_of_settings(settings: Any) -> str | None:
    """Returns a hash of settings or parts, or None for None.

    A built-in part counts by its record in a model file, and any other by its class and fields.
    """

    def as_list(leaf: Any) -> Any:
        if hasattr(leaf, "dtype"):
            return jax.device_get(leaf).tolist()
        return leaf

    if settings is None:
        return None
    text = json.dumps(records.describe(jax.tree.map(as_list, settings)))
    return hashlib.sha256(text.encode()).hexdigest()[:_HASH_DIGITS]


def scalar_fields(settings: Any, besides: Collection[str] = ()) -> dict[str, float]:
    """Returns the fields of a dataclass of scalars as floats, by name."""
    names = [field.name for field in dataclasses.fields(settings) if field.name not in besides]
    values = jax.device_get({name: getattr(settings, name) for name in names})
    return {name: float(value) for name, value in values.items()}


def _identity_in(path: pathlib.Path) -> dict[str, Any]:
    with archive.reading(path) as file:
        return dict(file.manifest.get("checkpoint", {}))


def _contents_as_text(path: pathlib.Path) -> str:
    with archive.reading(path):  # This refuses a foreign file before all of it is read.
        return base64.b64encode(path.read_bytes()).decode()


def _differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Returns the names of the entries in which a checkpoint's identity differs from the fit's.

    The "details" count only as far as the file has them. An entry whose name ends in "code" is a
    probe of the user's code, which another device may round differently.
    """
    differing = []
    for name, value in saved.get("details", {}).items():
        if value != current.get("details", {}).get(name):
            differing.append(name)
    for name, value in current.items():
        if name == "details" or name in differing or value == saved.get(name):
            continue
        if name.endswith("code") and probes.agree(value, saved.get(name)):
            continue
        differing.append(name)
    return differing
