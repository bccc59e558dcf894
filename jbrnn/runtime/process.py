"""The state of this process: edits to the source since its import, forks, and its garbage.

The package imports this module first, so it needs nothing but the standard library.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def source_files() -> list[str]:
    """Returns the paths of the package's modules, in a fixed order."""
    paths = []
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return sorted(paths)


def _source_stamps() -> list[tuple[str, int, int, int]] | None:
    """Returns each module's size and times. A copy that keeps its date has a new `st_ctime`."""
    try:
        stats = {path: os.stat(path) for path in source_files()}
    except OSError:  # An installer is at work.
        return None
    return [
        (path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()
    ]


_stamps_at_import = _source_stamps()
_is_forked_from_jax = False


def runs_the_source() -> bool:
    """Returns whether the source on disk is still the one that was imported."""
    return bool(_stamps_at_import) and _source_stamps() == _stamps_at_import


def require_threads() -> None:
    """Refuses to go on in a child that has inherited JAX's runtime without its threads."""
    if _is_forked_from_jax:
        raise ValueError(
            "This process was forked from one that had already used JAX, so a fit or a prediction "
            'would hang. Start the workers with multiprocessing.get_context("spawn").'
        )


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pauses the search for cycles. Imports and traces make many objects, and most of them last."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _note_fork() -> None:
    global _is_forked_from_jax
    bridge = sys.modules.get("jax._src.xla_bridge")  # No public call tells without starting it.
    _is_forked_from_jax = bool(getattr(bridge, "_backends", None))


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_note_fork)
