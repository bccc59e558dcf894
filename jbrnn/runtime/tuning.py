"""XLA's options for each kind of program.

An option holds until a release of JAX is named that lacks it. If another refuses it first, it is
dropped with a warning, and the tests fail.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

from jbrnn.runtime import device

T = TypeVar("T")


class Option(NamedTuple):
    """For the releases of JAX from `since` up to but without `until`."""

    platform: str
    name: str
    value: Any
    since: tuple[int, ...] = ()
    until: tuple[int, ...] | None = None


Tuning: TypeAlias = tuple[Option, ...]

_LEVEL = "xla_backend_optimization_level"
# XLA would deal the kernels out to 32 modules, which each cost LLVM a start of its own.
_MODULES = "xla_cpu_parallel_codegen_split_count"
# Most of a GPU's compile time goes to trying Triton kernels that cuBLAS then beats.
_CUBLAS = Option("cuda", "xla_gpu_enable_triton_gemm", False)
# A network's many small kernels need neither the newer code generator nor all of LLVM's passes.
_FEWER_PASSES = (
    Option("cpu", "xla_cpu_use_fusion_emitters", False, until=(0, 11)),
    Option("cpu", _LEVEL, 1),
    Option("cpu", _MODULES, min(os.cpu_count() or 1, 16), until=(0, 11)),
)

NETWORKS = (_CUBLAS, *_FEWER_PASSES)
# With WHILE in xla_gpu_enable_command_buffer these loops are faster, but a fit came out wrong.
CLUSTERS = (
    _CUBLAS,
    Option("cuda", "xla_gpu_experimental_enable_fusion_autotuner", False, since=(0, 11)),
)
# Sparse elimination needs the newer code generator, which has a kernel for scatters.
SCATTERS = CLUSTERS
# For the parts of a small fit that take far longer to compile than to run: those with short loops,
BRIEF = (*CLUSTERS, *_FEWER_PASSES, Option("cuda", "xla_gpu_autotune_level", 0))
# and those that pass over the rows only a few times.
ONCE = (*BRIEF, Option("cpu", _LEVEL, 0), Option("cpu", _MODULES, 1, until=(0, 11)))

_unknown: set[str] = set()  # The options that this XLA has refused.


def options(tuning: Tuning, platform: str) -> dict[str, Any]:
    """Returns those that hold for this release of JAX. Of two with one name, the later counts."""
    now = jax.__version_info__
    current = (a for a in tuning if a.since <= now and not (a.until and a.until <= now))
    chosen = {a.name: a.value for a in current if a.platform == platform and a.name not in _unknown}
    if jax.config.values["jax_disable_most_optimizations"]:
        chosen.pop(_LEVEL, None)
        chosen.pop(_MODULES, None)
    return chosen


def with_options(tuning: Tuning, run: Callable[[dict[str, Any]], T]) -> T:
    """Calls `run(options)` for the default device, and again without any that XLA refuses."""
    chosen = options(tuning, device.platform())
    try:
        return run(chosen)
    except jax.errors.JaxRuntimeError as error:
        refused = [name for name in chosen if name in str(error)]
        if not refused:
            raise
    _unknown.update(refused)
    warnings.warn(
        f"JAX {jax.__version__} lacks the compiler option {refused[0]}, so fits may be slower. "
        "Their results stand. A newer jbrnn may have a replacement.",
        stacklevel=1,
    )
    return with_options(tuning, run)
