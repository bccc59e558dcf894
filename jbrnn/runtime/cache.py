"""Compiled programs in the user's cache, so that a later process traces and compiles nothing.

The command and the estimators turn it on. JAX's own persistent cache is keyed by the lowered
program, and so still traces. This one is keyed by the call, and by all else that decides the
program. An entry is a checksum and a pickle: one that is damaged or cannot be loaded is missing.
Loading a pickle runs code, so only a folder and entries that are this user's alone are touched.
"""

import contextlib
import contextvars
import functools
import hashlib
import importlib.metadata
import io
import operator
import os
import pathlib
import pickle
import re
import secrets
import stat
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jaxlib import xla_client

from jbrnn.runtime import blas, device, process, xla_log

_MOST_BYTES = 2**30
_PACKAGES = {"jbrnn", "jax", "jaxlib", "numpy", "ml_dtypes", "builtins", "copyreg"}
_DEPENDENCIES = "jax", "jaxlib", "numpy", "ml_dtypes", "optax", "chex"
# JAX links these while it lowers a program. Without LAPACK, a loaded one would crash.
_LIBRARIES: dict[str, Callable[[], Any]] = {
    "lapack": blas.link,
    "mosaic_gpu": lambda: importlib.import_module("jax.experimental.mosaic.gpu"),
}

_settings = operator.itemgetter(
    *(name for name in jax.config.values if not re.search("cache|_log|transfer_guard", name))
)

_installed_version = functools.cache(importlib.metadata.version)

_enabled = contextvars.ContextVar("enabled", default=False)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Within it, this thread's programs use the cache."""
    token = _enabled.set(True)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_enabled() -> bool:
    return _enabled.get()


def settings() -> tuple[Any, ...]:
    """Returns the mesh and JAX's settings, apart from those that cannot change a program."""
    return _settings(jax.config.values), repr(jax.sharding.get_abstract_mesh()), _mesh_devices()


def entry(call: Any) -> pathlib.Path | None:
    """Returns the file for a call, or None where nothing on disk pins its code down.

    That is so if the call holds a user's code, or if our source has changed since its import.
    """
    base = jax.config.values["jax_compilation_cache_dir"] or os.environ.get("XDG_CACHE_HOME")
    is_bucket = "://" in (base or "")  # JAX's own cache serves those.
    if is_bucket or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    try:
        key = io.BytesIO()
        _KeyPickler(key).dump((call, _environment()))
        folder = pathlib.Path(base or "~/.cache", "jbrnn", "compiled").expanduser()
    except Exception:
        return None
    if not process.runs_the_source():  # Asked last, since the key has only now read the source.
        return None
    return folder / f"{hashlib.sha256(key.getvalue()).hexdigest()}.program"


def load(path: pathlib.Path) -> Compiled | None:
    try:
        (serialized, arguments, results), ids, libraries = pickle.loads(_read(path))
        for name in libraries:
            _LIBRARIES[name]()
        backend = device.default().client
        devices = {each.id: each for each in backend.devices()}
        with xla_log.without_false_alarms():  # The key has matched the processor's features.
            compiled = serialize_executable.deserialize_and_load(
                serialized, arguments, results, backend, [devices[i] for i in ids]
            )
    except Exception:
        return None
    return compiled


def compile_into(path: pathlib.Path | None, lowered: Lowered) -> Compiled:
    """Saves the program where it can. Past the size limit, those used longest ago make room."""
    if path is None:
        return lowered.compile()
    # A program that came from JAX's own cache would be saved without its kernels. An option that
    # changes nothing but that cache's key makes XLA compile it.
    unique: Any = {"xla_disable_hlo_passes": f"none-{secrets.token_hex(8)}"}
    compiled = lowered.compile(unique if jax.config.values["jax_compilation_cache_dir"] else None)
    with contextlib.suppress(Exception):
        executable: Any = compiled.runtime_executable()
        ids = [each.id for each in executable.local_devices()]
        libraries = set(re.findall(f"@({'|'.join(_LIBRARIES)})_", lowered.as_text()))
        content = pickle.dumps((serialize_executable.serialize(compiled), ids, libraries))
        _write(path, content)
    return compiled


