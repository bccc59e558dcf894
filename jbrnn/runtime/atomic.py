"""Writing a file whole or not at all."""

import contextlib
import functools
import os
import pathlib
import secrets
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once the block has ended without an error.

    It keeps the permissions of a file that it replaces. Of those, a `private` file has only its
    owner's, from the moment at which it is created.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device is not replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    target = pathlib.Path(path).resolve()  # A link stays a link.
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    allowed = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=allowed)) as stream:
            if target.exists():
                draft.chmod(target.stat().st_mode & allowed)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
