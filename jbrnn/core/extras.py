"""Optional packages."""

import importlib


def require(module: str, extra: str, user: str) -> None:
    """Says which extra brings a package, if it is missing."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{user} needs {error.name}, which comes with the {extra} extra. In a checkout of "
            f'jbrnn, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
