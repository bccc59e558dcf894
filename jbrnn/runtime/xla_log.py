"""Keeps a false alarm of XLA's off the user's screen.

On a CPU with AVX-512, JAX 0.10 takes two of LLVM's tuning hints for features that the processor
lacks. It then logs a page of errors for each saved program that it loads, and runs it correctly.
"""

import contextlib
import os
from collections.abc import Iterator

import jax
from jaxlib import utils

_LEVELS = {"DEBUG": 0, "INFO": 0, "WARNING": 1, "ERROR": 2, "CRITICAL": 3}


@contextlib.contextmanager
def without_false_alarms() -> Iterator[None]:
    """Within it, such a JAX logs only what is fatal. A failure still raises its exception."""
    if jax.__version_info__ >= (0, 11):
        yield
        return
    users_level = _users_level()
    utils.absl_set_min_log_level(_LEVELS["CRITICAL"])
    try:
        yield
    finally:
        utils.absl_set_min_log_level(users_level)


def _users_level() -> int:
    """XLA cannot be asked for its level, so this reads the two settings that decide it."""
    of_environment = int(os.environ.get("TF_CPP_MIN_LOG_LEVEL") or 0)
    return _LEVELS.get(jax.config.values["jax_logging_level"], of_environment)
