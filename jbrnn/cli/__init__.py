"""The `jbrnn` command. Its packages come with the `cli` extra, so they are imported late."""

import os
import sys

_EXTRA = {"typer", "sklearn"}


def main() -> None:
    # OpenBLAS's idle threads spin on the cores that XLA's need. It reads this when SciPy loads it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from jbrnn.cli.app import app
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        sys.exit(
            f"The jbrnn command needs {error.name}, which comes with the cli extra. "
            'In a checkout of jbrnn, run: pip install ".[cli]"'
        )
    app(prog_name="jbrnn")
