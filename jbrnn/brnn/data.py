"""Checks of the rows among a fit's arguments."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jbrnn.brnn.request import Spec
from jbrnn.core import cells, checks, columns, parts
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.layout import Layout
from jbrnn.core.row_format import LeafFormat, RowFormat
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.continuous import Gaussian
from jbrnn.networks import inputs
from jbrnn.networks.network import Network
from jbrnn.posterior import more_rows
from jbrnn.runtime import device


class HostRows(NamedTuple):
    """The inputs on the host, (n, p), and which rows count, (n,)."""

    x: np.ndarray
    is_counted: np.ndarray


def for_network(
    network: Any, x: Data, y: Data, kernel: Any, fixed: Any, likelihood: Any
) -> tuple[Data, RowFormat | None]:
    """Returns x as a matrix, and the format of any rows that a user's network takes as they are."""
    if not isinstance(network, Network) or not hasattr(y, "__len__"):
        return x, None
    matrix, row_format = inputs.as_they_are(network, x, len(y))
    exposure = getattr(likelihood, "exposure_column", None)
    if row_format is None or all(given is None for given in (kernel, fixed, exposure)):
        return matrix, row_format
    if isinstance(row_format.tree, LeafFormat) and len(row_format.tree.shape) <= 1:
        return x, None
    raise ValueError(
        "Kernel terms, fixed effects and an exposure read columns, so beside them x must be a "
        "table. Flatten each row, and let the network reshape it."
    )


def outcome(
    x: Data,
    y: Data,
    weights: Data | None,
    likelihood: Likelihood | None,
    axis_name: Hashable | None = None,
    *,
    relative: bool = False,
) -> tuple[Table, Likelihood, Layout]:
    """Returns the rows with any classes as numbers, and the likelihood without its labels."""
    if likelihood is None:
        likelihood = Gaussian()
    parts.require("likelihood", likelihood, Likelihood, "Bernoulli() or Categorical(3)")
    likelihood, classes = likelihood.with_classes_of(y, weights)
    if classes is not None:
        y = classes.encode(y, weights)
    table = checks.table(x, y, weights, axis_name, relative=relative)
    names = checks.column_names(x)
    if likelihood.exposure_column is not None:
        position, *_ = columns.positions(
            "exposure", likelihood.exposure_column, table.inputs, names
        )
        likelihood = likelihood.replace(exposure=position)
    likelihood.check_host_rows(x, y, weights)
    layout = Layout(
        columns=names,
        y_is_column=table.y.shape[1:] == (1,),
        classes=classes,
        outputs=checks.column_names(y) if table.outputs > 1 else None,
    )
    return table, likelihood, layout


def validation(
    given: Sequence[Data] | None,
    table: Table,
    layout: Layout,
    spec: Spec,
    axis_name: Hashable | None,
) -> tuple[Table | None, Values | None]:
    """Returns any validation rows, and the mask of their observed cells if some are empty."""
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
        shape = table.inputs, table.outputs
        x = more_rows.as_matrix(spec.mean_function, x)
        held_out = more_rows.like(layout, spec.likelihood, shape, (x, y, weights), axis_name)
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from None
    return held_out, layout.cells_in_order(observed, y)


def on_the_host(
    x: Data, weights: Data | None, layout: Layout, table: Table, *, fetch: bool
) -> HostRows | None:
    """Returns the rows if the host has all of them, or if it may and can `fetch` them."""
    if table.axis is not None:
        return None
    on_device = [given for given in (x, weights) if isinstance(given, Array)]
    if on_device and not (fetch and all(map(device.is_at_hand, on_device))):
        return None
    if isinstance(x, Array):
        x = jax.device_get(x)
    x = np.asarray(checks.as_numbers("x", checks.in_order("x", x, layout.columns, table.inputs)))
    is_counted = np.ones(len(x), bool)
    if weights is not None:
        is_counted = np.asarray(jax.device_get(weights) if on_device else weights) > 0
    return HostRows(x.reshape(len(x), -1), is_counted)
