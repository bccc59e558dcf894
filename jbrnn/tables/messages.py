"""How notes and errors about a table are worded."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator

from jbrnn.core import blame


def note(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def listed(names: Iterable[object], most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(repr(str(name)[:40]) for name in names[:most]) + more


@contextlib.contextmanager
def blaming(path: str, kind: str) -> Iterator[None]:
    """Goes around a library's reader, which may raise anything at a damaged file."""
    try:
        yield
    except Exception as error:
        if blame.is_the_systems(error) or blame.is_a_wrong_call(error):
            raise
        cause = str(error).partition("\n")[0][:160] or type(error).__name__
        raise ValueError(f"{path} is damaged, or is not {kind} ({cause}).") from None
