"""The host's part in a fit that is watched: slices, a bar and Ctrl-C. It runs only if asked for."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

from jbrnn.runtime import compiling

T = TypeVar("T")

# It hears the epochs so far and the log evidence (or the rounds and the inertia), and
# stops the fit by returning True.
Listener: TypeAlias = Callable[[int, float], bool | None]
Progress: TypeAlias = bool | Listener

_SECONDS = 0.1  # Slices double in length until they take this long.


class Report(NamedTuple):
    """How a fit stands after a slice."""

    running: Any
    done: Any  # Epochs or steps.
    score: Any


class Runner:
    """Runs a fit's programs in this process, with no checkpoint. `distributed` has the others."""

    sliced = False  # Whether it needs slices even if the fit is not watched.

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def fetch(self, results: T) -> T:
        """What `call` gave, as ordinary arrays."""
        return results

    def resume(self, problem: Any, first: Any) -> Any:
        """The state to go on from."""
        return first

    def save(self, state: Any, *, last: bool) -> None:
        """Takes note of the state after a slice."""

    def anywhere(self, ask: Callable[[], list[bool]]) -> list[bool]:
        """Every process's answers joined by "or", so that the processes keep in step."""
        return ask()


def require_untraced(*arguments: Any) -> None:
    if compiling.traced(*arguments):
        raise ValueError("progress is shown by the host, so it cannot run under jit, vmap or grad.")


def in_slices(
    advance: Callable[[T, int], tuple[T, Report]],
    state: T,
    limit: int,
    runner: Runner,
    stops: Callable[[Report], bool],
    is_watched: bool,
    *,
    saves: bool = True,
) -> tuple[T, bool]:
    """Advances a fit until it ends or `stops` says so, and says whether that was before its limit.

    `advance(state, until)` runs until a count of epochs or steps. If nobody needs to hear of it,
    there is one slice. The runner takes note of the states only if it `saves` them.
    """

    def decide() -> list[bool]:
        was_slow = time.monotonic() - began >= _SECONDS
        if saves:
            runner.save(state, last=False)
        return [was_slow, stops(report)]

    report = Report(True, 0, None)
    length = 1 if is_watched or runner.sliced else limit
    is_stopped = False
    while report.running and not is_stopped and report.done < limit:
        began = time.monotonic()
        state, on_device = advance(state, min(report.done + length, limit))
        report = Report(*(value.item() for value in jax.device_get(runner.fetch(on_device))))
        was_slow, is_stopped = runner.anywhere(decide)
        if not was_slow:
            length *= 2
    if saves:
        runner.save(state, last=True)
    return state, report.done < limit


@contextlib.contextmanager
def bar(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that draws how much of `total` is done, with a text, on standard error."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        warnings.warn("A progress bar needs tqdm, so none is drawn. Install it.", stacklevel=1)
        yield lambda done, text: None
        return
    layout = "|{bar:20}| {elapsed}, {desc}"
    with tqdm(total=total, bar_format=layout, miniters=0, mininterval=0.05) as drawn:

        def show(done: int, text: str) -> None:
            is_first = not drawn.desc
            drawn.set_description_str(text, refresh=is_first)
            drawn.update(done - drawn.n)

        yield show


def check(progress: Any) -> None:
    if not callable(progress) and progress not in (True, False):
        raise ValueError(f"progress must be True, False or a function, not {progress!r}.")


@contextlib.contextmanager
def listening(
    progress: Progress, limit: int, describe: Callable[[int, float], tuple[int, str]] | None = None
) -> Iterator[Callable[[Report], bool]]:
    """A function that shows a report, and says whether the caller or Ctrl-C has ended the fit.

    `describe` gives the bar's length and text, for a fit that does not count epochs.
    """

    def draw(done: int, score: float) -> None:
        if describe:
            show(*describe(done, score))
        else:
            show(done, f"epoch {done} of at most {limit}, log evidence {score:.1f}")

    if not progress:
        yield lambda _: False
        return
    with contextlib.ExitStack() as stack:
        if not callable(progress):
            show = stack.enter_context(bar(limit))
            show(0, "compiling")
            progress = draw
        listener = progress
        heard = stack.enter_context(interruption())
        yield lambda report: listener(report.done, report.score) is True or heard.is_set()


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
