"""NIST's nonlinear regression problems: their models, and a reader for their files."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin

from experiments import data


def _rise(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _ultrasonic(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _peaks(b, x):
    return b[0] * exp(-b[1] * x) + sum(
        b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5)
    )


def _decays(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b, x):
    top, bottom = jnp.split(b, [len(b) // 2 + 1])
    return jnp.polyval(top[::-1], x) / (1 + x * jnp.polyval(bottom[::-1], x))


def _cycles(b, x):
    waves = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves)


MODELS: dict[str, Callable] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _rise,
    "Chwirut1": _ultrasonic,
    "Chwirut2": _ultrasonic,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _peaks),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], _rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _decays),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _rise,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),  # Of log y.
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


class Problem(NamedTuple):
    residuals: Callable  # Of the parameters, x and y.
    args: tuple[np.ndarray, np.ndarray]
    starts: np.ndarray  # (2, m)
    params: np.ndarray
    stderr: np.ndarray


def problem(name: str) -> Problem:
    head, _, rows = data.path(f"nist/{name}.dat").read_text().rpartition("Data:")
    values = np.loadtxt(re.findall(r"^ *b\d+ *=(.*)", head, re.MULTILINE)).T
    table = np.loadtxt(rows.splitlines()[1:])
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
    return Problem(_residuals(MODELS[name]), (table[:, 1:].squeeze(), y), values[:2], *values[2:])


def stand_in() -> Problem:
    """Points on a curve, but for errors that are orthogonal to its slopes."""
    x, params = np.linspace(0.5, 5, 10), np.array([3, 0.7])
    slopes = np.c_[1 - np.exp(-params[1] * x), params[0] * x * np.exp(-params[1] * x)]
    errors = 0.1 * np.linalg.svd(slopes)[0][:, -1]
    stderr = np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)) * (errors @ errors) / 8)
    args = x, params[0] * slopes[:, 0] + errors
    return Problem(_residuals(_rise), args, np.array([[1.0, 1], [5, 0.2]]), params, stderr)


def digits(found: np.ndarray, certified: np.ndarray) -> float:
    """The fewest that agree, of NIST's 11."""
    error = np.nan_to_num(abs(np.asarray(found) / certified - 1), nan=1).max()
    return float(-np.log10(np.clip(error, 1e-11, 1)))


@functools.cache
def _residuals(model: Callable) -> Callable:
    return lambda b, x, y: model(b, x) - y
