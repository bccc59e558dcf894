"""Predictions for host rows, as NumPy arrays. Each is one program for any number of rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jbrnn.core import padding
from jbrnn.core.layout import Layout
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.posterior import distribution, members, more_rows, outputs, unknown_inputs
from jbrnn.posterior.model import Model
from jbrnn.posterior.unknown_inputs import Draws, Lacking

T = TypeVar("T")


def mean(model: Model, x: np.ndarray) -> Any:
    """Returns y's mean, or the classes' probabilities."""
    return _in_blocks(distribution.mean, model, x)


def predictive(model: Model, x: np.ndarray, noise: np.ndarray | None) -> Predictive:
    """Returns y's distribution, with any known variances."""
    joined = _in_blocks(distribution.at_rows, model, x, noise)
    return dataclasses.replace(joined, layout=model.layout)


def with_unknown_inputs(
    model: Model, lacking: Lacking, draws: Draws, noise: np.ndarray | None
) -> Predictive:
    """Returns y's distribution for rows that lack some inputs."""

    def of_block(model: Model, x: Any, categories: Any, gaps: Any, noise: Any) -> Predictive:
        part = Lacking(x, categories, gaps)
        return unknown_inputs.predictive(model, part, jax.device_put(draws), noise)

    copies = 1 if lacking.categories is None else len(draws.categories)
    return _in_blocks(of_block, model, *lacking, noise, copies=copies)


def interval(predicted: Predictive, level: float) -> Any:
    """Returns the ends of a distribution's central interval."""
    layout = Layout(classes=predicted.layout.classes)
    on_host = dataclasses.replace(jax.device_get(predicted), layout=layout)
    return padding.in_blocks(lambda part: part.interval(level), on_host, width=2048)


def _in_blocks(
    function: Callable[..., T], model: Model, x: np.ndarray, *by_row: Any, copies: int = 1
) -> T:
    """Calls a function for blocks of rows, of each of which it makes so many copies."""
    model = members.checked(model)
    x = np.asarray(more_rows.checked_inputs(model, x), model.beta.dtype)
    width = copies * (outputs.numbers_per_row(model) + model.inputs)
    width += model.likelihood.numbers_per_summary(model.outputs)
    at_once = model.rows_at_once // copies
    # Names play no part, so models of other tables share the program.
    layout = Layout(y_is_column=model.layout.y_is_column)
    placed = jax.device_put(dataclasses.replace(model, layout=layout))
    return padding.in_blocks(
        lambda part: function(placed, *part), (x, *by_row), width, at_once=at_once
    )
