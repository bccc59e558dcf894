"""Checks the rows among a call's arguments: a fit's own, and more of the kind that a model had."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.model import Layout, Model
from jbrnn.core import cells, checks, columns, compiling, labels, parts, rows, status
from jbrnn.core.checks import Data, Table, Values
from jbrnn.core.labels import Labels
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.warping import Logged
from jbrnn.likelihoods import Gaussian, Likelihood
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.counts import Counts


def on_the_host(
    x: Data, weights: Data | None, layout: Layout, table: Table, *, fetch: bool = False
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns x and which of its rows count, if the host has all of them or can `fetch` them."""
    if table.axis is not None:
        return None
    on_device = [a for a in (x, weights) if isinstance(a, Array)]
    if on_device and not (fetch and all(map(_is_at_hand, on_device))):
        return None
    x, weights = (jax.device_get(a) if isinstance(a, Array) else a for a in (x, weights))
    x = np.asarray(checks.as_numbers("x", checks.in_order("x", x, layout.columns, table.inputs)))
    counted = np.ones(len(x), bool) if weights is None else np.asarray(weights) > 0
    return x.reshape(len(x), -1), counted


def _is_at_hand(array: Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable


def outcome(
    x: Data,
    y: Data,
    weights: Data | None,
    likelihood: Likelihood | None,
    axis_name: Hashable | None = None,
    *,
    relative: bool = False,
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
    table = checks.table(x, y, weights, axis_name, relative=relative)
    if isinstance(likelihood, Counts) and likelihood.exposure is not None:
        place = columns.positions(
            "exposure", likelihood.exposure, table.inputs, checks.column_names(x)
        )
        likelihood = likelihood.replace(exposure=place[0])
    check_counts(likelihood, x, y, weights)
    names = checks.column_names(y) if table.outputs > 1 else None
    layout = Layout(checks.column_names(x), table.y.shape[1:] == (1,), classes, names)
    return table, likelihood, layout


def rows_for(
    fitted: Model,
    x: Data,
    y: Data,
    weights: Data | None,
    axis_name: Hashable | None = None,
    fewest: int = 2,
) -> Table:
    """More rows of the kind that a model was fitted on."""
    shape = fitted.x_scaling.scale.shape[-1], fitted._targets
    return _like(fitted._layout, fitted._likelihood, shape, (x, y, weights), axis_name, fewest)


def cells_for(
    fitted: Model,
    x: Data,
    y: Data,
    weights: Data | None,
    observed: Data | None,
    noise: Data | None,
    fewest: int = 2,
) -> tuple[Table, Data | None]:
    """`rows_for`, with NaN in the empty cells, and the weights as the fit had them."""
    y, weights, observed = cells.split(observed, y, weights, fewest)
    noise = fitted._layout.cells_in_order(variances(noise, y, weights, observed), y)
    table = with_noise(
        rows_for(fitted, x, y, weights, None, fewest), noise, fitted._likelihood, fitted
    )
    if observed is not None:
        table = cells.marked(table, fitted._layout.cells_in_order(observed, y))
    return table, weights


def _like(
    layout: Layout,
    likelihood: Likelihood,
    shape: tuple[int, int],
    given: tuple[Data, Data, Data | None],
    axis_name: Hashable | None,
    fewest: int = 2,
) -> Table:
    (x, y, weights), (inputs, outputs) = given, shape
    y = layout.in_order(y) if layout.classes is None else layout.classes.encode(y, weights)
    x = checks.in_order("x", x, layout.columns, inputs)
    table = checks.table(x, y, weights, axis_name, fewest)
    if (table.inputs, table.outputs) != shape:
        raise ValueError(
            f"x and y must have {inputs} and {outputs} columns, as the training rows do, not "
            f"shapes {table.x.shape} and {table.y.shape}."
        )
    check_counts(likelihood, x, y, weights)
    return table


def validation(
    given: Sequence[Data] | None,
    table: Table,
    layout: Layout,
    likelihood: Likelihood,
    axis_name: Hashable | None,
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
        shape = table.inputs, table.outputs
        found = _like(layout, likelihood, shape, (x, y, weights), axis_name)
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from None
    return found, layout.cells_in_order(observed, y)


def variances(noise: Data | None, y: Data, weights: Data | None, observed: Any) -> Values | None:
    """Checks the `noise` argument, and gives it y's shape and its order of columns."""
    if noise is None:
        return None
    if isinstance(noise, bool | np.bool_):
        raise ValueError(
            "noise holds the known variances of y. To have them learned, leave it out."
        )
    names = checks.column_names(y)
    if set(names or [None]) <= set(checks.column_names(noise) or ()):
        noise = checks.in_order("noise", noise, names, len(names or ()))
    found, shape = checks.as_numbers("noise", noise), np.shape(y)
    if found.ndim and found.shape != shape and not found.size == np.prod(shape) == shape[0]:
        raise ValueError(f"noise must be one number, or have y's shape {shape}, not {found.shape}.")
    xp = np if isinstance(found, np.ndarray) else jnp
    found = found.reshape(shape) if found.ndim else xp.broadcast_to(found, shape)
    if not any(isinstance(a, Array) for a in (found, weights, observed)):
        bad = ~(np.isfinite(found) & (found >= 0)) & (observed is None or observed)
        _refuse(bad, weights, "noise", found, "A variance is finite and not negative.")
    return found


def with_noise(table: Table, noise: Any, likelihood: Likelihood, fitted: Model | None) -> Table:
    if noise is None:
        return table
    require_normal(likelihood, fitted)
    return table._replace(noise=checks.place(noise, table.dtype))


def require_normal(likelihood: Likelihood, fitted: Model | None) -> None:
    """Known variances are those of normal noise, in y's own units."""
    if likelihood != Gaussian():
        raise ValueError(f"Known variances go with Gaussian noise, and this is {likelihood}.")
    units = fitted and fitted.y_scaling
    if (
        isinstance(units, Logged)
        and not compiling.traced(units)
        and np.any(jax.device_get(units.ceiling))
    ):
        raise ValueError("This model is of log y, and takes no variances. Fit it with `noise`.")


def exposure(likelihood: Likelihood) -> Any:
    """Its column of x, or None."""
    return likelihood.exposure if isinstance(likelihood, Counts) else None


def fault(raw: Rows, likelihood: Likelihood, has_gaps: bool, fewest: int = 2) -> Array:
    """RUNNING, or what the host would have refused these rows for."""
    arrays = [raw.x, cells.filled(raw.y) if has_gaps else raw.y]
    if raw.noise is not None:
        arrays.append(jnp.where(jnp.isnan(raw.y).reshape(raw.noise.shape), 0, jnp.sqrt(raw.noise)))
    found = checks.status_of(*arrays, weights=raw.weights, axis=raw.axis, least=fewest)
    if (allowed := likelihood._allows(raw)) is None:
        return found
    unknown = ~rows.every((raw.weights == 0) | allowed, raw.axis)
    return status.first([(found != Status.RUNNING, found), (unknown, Status.BAD_LABELS)], found)


def require_positive(start: Model, y: Data, weights: Data | None) -> None:
    units = start.y_scaling
    if not isinstance(units, Logged) or isinstance(y, Array) or compiling.traced(units, weights):
        return
    values = np.asarray(start._layout.in_order(y), float).reshape(len(y), -1)
    ceiling = np.reshape(jax.device_get(units.ceiling), (-1, values.shape[1]))[0]
    bad = ((values <= 0) & (ceiling > 0)).any(axis=1)
    if (bad := bad & (weights is None or np.asarray(jax.device_get(weights)) > 0)).any():
        raise ValueError(
            f"The model was fitted to the logarithm of y, and y is not positive at row "
            f"{bad.argmax()}. Fit these rows afresh."
        )


def check_counts(likelihood: Likelihood, x: Data, y: Data, weights: Data | None) -> None:
    """Where the host has them."""
    if not isinstance(likelihood, Counts) or isinstance(weights, Array):
        return
    if isinstance(y := checks.as_numbers("y", y), np.ndarray):
        _refuse(y < 0, weights, "y", y, "Counts are not negative.")
    if likelihood.exposure is not None and not isinstance(x, Array):
        own = checks.as_numbers("x", x).reshape(len(y), -1)[:, exposure(likelihood)]
        _refuse(
            ~(own > 0), weights, "The exposure", own, "It must be positive, or its row left out."
        )


def _refuse(bad: Any, weights: Data | None, name: str, values: Any, rule: str) -> None:
    bad, values = bad.reshape(len(bad), -1), values.reshape(len(bad), -1)
    if weights is not None and np.shape(weights) == (len(bad),):
        bad = bad & (np.asarray(weights)[:, None] > 0)
    if bad.any():
        row, column = np.argwhere(bad)[0]
        place = f"row {row}" + f", column {column}" * (bad.shape[1] > 1)
        raise ValueError(f"{name} is {values[row, column]:g} at {place}. {rule}")
