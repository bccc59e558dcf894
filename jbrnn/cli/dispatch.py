"""From a command's dataclass to Typer, and from its parsed flags to its work.

The work of `commands.fit.Fit` is `work.fit.fit`. It is imported, and JAX with it, only once the
flags have passed their checks.
"""

import contextlib
import dataclasses
import inspect
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import typer
from typer.core import TyperCommand

from jbrnn.cli.flags import Command


def register(app: typer.Typer, *commands: type[Command]) -> None:
    for command in commands:
        text = inspect.getdoc(command) or ""
        summary = text.partition("\n")[0]
        add = app.command(command.__name__.lower(), cls=_Grouped, help=text, short_help=summary)
        add(_callback(command))


class _Grouped(TyperCommand):
    """Lists the flags under their headings, which Typer does only through Rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            usual = f"{parameter.param_type_name.title()}s"
            heading = getattr(parameter, "rich_help_panel", None) or usual
            names, text = parameter.get_help_record(ctx) or ("", "")
            sections.setdefault(heading, []).append(
                (names.partition(" <")[0] if usual == "Arguments" else names, text)
            )
        for heading in filter(sections.get, sections):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])


def _callback(command: type[Command]) -> Callable[..., None]:
    """Shows Typer the fields of the command and of its groups, as one function's arguments."""

    def callback(**given: Any) -> None:
        _run(_built(command, given))

    flat = [each.replace(kind=each.KEYWORD_ONLY) for each in _flags(command)]
    callback.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    callback.__annotations__ = {each.name: each.annotation for each in flat}
    return callback


def _flags(group: Any) -> Iterator[inspect.Parameter]:
    for each in inspect.signature(group).parameters.values():
        yield from _flags(each.annotation) if _is_group(each.annotation) else [each]


def _built(group: Any, given: dict[str, Any]) -> Any:
    def value(field: dataclasses.Field) -> Any:
        if _is_group(field.type):
            return _built(field.type, given)
        return given[field.name]

    return group(**{field.name: value(field) for field in dataclasses.fields(group)})


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)


def _run(args: Command) -> None:
    args.check()
    module = type(args).__module__.rpartition(".")[2]
    name = type(args).__name__.lower()
    with _ctrl_c_kills():
        import jax

        from jbrnn.runtime import cache

        work = pkgutil.resolve_name(f"jbrnn.cli.work.{module}:{name}")
    with jax.enable_x64(), cache.enabled():
        work(args)


@contextlib.contextmanager
def _ctrl_c_kills() -> Iterator[None]:
    """An import of JAX that KeyboardInterrupt cuts short may crash, or swallow it and go on."""
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        yield
