"""Checks the rows among a call's arguments: a fit's own, and more of the kind that a model had."""

from collections.abc import Hashable, Sequence

import numpy as np
from jax import Array

from jbrnn.brnn.model import Layout, Model
from jbrnn.core import cells, checks, labels, parts
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.labels import Labels
from jbrnn.likelihoods import Gaussian, Likelihood
from jbrnn.likelihoods.classes import Classes


def on_the_host(
    x: Data, weights: Data | None, layout: Layout, table: Table
) -> tuple[np.ndarray, np.ndarray] | None:
    """x and which of its rows count, if the host has all of them."""
    if isinstance(x, Array) or isinstance(weights, Array) or table.axis is not None:
        return None
    x = np.asarray(checks.as_numbers("x", checks.in_order("x", x, layout.columns, table.inputs)))
    counted = np.ones(len(x), bool) if weights is None else np.asarray(weights) > 0
    return x.reshape(len(x), -1), counted


def outcome(
    x: Data,
    y: Data,
    weights: Data | None,
    likelihood: Likelihood | None,
    axis_name: Hashable | None = None,
) -> tuple[Table, Likelihood, Layout]:
    """The rows with any classes as numbers, and the likelihood without its labels."""
    likelihood, classes = Gaussian() if likelihood is None else likelihood, None
    parts.require("likelihood", likelihood, Likelihood, "Bernoulli() or Categorical(3)")
    if isinstance(likelihood, Classes):
        if likelihood.labels is None:
            classes = labels.find(y, weights, likelihood.k, ordered=likelihood.ordered)
        else:
            classes = Labels.of(likelihood.labels)
        likelihood = likelihood.replace(k=len(classes.values), labels=None)
        y = classes.encode(y, weights)
    table = checks.table(x, y, weights, axis_name)
    names = checks.column_names(y) if table.outputs > 1 else None
    layout = Layout(checks.column_names(x), table.y.shape[1:] == (1,), classes, names)
    return table, likelihood, layout


def rows_for(
    fitted: Model, x: Data, y: Data, weights: Data | None, axis_name: Hashable | None = None
) -> Table:
    """More rows of the kind that a model was fitted on."""
    shape = fitted.x_scaling.scale.shape[-1], fitted._targets
    return _like(fitted._layout, *shape, x, y, weights, axis_name=axis_name)


def cells_for(
    fitted: Model, x: Data, y: Data, weights: Data | None, observed: Data | None
) -> tuple[Table, Data | None]:
    """`rows_for`, with NaN in the empty cells, and the weights as the fit had them."""
    y, weights, observed = cells.split(observed, y, weights)
    table = rows_for(fitted, x, y, weights)
    if observed is not None:
        table = cells.marked(table, fitted._layout.cells_in_order(observed, y))
    return table, weights


def _like(
    layout: Layout,
    inputs: int,
    outputs: int,
    x: Data,
    y: Data,
    weights: Data | None = None,
    *,
    axis_name: Hashable | None,
) -> Table:
    y = layout.in_order(y) if layout.classes is None else layout.classes.encode(y, weights)
    table = checks.table(checks.in_order("x", x, layout.columns, inputs), y, weights, axis_name)
    if (table.inputs, table.outputs) != (inputs, outputs):
        raise ValueError(
            f"x and y must have {inputs} and {outputs} columns, as the training rows do, not "
            f"shapes {table.x.shape} and {table.y.shape}."
        )
    return table


def validation(
    given: Sequence[Data] | None, table: Table, layout: Layout, axis_name: Hashable | None
) -> tuple[Table | None, Values | None]:
    if given is None:
        return None, None
    if not isinstance(given, tuple | list) or len(given) not in (2, 3, 4):
        raise ValueError(
            "validation must be (x, y) or (x, y, weights), of rows not trained on. A fourth entry "
            "is their `observed`."
        )
    x, y, weights, observed = (*given, None, None)[:4]
    try:
        y, weights, observed = cells.split(observed, y, weights)
        found = _like(layout, table.inputs, table.outputs, x, y, weights, axis_name=axis_name)
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from None
    return found, layout.cells_in_order(observed, y)
