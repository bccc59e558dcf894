"""A fit's state on disk. docs/format.md describes the file."""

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
from jbrnn.storage import archive, code, records

T = TypeVar("T")

Path: TypeAlias = str | os.PathLike[str] | None


@dataclasses.dataclass
class Checkpoint:
    """The first host reads and writes it, so the hosts need no common file system."""

    processes: Processes
    path: Path
    seconds: float
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the fit, as JSON.
    _written: float = -np.inf

    def __post_init__(self) -> None:
        checks.within("checkpoint_seconds", self.seconds, 0)
        if self.path is None:
            return
        if not isinstance(self.path, str | os.PathLike):
            raise ValueError(f"checkpoint must be a file's path, not {self.path!r}.")
        path = pathlib.Path(self.path)
        writable = not path.is_dir() and os.access(path.resolve().parent, os.W_OK)
        if self.processes.rank == 0 and not writable:
            raise ValueError(f"checkpoint must name a file in a folder that can be written: {path}")

    def saved_identity(self) -> dict[str, Any]:
        """Returns that of the fit in the file, which is empty if there is no such fit."""

        def on_first_host() -> dict[str, Any]:
            if self.path is None or self.processes.rank or not os.path.exists(self.path):
                return {}
            with archive.reading(self.path) as file:
                return dict(file.manifest.get("checkpoint", {}))

        return self.processes.ask(on_first_host)[0] if self.path is not None else {}

    def read(self, keys: T, defaults: Mapping[str, Any] | None = None) -> T | None:
        """Returns the arrays under a tree of keys, if there is a file and it is this fit's.

        Args:
            defaults: The values of any keys that a file need not have.
        """
        if self.path is None or (text := self.processes.ask(self._contents)[0]) is None:
            return None
        stream = io.BytesIO(base64.b64decode(text))
        with archive.reading(stream, os.fspath(self.path)) as file:
            if "checkpoint" not in file.manifest:
                raise archive.Refusal("it is a result and not a checkpoint. Choose another path.")
            if differing := _differences(file.manifest["checkpoint"], self.identity):
                differing = ["dtype"] if "dtype" in differing else differing  # It changes others.
                raise archive.Refusal(
                    f"it is the checkpoint of a fit that differs in its {', '.join(differing)}. "
                    "Delete it, or choose another path."
                )
            absent = {key: a for key, a in (defaults or {}).items() if not file.has_array(key)}
            return jax.tree.map(lambda key: absent[key] if key in absent else file.array(key), keys)

    def write(self, keyed: Callable[[], tuple[PyTree, PyTree]], *, now: bool = False) -> None:
        """Replaces the file, if that is due, with the keys and the arrays of `keyed`."""
        due = now or time.monotonic() - self._written >= self.seconds
        if self.path is not None and self.processes.rank == 0 and due:
            keys, values = map(jax.tree.leaves, keyed())
            arrays = dict(zip(keys, map(np.asarray, jax.device_get(values)), strict=True))
            archive.write(self.path, {"checkpoint": self.identity}, arrays, private=True)
            self._written = time.monotonic()

    def _contents(self) -> str | None:
        assert self.path is not None
        if self.processes.rank or not os.path.exists(self.path):
            return None
        with archive.reading(self.path):  # Which refuses a foreign file before all of it is read.
            return base64.b64encode(pathlib.Path(self.path).read_bytes()).decode()


def digest(tree: PyTree) -> str:
    """Of some arrays' values."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        values = jax.device_get(jax.random.key_data(leaf) if is_key else leaf)
        hashed.update(np.ascontiguousarray(values, "<f8").data)
    return hashed.hexdigest()[:16]


def numbers(settings: Any, besides: Collection[str] = ()) -> dict[str, float]:
    """A dataclass of scalars, as JSON."""
    names = (field.name for field in dataclasses.fields(settings))
    values = {name: getattr(settings, name) for name in names if name not in besides}
    return {name: float(value) for name, value in jax.device_get(values).items()}


def describe(value: Any) -> str | None:
    """A hash of settings and parts, by their keys in a model file or their classes and fields."""
    if value is None:
        return None
    plain = jax.tree.map(lambda a: jax.device_get(a).tolist() if hasattr(a, "dtype") else a, value)
    text = json.dumps(records.encode(plain, {}, load=False))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Returns the names of the settings in which a checkpoint differs from the current fit.

    Details count as far as the file has them. Another device may round a probe of code otherwise.
    """
    details = saved.get("details", {})
    differing = [name for name in details if details[name] != current.get("details", {}).get(name)]
    for name, value in current.items():
        is_close = name.endswith("code") and code.same(value, saved.get(name))
        if name != "details" and value != saved.get(name) and not is_close:
            differing.append(name)
    return [*dict.fromkeys(differing)]
