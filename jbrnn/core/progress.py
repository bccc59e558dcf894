"""The host's part in a fit that is watched: slices, a bar and Ctrl-C. It runs only if asked for."""

import contextlib
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array

T = TypeVar("T")

# It hears the epochs so far and the log evidence, and stops the fit by returning True.
Listener: TypeAlias = Callable[[int, float], bool | None]
Progress: TypeAlias = bool | Listener

_WIDTH = 20
_SECONDS = 0.1  # Slices double in length until they take this long.


class News(NamedTuple):
    """How a fit stands after a slice."""

    running: Any
    done: Any  # Epochs or steps.
    merit: Any


def in_slices(
    advance: Callable[[T, Array], tuple[T, News]],
    course: T,
    limit: int,
    stops: Callable[[T, News], bool],
    anywhere: Callable[[Callable[[], list[bool]]], list[bool]] = lambda ask: ask(),
) -> tuple[T, bool]:
    """Advances a fit until it ends or `stops` says so, and says whether that was before its limit.

    `advance` runs until a count of epochs or steps. Where several hosts share the fit, `anywhere`
    gives each of them all their answers joined by "or", so that they keep in step.
    """
    done, length, running, stop = 0, 1, True, False
    while running and not stop and done < limit:
        began, until = time.monotonic(), np.int32(min(done + length, limit))
        course, found = advance(course, jax.device_put(until))
        running, done, _ = news = News(*(value.item() for value in jax.device_get(found)))
        slow = time.monotonic() - began >= _SECONDS
        slow, stop = anywhere(lambda: [slow, stops(course, news)])  # noqa: B023 (called at once)
        length *= 1 if slow else 2
    return course, done < limit


class Bar:
    """One line of standard error, drawn again in place. In a log it is drawn every 10 seconds."""

    def __init__(self, total: int) -> None:
        self.total, self.began, self.drawn = total, time.monotonic(), -float("inf")
        self.live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.line, self.pending = "", False

    def show(self, done: int, text: str) -> None:
        now, filled = time.monotonic(), _WIDTH * done // self.total
        line = f"[{'#' * filled:.<{_WIDTH}}] {now - self.began:.0f} s, {text}"
        self.line, self.pending = line.ljust(len(self.line) * self.live), True
        if now - self.drawn >= (0.05 if self.live else 10):
            self.drawn = now
            self._draw()

    def close(self) -> None:
        if self.pending:
            self._draw()
        print(end="\n" * self.live, file=sys.stderr, flush=True)

    def _draw(self) -> None:
        room = shutil.get_terminal_size().columns - 1
        text = f"\r{self.line[:room]}" if self.live else f"{self.line}\n"
        print(text, end="", file=sys.stderr, flush=True)
        self.pending = False


def check(progress: Any) -> None:
    if not callable(progress) and progress not in (True, False):
        raise ValueError(f"progress must be True, False or a function, not {progress!r}.")


@contextlib.contextmanager
def listening(progress: Progress, limit: int) -> Iterator[Listener]:
    """The caller's function, or one that draws a bar of the epochs."""
    if callable(progress):
        yield progress
        return
    with contextlib.closing(Bar(limit)) as bar:
        bar.show(0, "compiling")
        yield lambda epochs, evidence: bar.show(
            epochs, f"epoch {epochs} of at most {limit}, log evidence {evidence:.1f}"
        )


@contextlib.contextmanager
def interruption() -> Iterator[threading.Event]:
    """An event that the first Ctrl-C sets. A second one raises, as usual."""
    heard = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield heard  # The signal is somebody else's.
        return

    def note(*_: Any) -> None:
        heard.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield heard
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
