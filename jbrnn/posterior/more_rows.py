"""Checks of rows that must be of the kind that a model was fitted on."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jbrnn.core import cells, checks, known_noise
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.layout import Layout
from jbrnn.core.warping import Logged
from jbrnn.likelihoods.base import Likelihood
from jbrnn.networks.network import MeanFunction, row_format_of
from jbrnn.posterior import members
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling


def as_matrix(function: MeanFunction, x: Data) -> Data:
    """Returns x packed, if the network takes rows that are no table, and else as it is."""
    row_format = row_format_of(function)
    if row_format is None:
        return x
    return row_format.packed(x)


def inputs(model: Model, x: Data) -> Array:
    """Returns rows to predict for, on the device."""
    return checks.place_new_rows(checked_inputs(model, x), model.beta.dtype)


def checked_inputs(model: Model, x: Data) -> Values:
    """Returns rows to predict for. Those of the host stay there."""
    members.count(model)
    x = as_matrix(model.mean_function, x)
    checked = checks.new_rows(x, model.inputs, model.columns, model.beta.dtype)
    if model.terms.codes:
        model.terms.check_rows(checks.in_order("x", x, model.columns, model.inputs))
    column = model.likelihood.exposure_column
    if column is not None and isinstance(checked, np.ndarray):
        is_negative = checked.reshape(len(checked), model.inputs)[:, column] < 0
        if is_negative.any():
            raise ValueError(f"The exposure is negative at row {is_negative.argmax()} of x.")
    return checked


def with_targets(
    model: Model,
    x: Data,
    y: Data,
    weights: Data | None,
    axis_name: Hashable | None = None,
    fewest: int = 2,
) -> Table:
    """Returns rows with their targets, on the device."""
    shape = model.inputs, model.targets
    x = as_matrix(model.mean_function, x)
    return like(model.layout, model.likelihood, shape, (x, y, weights), axis_name, fewest)


def with_cells(
    model: Model,
    x: Data,
    y: Data,
    weights: Data | None,
    observed: Data | None,
    noise: Data | None,
    fewest: int = 2,
) -> tuple[Table, Data | None]:
    """Returns `with_targets` with NaN in the empty cells, and the weights as the fit had them."""
    y, weights, observed = cells.split(observed, y, weights, fewest)
    noise = model.layout.cells_in_order(known_noise.checked(noise, y, weights, observed), y)
    table = with_targets(model, x, y, weights, None, fewest)
    table = with_noise(table, noise, model.likelihood, model)
    if observed is not None:
        table = cells.marked(table, model.layout.cells_in_order(observed, y))
    return table, weights


def like(
    layout: Layout,
    likelihood: Likelihood,
    shape: tuple[int, int],
    given: tuple[Data, Data, Data | None],
    axis_name: Hashable | None,
    fewest: int = 2,
) -> Table:
    """Returns (x, y, weights) that have this layout, and this shape of inputs and targets."""
    x, y, weights = given
    inputs, targets = shape
    if layout.classes is None:
        y = layout.in_order(y)
    else:
        y = layout.classes.encode(y, weights)
    x = checks.in_order("x", x, layout.columns, inputs)
    table = checks.table(x, y, weights, axis_name, fewest)
    if (table.inputs, table.outputs) != shape:
        raise ValueError(
            f"x and y must have {inputs} and {targets} columns, as the training rows do, not "
            f"shapes {table.x.shape} and {table.y.shape}."
        )
    likelihood.check_host_rows(x, y, weights)
    return table


def with_noise(table: Table, noise: Any, likelihood: Likelihood, model: Model | None) -> Table:
    """Returns the table with any known variances, which the likelihood and the model must allow."""
    if noise is None:
        return table
    require_normal_noise(likelihood, model)
    return table._replace(noise=checks.place(noise, table.dtype))


def require_normal_noise(likelihood: Likelihood, model: Model | None) -> None:
    """Refuses known variances unless they are those of normal noise, in y's own units."""
    if not likelihood.has_normal_noise:
        raise ValueError(f"Known variances go with Gaussian noise, and this is {likelihood}.")
    if model is not None and _logged_columns(model).any():
        raise ValueError("This model is of log y, and takes no variances. Fit it with `noise`.")


def require_positive(model: Model, y: Data, weights: Data | None) -> None:
    """Refuses host targets that are not positive, where the model is of their logarithm."""
    if not isinstance(model.y_scaling, Logged) or isinstance(y, Array) or compiling.traced(weights):
        return
    values = np.asarray(model.layout.in_order(y), float).reshape(len(y), -1)
    is_bad = ((values <= 0) & _logged_columns(model)).any(axis=1)
    if weights is not None:
        is_bad &= np.asarray(jax.device_get(weights)) > 0
    if is_bad.any():
        raise ValueError(
            f"The model was fitted to the logarithm of y, and y is not positive at row "
            f"{is_bad.argmax()}. Fit these rows afresh."
        )


def _logged_columns(model: Model) -> np.ndarray:
    """Returns which of y's columns the model has the logarithm of, as far as the host knows."""
    units = model.y_scaling
    if not isinstance(units, Logged) or compiling.traced(units):
        return np.zeros(model.targets, bool)
    return np.reshape(jax.device_get(units.ceiling), (-1, model.targets))[0] > 0
