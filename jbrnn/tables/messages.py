"""How notes and errors about a table are worded.

A remedy names a setting, such as the decimal mark. Each interface spells those in its own way, and
the default is Python's.
"""

import contextlib
import contextvars
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from jbrnn.runtime import blame

Value: TypeAlias = str | int | bool | None
Spelling: TypeAlias = Callable[[str, Value], str]


def _as_keyword(name: str, value: Value) -> str:
    if value is None:
        return f"{name}="
    if isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return f"{name}={value}"


_spelling: contextvars.ContextVar[Spelling] = contextvars.ContextVar("spell", default=_as_keyword)


@contextlib.contextmanager
def spelled_by(spelling: Spelling) -> Iterator[None]:
    """Within it, this thread's messages name their settings by this function."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


def setting(name: str, value: Value = None) -> str:
    """Returns how the user gives a setting, or gives it this value.

    >>> setting("decimal", ",")
    'decimal=","'
    """
    return _spelling.get()(name, value)


def note(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Returns the first few names in quotes, and how many more there are."""
    names = list(names)
    text = ", ".join(repr(str(name)[:40]) for name in names[:most])
    if len(names) > most:
        return f"{text} and {len(names) - most:,} more"
    return text


def described(title: str, lines: Mapping[str, str]) -> str:
    """Returns a title over a line for each name and its text. Those without text are left out."""
    return "\n".join([title, *(f"  {name:<16} {text}" for name, text in lines.items() if text)])


def aligned(cells: Sequence[Sequence[str]]) -> str:
    """Returns a table as text. Its first column is of names."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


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
