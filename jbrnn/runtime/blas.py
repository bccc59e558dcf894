"""The threads of the BLAS that factorizes for JAX on a CPU.

Between two factorizations its idle threads spin, on the cores that XLA's threads need. That costs
more than they gain, unless the matrices are wide. threadpoolctl sets their number, if it is there.
"""

import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxlib import lapack

from jbrnn.runtime import device

T = TypeVar("T")

_WIDEST = 1536  # For one thread.


def run(fit: Callable[[], T], width: int) -> T:
    """Runs a fit that factorizes matrices this wide. With one thread, it waits for the result.

    The setting is the whole process's, so only the main thread changes it.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if width > _WIDEST or not (is_main and device.on_cpu() and _libraries()):
        return fit()
    with _libraries().limit(limits=1, user_api="blas"):
        return jax.block_until_ready(fit())


def link() -> None:
    """Loads the LAPACK that JAX calls, which JAX itself does only while it lowers a program."""
    lapack.prepare_lapack_call("potrf_ffi", np.dtype(float))


@functools.cache
def _libraries() -> Any:
    if not importlib.util.find_spec("threadpoolctl"):
        return None
    import threadpoolctl

    link()
    return threadpoolctl.ThreadpoolController()
