"""Predictions for host rows, as NumPy arrays. Each is one program for any number of rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jbrnn.brnn.model import Layout, Model
from jbrnn.brnn.posterior import prediction, unknown_inputs
from jbrnn.brnn.posterior.distributions import NODES, Predictive
from jbrnn.brnn.posterior.unknown_inputs import Draws, Lacking
from jbrnn.core import padding

T = TypeVar("T")


def mean(model: Model, x: np.ndarray) -> Any:
    return _in_blocks(prediction.mean, model, x)


def predictive(model: Model, x: np.ndarray, noise: np.ndarray | None) -> Predictive:
    found = _in_blocks(prediction.at_rows, model, x, noise)
    return dataclasses.replace(found, _layout=model._layout)


def with_unknown_inputs(
    model: Model, rows: Lacking, draws: Draws, noise: np.ndarray | None
) -> Predictive:
    def at(model: Model, x: Any, categories: Any, gaps: Any, noise: Any) -> Predictive:
        part = Lacking(x, categories, gaps)
        return unknown_inputs.predictive(model, part, jax.device_put(draws), noise)

    times = 1 if rows.categories is None else len(draws.categories)
    return _in_blocks(at, model, *rows, noise, times=times)


def interval(p: Predictive, level: float) -> Any:
    p = dataclasses.replace(jax.device_get(p), _layout=Layout(classes=p._layout.classes))
    return padding.in_blocks(lambda part: part.interval(level), p, width=2048)


def _in_blocks(
    function: Callable[..., T], model: Model, x: np.ndarray, *more: Any, times: int = 1
) -> T:
    x = np.asarray(prediction.checked_rows(model, x), model.beta.dtype)
    width = times * (prediction.row_width(model) + model.x_scaling.scale.shape[-1])
    width += 0 if model._is_number else 4 * NODES * model._network.outputs  # Quadrature
    # Names play no part, so models of other tables share the program.
    layout = Layout(y_is_column=model._layout.y_is_column)
    placed = jax.device_put(dataclasses.replace(model, _layout=layout))
    return padding.in_blocks(lambda part: function(placed, *part), (x, *more), width)
