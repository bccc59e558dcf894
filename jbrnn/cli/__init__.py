"""The `jbrnn` command. Its packages come with the `cli` extra, so they are imported late."""

import gc
import os
import signal
import sys
from typing import Any, NoReturn

INTERRUPTED = 130  # The exit status after Ctrl-C.

_EXTRA = {
    *("typer", "sklearn", "matplotlib", "PIL", "pandas", "pyarrow", "chardet", "clevercsv"),
    *("python_calamine", "bed_reader", "rdata", "arff", "xopen"),
}


def main() -> None:
    gc.set_threshold(2_000_000)  # Imports and tracing make millions of objects that last.
    try:
        from jbrnn.cli import app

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
    gc.freeze()  # Or Python would search them all again as it exits.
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
