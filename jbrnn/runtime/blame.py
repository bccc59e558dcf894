"""Which errors in reading a file say something about the file."""

import errno
import pathlib
import traceback

_PACKAGE = pathlib.Path(__file__).parent.parent


def is_the_systems(error: Exception) -> bool:
    """Returns whether a sound file could have raised this error, on this machine as it is.

    That holds for a warning that was made an error, a missing package, a lack of memory and the
    failures of the operating system. The exception is EINVAL, which comes from a seek to a place
    that a damaged file names. Decompressors raise an `OSError` that has no number.
    """
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)
    return isinstance(error, Warning | ImportError | MemoryError)


def is_a_wrong_call(error: Exception) -> bool:
    """Returns whether this package called a library in a way that its version does not allow."""
    if not isinstance(error, TypeError | AttributeError | NameError):
        return False
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return pathlib.Path(innermost.filename).is_relative_to(_PACKAGE)
