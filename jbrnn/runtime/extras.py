"""Optional packages."""

import contextlib
import importlib
from collections.abc import Iterator


def require(module: str, extra: str, user: str) -> None:
    with needing(extra, user):
        importlib.import_module(module)


@contextlib.contextmanager
def needing(extra: str, user: str) -> Iterator[None]:
    """Says which extra brings a package that the block finds missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{user} needs {error.name}, which comes with the {extra} extra. In a checkout of "
            f'jbrnn, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
