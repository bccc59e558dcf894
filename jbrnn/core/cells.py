"""The empty cells of y. Within a fit they hold NaN, so they travel with their rows."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, rows
from jbrnn.core.checks import Data, Named, Table, Values
from jbrnn.core.rows import Rows
from jbrnn.runtime import compiling

T = TypeVar("T")


def mask(observed: Data, y: Data) -> Values:
    """Checks the `observed` argument, whose named columns follow y's."""
    names = checks.column_names(y)
    observed = checks.in_order("observed", observed, names, len(names or ()))
    values = checks.as_numbers("observed", observed)
    if values.shape != np.shape(y) or not values.ndim:
        raise ValueError(f"observed must have y's shape {np.shape(y)}, not {values.shape}.")
    if isinstance(values, np.ndarray) and not np.isin(values, (0, 1)).all():
        raise ValueError("observed must hold only True and False, as ~np.isnan(y) does.")
    return values.astype(bool)


def split(
    observed: Data | None, y: Data, weights: Data | None, fewest: int = 2
) -> tuple[Data, Data, Values | None]:
    """Divides what is not observed into whole rows and single cells.

    Returns:
        y in a form that can be checked, weights that are 0 for the empty rows, and the mask if any
        other cell is empty.
    """
    if observed is None:
        return y, weights, None
    is_observed = mask(observed, y)
    n = len(is_observed)
    weights = np.ones(n, "f4") if weights is None else checks.as_numbers("weights", weights)
    checks.check_one_a_row(weights, n)
    if isinstance(is_observed, Array):
        return _split_on_device(is_observed, y, weights)
    is_counted = np.count_nonzero(is_observed.reshape(n, -1), axis=1) > 0
    if isinstance(weights, Array):
        weights = _of_rows_with_a_cell(weights, jax.device_put(is_observed))
    else:
        weights = np.where(is_counted, weights, 0)
        is_counted &= weights > 0
    if is_observed[is_counted].all():
        return y, weights, None
    return _with_placeholders(y, is_observed & is_counted[:, None], fewest), weights, is_observed


def marked(table: Table, observed: Values | None) -> Table:
    """Returns the table with NaN in its empty cells."""
    if observed is None:
        observed = np.array(True)
    return table._replace(y=_marked(table.y, jax.device_put(observed)))


def filled(y: Array, values: Array | float = 0.0) -> Array:
    """Returns y with these values in its empty cells."""
    return jnp.where(jnp.isnan(y), values, y)


def with_means(data: Rows) -> Rows:
    """Returns the rows with each column's mean in its empty cells, for a rough estimate."""

    def mean(column: Rows) -> Array:
        return rows.mean(lambda part: part, column.y, column.weights, column.axis)

    return data._replace(y=filled(data.y, by_column(mean, data)[None]))


def counts(data: Rows) -> Array:
    """Returns how many cells each column has, counted by their weights."""
    return by_column(lambda column: rows.count(column.weights, column.axis), data)


def by_column(function: Callable[[Rows], T], data: Rows) -> T:
    """Maps over the columns of y, each with the weight 0 in its empty cells."""

    def of_column(y: Array) -> T:
        weights = jnp.where(jnp.isnan(y), 0, data.weights)
        return function(data._replace(y=rows.mask(y, weights), weights=weights))

    return jax.vmap(of_column, 1)(data.y)


def _split_on_device(
    is_observed: Array, y: Data, weights: Values
) -> tuple[Data, Data, Values | None]:
    """The host cannot tell which cells to check, so a y with gaps goes to the device as it is."""
    weights = _of_rows_with_a_cell(jax.device_put(weights), is_observed)
    if is_observed.size == len(is_observed):
        return y, weights, None
    values = checks.as_numbers("y", y)
    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
        y = jax.device_put(values)
    return y, weights, is_observed


def _with_placeholders(y: Data, is_counted: np.ndarray, fewest: int) -> Data:
    """An empty cell takes its column's first value, which passes any check that the others do."""
    names = checks.column_names(y)
    values = checks.as_numbers("y", y)
    has_few = is_counted.sum(axis=0) < fewest
    if has_few.any():
        column = checks.column_name(has_few.argmax(), names)
        raise ValueError(f"y has fewer than 2 observed cells in {column}. Leave the column out.")
    if isinstance(values, Array):
        return values
    firsts = values[is_counted.argmax(axis=0), np.arange(len(has_few))]
    values = np.where(is_counted, values, np.where(is_counted.any(axis=0), firsts, 1))
    if names:
        return Named(values, names)
    return values


@compiling.program()
def _of_rows_with_a_cell(weights: Array, observed: Array) -> Array:
    has_a_cell = observed.reshape(len(observed), -1).any(axis=1)
    return jnp.where(has_a_cell, weights, jnp.zeros_like(weights))


@compiling.program()
def _marked(y: Array, observed: Array) -> Array:
    """A NaN in an observed cell becomes infinite, and so is still refused."""
    y = y.astype(checks.working_dtype(y))
    return jnp.where(observed, filled(y, jnp.inf), jnp.nan)
