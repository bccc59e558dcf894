"""`jax.jit` for whole fits, with the options for XLA that suit their loops.

XLA's options come and go, and an unknown one is an error. So each set is for the platform and the
release of JAX that it was measured on, and elsewhere XLA keeps its defaults.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax

from jbrnn.core import device
from jbrnn.core.linalg import full_precision

P = ParamSpec("P")
T = TypeVar("T")

Tuning: TypeAlias = dict[tuple[str, int, int], dict[str, Any]]

# Most of a GPU's compile time goes to trying Triton kernels that cuBLAS then beats.
_CUBLAS = {"xla_gpu_enable_triton_gemm": False}

NETWORKS: Tuning = {
    ("cpu", 0, 10): {"xla_cpu_use_fusion_emitters": False},  # Its many small kernels need no more.
    ("cuda", 0, 11): _CUBLAS,
}
# With WHILE in xla_gpu_enable_command_buffer these loops are faster, but a fit came out wrong.
CLUSTERS: Tuning = {
    ("cuda", 0, 11): _CUBLAS | {"xla_gpu_experimental_enable_fusion_autotuner": False},
}


def program(tuning: Tuning, *static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Compiles a function with exact products, and with these arguments static.

    Only the outermost `jit` may have options, so under a caller's transform it goes without.
    Settings may be NumPy scalars: they travel with the call, much faster than by `device_put`.
    """

    def compiled(function: Callable[P, T]) -> Callable[P, T]:
        jit = functools.partial(jax.jit, full_precision(function), static_argnames=static)
        plain, tuned = jit(), {place: jit(compiler_options=own) for place, own in tuning.items()}

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            place = device.platform(), *jax.__version_info__[:2]
            chosen = tuned[place] if place in tuned and not traced(args, kwargs) else plain
            with jax.transfer_guard_host_to_device("allow"):
                return chosen(*args, **kwargs)

        return call

    return compiled


_constant = jax.jit(lambda: 0)


def traced(*arguments: Any) -> bool:
    """Whether this is under a transform. Under `jit`, even a constant gives a traced result."""
    leaves = jax.tree.leaves((arguments, _constant()))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
