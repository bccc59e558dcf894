"""A fit's state on disk. docs/format.md describes the file."""

import base64
import dataclasses
import hashlib
import io
import os
import pathlib
import time
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jbrnn.core import checks
from jbrnn.core.trees import PyTree
from jbrnn.distributed.team import Team
from jbrnn.storage import archive

T = TypeVar("T")

Path: TypeAlias = str | os.PathLike[str] | None


@dataclasses.dataclass
class Checkpoint:
    """The first host reads and writes it, so the hosts need no common file system."""

    path: Path
    seconds: float
    team: Team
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
        if self.team.rank == 0 and not writable:
            raise ValueError(f"checkpoint must name a file in a folder that can be written: {path}")

    def read(self, like: T) -> T | None:
        """The saved state, with the structure of `like`, if there is one and it is this fit's."""
        if self.path is None or (text := self.team.ask(self._contents)[0]) is None:
            return None
        stream = io.BytesIO(base64.b64decode(text))
        with archive.reading(stream, os.fspath(self.path)) as file:
            if "checkpoint" not in file.manifest:
                raise archive.Refusal("it is a result and not a checkpoint. Choose another path.")
            saved, own = file.manifest["checkpoint"], self.identity
            if differing := [name for name in own if not _same(name, saved.get(name), own[name])]:
                differing = ["dtype"] if "dtype" in differing else differing  # It changes others.
                raise archive.Refusal(
                    f"it is the checkpoint of a fit that differs in its {', '.join(differing)}. "
                    "Delete it, or choose another path."
                )
            return jax.tree.map_with_path(lambda path, _: file.array(_name(path)), like)

    def keep(self, state: Callable[[], PyTree], *, now: bool = False) -> None:
        """Replaces the file, if that is due."""
        due = now or time.monotonic() - self._written >= self.seconds
        if self.path is not None and self.team.rank == 0 and due:
            named = jax.tree.leaves_with_path(jax.device_get(state()))
            arrays = {_name(path): np.asarray(leaf) for path, leaf in named}
            archive.write(self.path, {"checkpoint": self.identity}, arrays)
            self._written = time.monotonic()

    def _contents(self) -> str | None:
        assert self.path is not None
        if self.team.rank or not os.path.exists(self.path):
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


def numbers(settings: Any) -> dict[str, float]:
    """A dataclass of scalars, as JSON."""
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {name: float(value) for name, value in jax.device_get(values).items()}


def _same(name: str, saved: Any, own: Any) -> bool:
    """A user's code is known by some of its outputs, which another device may round otherwise."""
    if name == "code" and np.shape(saved) == np.shape(own):
        return np.allclose(saved, own, 1e-3, 1e-3, equal_nan=True)
    return saved == own


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
