"""The commands, and how their mistakes are told."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

import jbrnn
from jbrnn.cli import dispatch
from jbrnn.cli.commands import cluster, cv, demo, fit, predict, upscale
from jbrnn.cli.flags import flag, spelling
from jbrnn.cli.interruption import INTERRUPTED
from jbrnn.tables import messages

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing Rich would take longer than all the rest of --help.
    context_settings={"max_content_width": 100},
)
upscaling = typer.Typer(help=upscale.HELP, short_help=upscale.HELP)


def _version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"jbrnn {jbrnn.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, flag("Show the version.", "--version", callback=_version)] = False,
) -> None:
    """Bayesian regularized networks, genomic mixed models, clustering and image upscaling."""


dispatch.register(app, fit.Fit, predict.Predict, cv.Cv, cluster.Cluster, demo.Demo)
dispatch.register(upscaling, upscale.Train, upscale.Apply)
app.add_typer(upscaling, name="upscale")


def run(arguments: Sequence[str]) -> int:
    """Runs a command and gives its exit status. A mistake is one line on standard error."""
    try:
        with _notes(), messages.spelled_by(spelling):
            status = app(list(arguments) or ["--help"], prog_name="jbrnn", standalone_mode=False)
        return status or (0 if arguments else 2)
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}.")
    except ValueError as error:
        return _fail(str(error))
    except Exception as error:
        if hasattr(error, "format_message"):  # Typer does not export its usage errors' class.
            message = error.format_message()
            return _fail(f"{message}{'' if message.endswith(('.', '?')) else '.'} See --help.", 2)
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            remedies = ["Use fewer rows, inputs or neurons.", *getattr(error, "__notes__", ())]
            return _fail(" ".join(["There is not enough memory.", *remedies]))
        raise


def _fail(message: str, status: int = 1) -> int:
    typer.echo(f"jbrnn: {' '.join(message.splitlines())}", err=True)
    return status


@contextlib.contextmanager
def _notes() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        typer.echo(f"note: {' '.join(str(message).split())}", err=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning, module="jbrnn")
        warnings.showwarning = show
        yield
