"""Starts the `jbrnn` command. It is outside the package, so that it runs before JAX is imported."""

import signal


def main() -> None:
    # An import of JAX that KeyboardInterrupt cuts short may crash, or swallow it and go on.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from jbrnn import cli

    cli.main()
