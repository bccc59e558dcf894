"""The `jbrnn` command. Its packages come with the `cli` extra, so they are imported late."""

import os
import pathlib
import signal
import sys
from typing import Any, NoReturn

import jax

INTERRUPTED = 130  # The exit status after Ctrl-C.

_EXTRA = {
    *("typer", "sklearn", "matplotlib", "PIL", "pandas", "pyarrow", "chardet", "clevercsv"),
    *("python_calamine", "bed_reader", "rdata", "arff"),
}
_CACHE_BYTES = 2**30


def main() -> None:
    # OpenBLAS's idle threads spin on the cores that XLA's need. It reads this when SciPy loads it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from jbrnn.cli import app

        _keep_compilations()
        _hear_ctrl_c()
        status = app.run(sys.argv[1:])
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        sys.exit(
            f"The jbrnn command needs {error.name}, which comes with the cli extra. "
            'In a checkout of jbrnn, run: pip install ".[cli]"'
        )
    if status == INTERRUPTED:
        _leave()
    if status:
        sys.exit(status)


def _leave() -> NoReturn:
    """An orderly exit would wait for the running program."""
    sys.stdout.flush()
    os._exit(INTERRUPTED)


def _hear_ctrl_c() -> None:
    """Python drops a KeyboardInterrupt that lands in one of JAX's finalizers, so that exits too."""

    def dropped(error: Any) -> None:
        if error.exc_type is KeyboardInterrupt:
            _leave()
        sys.__unraisablehook__(error)

    sys.unraisablehook = dropped
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _keep_compilations() -> None:
    """Turns on JAX's persistent cache for this process, unless its own variables say otherwise."""
    settings: dict[str, object] = {"jax_persistent_cache_min_compile_time_secs": 0}
    wanted = jax.config.values["jax_enable_compilation_cache"]
    if wanted and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        try:
            (folder := pathlib.Path(base, "jbrnn", "compiled")).mkdir(0o700, True, True)
        except OSError:
            return
        if not os.access(folder, os.W_OK):
            return
        settings["jax_compilation_cache_dir"] = str(folder)
        settings["jax_compilation_cache_max_size"] = _CACHE_BYTES
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
