"""What a program is tuned for: the kind of device, and how much memory it has."""

import contextlib
import os
import pathlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _default() -> jax.Device:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    """Whether JAX's default device is a CPU. Every path gives the same result on any device."""
    return _default().platform == "cpu"


def platform() -> str:
    """Such as "cpu" or "cuda". JAX calls every maker's GPU "gpu"."""
    found = _default()
    return "cuda" if "cuda" in found.client.platform_version.lower() else found.platform


def on_hopper() -> bool:
    """Whether JAX's default device is an NVIDIA GPU of the H100's generation."""
    return getattr(_default(), "compute_capability", None) == "9.0"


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


def chunk_rows(bytes_per_row: int) -> int:
    """How many rows to work on at once: what a CPU's cache holds, or enough to fill a GPU."""
    return max(128, (2**22 if on_cpu() else 2**30) // bytes_per_row)


def large_chunk_rows(bytes_per_row: int) -> int:
    """The same, for a pass that every epoch makes. Slicing copies, so a large GPU slices less."""
    return max(chunk_rows(bytes_per_row), 0 if on_cpu() else (memory() or 0) // 16 // bytes_per_row)


def memory() -> int | None:
    """The default device's memory in bytes, or None where the system does not say."""
    if not on_cpu():
        return (_default().memory_stats() or {}).get("bytes_limit")
    return host_memory()


def host_memory() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits, default=None)


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Refuses work that cannot fit, before any of it is allocated."""
    available = memory()
    if available is not None and needed > available:
        raise ValueError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and the device has "
            f"{available / 1e9:,.1f} GB. {remedy}"
        )