def remember(fact: Any) -> None:
    """Notes something that it took a trace to find out, by an entry without a program."""
    path = entry(fact) if is_enabled() else None
    if path:
        with contextlib.suppress(OSError):
            _write(path, b"")


def remembers(fact: Any) -> bool:
    """Returns whether `remember` has noted this, in any process."""
    path = entry(fact) if is_enabled() else None
    if path:
        with contextlib.suppress(OSError):
            return _read(path) == b""
    return False


def _read(path: pathlib.Path) -> bytes:
    """Returns an entry's content, and marks it as used. Raises OSError if it is suspect."""
    _require_private(path.parent.stat())
    with open(path, "rb") as file:
        _require_private(os.fstat(file.fileno()))
        checksum = file.read(32)
        content = file.read()
    if checksum != _checksum(path, content):
        raise OSError(f"{path} is damaged.")
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def _write(path: pathlib.Path, content: bytes) -> None:
    if not process.runs_the_source():  # Tracing may have imported a module that was edited.
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _require_private(path.parent.stat())
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        _require_private(os.fstat(file.fileno()))
        file.truncate(0)
        file.write(_checksum(path, content) + content)
    _evict(path.parent)


def _require_private(status: os.stat_result) -> None:
    """Raises for a file or folder that another user owns or may write. Windows has no such bits."""
    if os.name != "posix":
        return
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("Another user may change this part of the cache.")


def _checksum(path: pathlib.Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _evict(folder: pathlib.Path) -> None:
    room = jax.config.values["jax_compilation_cache_max_size"]
    if room < 0:
        room = _MOST_BYTES
    entries = {path: path.stat() for path in folder.glob("*.program")}
    for path in sorted(entries, key=lambda path: entries[path].st_mtime, reverse=True):
        room -= entries[path].st_size
        if room < 0:
            path.unlink()


def _mesh_devices() -> tuple[int, ...]:
    """Returns the devices of a mesh that `jax.set_mesh` has set, in its order."""
    mesh = jax.sharding.get_mesh()
    return () if mesh.empty else tuple(each.id for each in mesh.devices.flat)


def _environment() -> tuple[Any, ...]:
    """Chunks and solvers follow the device's memory, and XLA's code the processor's features."""
    default = device.default()
    topology = xla_client.get_topology_for_devices([default]).fingerprint()
    machine = default, default.device_kind, default.client.platform_version, topology
    versions = sys.version, _source_digest(), *map(_version, _DEPENDENCIES)
    return versions, machine, device.memory(), settings(), os.environ.get("XLA_FLAGS")


def _version(package: str) -> str:
    """Returns the version that is imported, or else the one that tracing would import."""
    if package in sys.modules:
        return sys.modules[package].__version__
    return _installed_version(package)


@functools.cache
def _source_digest() -> bytes:
    """The package's own source stands for its version, which an edit does not change."""
    digest = hashlib.sha256()
    for path in process.source_files():
        digest.update(pathlib.Path(path).read_bytes())
    return digest.digest()


class _KeyPickler(pickle._Pickler):  # The one written in C fails on some large values if `fast`.
    """Equal values give equal bytes. Code counts by its name, where a version pins it down."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # Otherwise the bytes tell which of the values are one object.

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, jax.Device):
            return f"{value.platform} {value.id}"
        is_wrapper = callable(value) and hasattr(value, "__wrapped__")
        if not (is_wrapper or isinstance(value, type | types.FunctionType)):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        if name.partition(".")[0] not in ({"jbrnn"} if is_wrapper else _PACKAGES) or "<" in name:
            raise pickle.PicklingError(f"The name {name} does not say what its code is.")
        return name
