"""Tests run in float64 unless they say otherwise, and forbid silent promotion."""

import functools
import gc
import json
import math
import os
import signal
from typing import NamedTuple

import hypothesis
import jax
import pytest

from jbrnn.cli import app
from jbrnn.runtime import compiling, progress
from tests import overheads

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.

# Compiling is most of the tests' time, and unoptimized programs compile about three times faster.
# JAX_DISABLE_MOST_OPTIMIZATIONS=0 tests the programs that users get.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1":
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # A flag that XLA does not know is fatal.
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)

overheads.cut()

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    item.runtest = functools.partial(overheads.call_on_a_large_stack, item.runtest)


def pytest_sessionfinish():
    """Spares the end of a run from searching gigabytes of JAX's caches for garbage."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _slices_without_a_clock():
    """A watched fit reports after 1, 3, 7, 15... steps, however long those take."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "_SECONDS", math.inf)
        yield


@pytest.fixture
def programs_stay(monkeypatch):
    """For tests that count compilations: if programs must be released, that happens first."""
    compiling._release_memory_maps()
    monkeypatch.setattr(compiling, "_release_memory_maps", lambda: None)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """The workers share a cache of compiled programs, which is not the user's."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(base.parent if "popen-" in base.name else base))
        yield


@pytest.fixture
def optimized():
    """For tests that spend longer running than compiling."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: Outcome(app.run(line.split()), *capsys.readouterr())
