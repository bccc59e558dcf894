"""How the command ends after Ctrl-C."""

import os
import signal
import sys
from typing import Any, NoReturn

INTERRUPTED = 130  # The exit status.


def leave() -> NoReturn:
    """Exits at once. An orderly exit would wait for the running program."""
    sys.stdout.flush()
    os._exit(INTERRUPTED)


def hear_ctrl_c() -> None:
    """Python drops a KeyboardInterrupt that lands in one of JAX's finalizers, so that exits too."""

    def dropped(error: Any) -> None:
        if error.exc_type is KeyboardInterrupt:
            leave()
        sys.__unraisablehook__(error)

    sys.unraisablehook = dropped
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
