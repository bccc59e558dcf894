"""What a program is tuned for: the kind of device, and how much memory it has."""

import contextlib
import dataclasses
import functools
import operator
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.runtime import process

P = ParamSpec("P")
T = TypeVar("T")

HAS_PALLAS_KERNELS = jax.__version_info__ >= (0, 11)

_CGROUPS = pathlib.Path("/sys/fs/cgroup")
_OWN_CGROUPS = pathlib.Path("/proc/self/cgroup")


def default() -> jax.Device:
    process.require_threads()
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def of_data(function: Callable[P, T]) -> Callable[P, T]:
    """Makes the device that holds an entry point's arguments the default one during the call.

    JAX runs a program where its committed arrays are. The rest of this module asks about the
    default device, which is also part of the key of JAX's caches.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        process.require_threads()
        holder = next(filter(None, map(_holder, _candidates((args, kwargs)))), None)
        try:
            if holder is None or holder == default():
                return function(*args, **kwargs)
            with jax.default_device(holder):
                return function(*args, **kwargs)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error) and not on_cpu():
                error.add_note(share_of_memory().strip())
            raise

    return call


def _candidates(value: Any) -> Iterator[Any]:
    """Whatever may be an array or a device: of a result the first, and of a list no numbers."""
    if dataclasses.is_dataclass(value):
        yield from jax.tree.leaves(value)[:1]
    elif not isinstance(value, tuple | list | dict):
        yield value
    elif not (isinstance(value, list) and value and isinstance(value[0], list | int | float | str)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _candidates(part)


def _holder(value: Any) -> jax.Device | None:
    """The local device that a value is committed to. Under `jit`, only a mesh can tell."""
    if isinstance(value, jax.core.Tracer):
        kind = getattr(jax.typeof(value).sharding.mesh.abstract_device, "device_kind", None)
        if kind in (None, default().device_kind):  # vmap and grad wrap the array itself.
            return _holder(getattr(value, "val", getattr(value, "primal", None)))
        return jax.local_devices(backend="cpu" if kind == "cpu" else None)[0]
    if isinstance(value, jax.Array) and value.committed:
        return min(value.sharding.addressable_devices, key=operator.attrgetter("id"), default=None)
    is_local = isinstance(value, jax.Device) and value.process_index == jax.process_index()
    return value if is_local else None


def is_at_hand(array: Any) -> bool:
    """Returns whether the host can read an array: it is not traced, and not on another host."""
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray | np.generic) or getattr(
        array, "is_fully_addressable", False
    )


def on_cpu() -> bool:
    """Returns whether JAX's default device is a CPU. Any path gives the same result on any."""
    return default().platform == "cpu"


def platform() -> str:
    """Returns a name such as "cpu" or "cuda". JAX calls every maker's GPU "gpu"."""
    if "cuda" in default().client.platform_version.lower():
        return "cuda"
    return default().platform


def on_hopper() -> bool:
    """Returns whether the package's Pallas kernels run on JAX's default device.

    They need an NVIDIA GPU of the H100's generation, and Pallas's interface from JAX 0.11 on.
    """
    return getattr(default(), "compute_capability", None) == "9.0" and HAS_PALLAS_KERNELS


def batch(function: Callable[..., T], *arguments: Any, bytes_each: int = 0) -> T:
    """Maps over a leading axis: all at once on a GPU, and in turn on a CPU.

    A CPU gains nothing from a batch, whose loops all run as long as the slowest. A batch that
    would take over half of a GPU's memory runs in equal parts, which share one compilation.
    """
    count = len(jax.tree.leaves(arguments)[0])
    room = 1 if on_cpu() else max(1, (memory() or 2**40) // max(2 * bytes_each, 1))
    size = max(size for size in range(1, min(count, room) + 1) if count % size == 0)
    if size == count and not on_cpu():
        return jax.vmap(function)(*arguments)
    return jax.lax.map(
        lambda each: function(*each), arguments, batch_size=size if size > 1 else None
    )


def in_blocks(function: Callable[..., T], size: int) -> Callable[..., T]:
    """Under `vmap` on a CPU, it takes at most `size` of the batch at a time. It has no derivative.

    A block stays in the cache, and its loops wait only for its own slowest member.
    """
    blocked = jax.custom_batching.custom_vmap(function)

    @blocked.def_vmap
    def rule(count: int, are_batched: Any, *arguments: Any) -> tuple[T, Any]:
        def at(index: jax.Array) -> T:
            chosen = jax.tree.map(lambda a, b: a[index] if b else a, [*arguments], are_batched)
            return function(*chosen)

        blocks = -(-count // size)
        width = -(-count // blocks)
        indices = jnp.minimum(jnp.arange(blocks * width, dtype=jnp.int32), count - 1)
        results = jax.lax.map(at, indices, batch_size=width if width > 1 else None)
        return jax.tree.map(lambda a: a[:count], results), jax.tree.map(lambda _: True, results)

    return blocked if on_cpu() else function


def chunk_rows(bytes_per_row: int) -> int:
    """Returns how many rows to work on at once: what a CPU's cache holds, or what fills a GPU."""
    least = min(128, -(-(2**31) // bytes_per_row))
    return max(least, (2**22 if on_cpu() else 2**30) // bytes_per_row)


def large_chunk_rows(bytes_per_row: int, n: int) -> int:
    """Returns the same for a pass of every epoch. Slicing copies, so a GPU may take all n rows."""
    room = 0 if on_cpu() else min((memory() or 0) // 16, 2**32)
    return max(chunk_rows(bytes_per_row), n if n * bytes_per_row <= room else 0)


def memory() -> int | None:
    """Returns the default device's memory in bytes, or None where the system does not say."""
    if not on_cpu():
        return (default().memory_stats() or {}).get("bytes_limit")
    return host_memory()


def host_memory() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(path.read_text()))
    return min(limits, default=None)


def _limit_files() -> Iterator[pathlib.Path]:
    """Those of this process's control group and of all above it, in versions 1 and 2."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, place in (line.split(":", 2) for line in ["::/", ":memory:/", *lines]):
        group = pathlib.PurePath(place.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Refuses work that cannot fit, before any of it is allocated."""
    available = memory()
    if available is not None and needed > available:
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and the device has "
            f"{available / 1e9:,.1f} GB. {remedy}{share_of_memory()}"
        )


def share_of_memory() -> str:
    """Returns a sentence on how to give JAX more of a GPU's memory, or nothing on a CPU."""
    if on_cpu():
        return ""
    # JAX refuses to start if both of its names for this variable are set.
    variable = "XLA_CLIENT_MEM_FRACTION"
    if variable not in os.environ:
        variable = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    share = float(os.environ.get(variable) or 0.75)
    return f" JAX takes {share:.0%} of a GPU's memory, and {variable} sets that share."
