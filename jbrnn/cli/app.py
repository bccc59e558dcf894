"""The commands and their flags."""

from typing import Annotated

import jax
import typer

import jbrnn
from jbrnn.cli import demo as demonstration

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"jbrnn {jbrnn.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Bayesian regularized neural networks in JAX."""


@app.command()
def demo(
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Picks the folds and the starting weights.")
    ] = 0,
) -> None:
    """Fit scikit-learn's diabetes table, and compare held-out error with least squares."""
    with jax.enable_x64():
        typer.echo(demonstration.run(seed))
