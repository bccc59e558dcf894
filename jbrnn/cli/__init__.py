"""The `jbrnn` command. Its packages come with the `cli` extra, so they are imported late."""

import gc
import sys

from jbrnn.cli.interruption import INTERRUPTED, hear_ctrl_c, leave

_EXTRA = {
    *("typer", "sklearn", "matplotlib", "PIL", "pandas", "pyarrow", "chardet", "clevercsv"),
    *("python_calamine", "bed_reader", "rdata", "arff", "xopen"),
}


def main() -> None:
    gc.set_threshold(2_000_000)  # Imports and tracing make millions of objects that last.
    try:
        from jbrnn.cli import app

        hear_ctrl_c()
        status = app.run(sys.argv[1:])
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        sys.exit(
            f"The jbrnn command needs {error.name}, which comes with the cli extra. "
            'In a checkout of jbrnn, run: pip install ".[cli]"'
        )
    if status == INTERRUPTED:
        leave()
    gc.freeze()  # Or Python would search them all again as it exits.
    if status:
        sys.exit(status)
