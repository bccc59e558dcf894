"""Rosenblatt's perceptron."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.baselines import arguments
from jbrnn.baselines.results import Perceptron
from jbrnn.core import axes, checks, rows, scaling, status, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.runtime import compiling, device


class ThresholdUnits(NamedTuple):
    """The weights, (p, q), and the thresholds, (q,), of q outputs."""

    weights: Array
    threshold: Array

    def fire(self, row: Array) -> Array:
        """Returns which outputs are 1 for a row, (p,)."""
        return jnp.sum(row[:, None] * self.weights, axis=0) > self.threshold


class _Settings(NamedTuple):
    """The learning rate, and what is known of the weights and the threshold, or None."""

    rate: Array
    start_weights: Array | None
    start_threshold: Array | None
    fixed_threshold: Array | None


class _State(NamedTuple):
    units: ThresholdUnits
    epoch: Array
    has_moved: Array


@device.of_data
def perceptron(
    x: Data,
    y: Data,
    *,
    rate: float | Array = 1.0,
    threshold: float | Array | None = None,
    start: Perceptron | Data | None = None,
    epochs: int = 1000,
    weights: Data | None = None,
    standardize: bool = True,
    axis_name: Hashable | None = None,
) -> Perceptron:
    """Adds rate x (y - output)' to the weights, row by row, until they stop changing.

    The status is `CONVERGED` if every row is then right, and otherwise `NOT_SEPARATED`.

    Args:
        x: The inputs, (n, p) or (n,).
        y: 0s and 1s, (n,) or (n, outputs).
        rate: The learning rate.
        threshold: A scalar that x @ weights must exceed. By default it is learned, from 0.
        start: The starting weights, (p,) or (p, outputs), or an earlier result to resume.
        epochs: The most passes over the rows.
        weights: Multiplies each row's updates, (n,). A row of weight 0 may hold anything.
        standardize: Whether to update as if the columns had about mean 0 and variance 1, which
            makes their units matter little. The result is in x's own units either way.
        axis_name: A mapped axis that the rows are split over. Each shard gathers all of them.

    Returns:
        A `Perceptron`, with `weights` (p,) and a scalar `threshold`. If y is (n, outputs), they are
        (p, outputs) and (outputs,).

    >>> gate = perceptron([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    >>> Status(int(gate.status)).name
    'NOT_SEPARATED'
    """
    columns = checks.column_names(x)
    start_threshold = None
    if isinstance(start, Perceptron):
        checks.single(start.status, "start")
        x = checks.in_order("x", x, start.columns, len(start.weights))
        columns = start.columns
        start_threshold = start.threshold
        start = start.weights
    table = arguments.table(x, y, weights, axis_name)
    if not isinstance(y, Array) and not isinstance(weights, Array):
        _check_labels(np.asarray(checks.as_numbers("y", y)), weights)
    checks.switch("standardize", standardize)
    if threshold is not None:
        checks.within("threshold", threshold, -np.inf, ends=False)
    if start is not None:
        start = checks.array("start", start, table.inputs, *table.y.shape[1:])
    settings = _Settings(
        rate=arguments.positive("rate", rate, table.dtype),
        start_weights=arguments.placed(start, table.dtype),
        start_threshold=arguments.placed(start_threshold, table.dtype),
        fixed_threshold=arguments.placed(threshold, table.dtype),
    )
    result = _fit(table, settings, arguments.epoch_limit(epochs), bool(standardize))
    return dataclasses.replace(result, columns=columns)


def _check_labels(y: np.ndarray, weights: Data | None) -> None:
    """Raises for the first row that counts and whose y is neither 0 nor 1."""
    is_bad = (y != 0) & (y != 1)
    if weights is not None:
        is_bad[checks.as_numbers("weights", weights) == 0] = False
    if is_bad.any():
        place = tuple(np.argwhere(is_bad)[0])
        raise ValueError(
            f"y must hold only 0 and 1, but has {y[place]} at row {place[0]}. "
            "Pass y == label, or a column of those for each class."
        )


@compiling.program("standardize")
def _fit(table: Table, settings: _Settings, epochs: Array, standardize: bool) -> Perceptron:
    x, y, weights, axis, _ = table.rows()
    y = y.reshape(len(y), -1)
    settings = axes.first(trees.cast(settings, x.dtype), axis)
    input_status = _input_status(Rows(x, y, weights, axis))
    is_valid = input_status == Status.RUNNING.value

    # The rule takes one row after another, so every shard runs it on all of them.
    data = rows.gather(Rows(rows.mask(x, weights), rows.mask(y, weights), weights, axis))
    first = _State(_starting_units(data, settings), epoch=jnp.int32(0), has_moved=is_valid)
    last = _learn(first, data, settings, epochs, standardize)

    is_wrong = (jax.vmap(last.units.fire)(data.x) != (data.y == 1)).any(axis=1)
    missed = jnp.where(is_wrong, data.weights, 0).sum()
    cases: list[status.Case] = [
        (~is_valid, input_status),
        (~jnp.isfinite(jnp.vstack(last.units)).all(), Status.DIVERGED),
        (missed > 0, Status.NOT_SEPARATED),
    ]
    units, missed = jax.tree.map(
        lambda leaf: jnp.where(is_valid, leaf, jnp.nan), (last.units, missed)
    )
    output_shape = table.y.shape[1:]
    return Perceptron(
        weights=units.weights.reshape(-1, *output_shape),
        threshold=units.threshold.reshape(output_shape),
        missed=missed,
        epochs=last.epoch,
        status=status.first(cases, Status.CONVERGED),
        dtype=x.dtype,
    )


def _input_status(data: Rows) -> Array:
    """Returns `RUNNING` if the rows that count are finite and have only 0s and 1s in y."""
    x, y, weights, axis, _ = data
    of_values = checks.status_of(x, y, weights=weights, axis=axis)
    is_binary = rows.every((rows.mask(y, weights) == 0) | (y == 1), axis)
    cases: list[status.Case] = [
        (of_values != Status.RUNNING.value, of_values),
        (~is_binary, Status.BAD_LABELS),
    ]
    return status.first(cases, Status.RUNNING)


def _starting_units(data: Rows, settings: _Settings) -> ThresholdUnits:
    """Returns the weights and thresholds that were given, with 0 for those that were not."""
    dtype = data.x.dtype
    inputs = data.x.shape[1]
    outputs = data.y.shape[1]
    if settings.start_weights is None:
        weights = jnp.zeros((inputs, outputs), dtype)
    else:
        weights = settings.start_weights.reshape(inputs, outputs)
    if settings.fixed_threshold is not None:
        threshold = jnp.full(outputs, settings.fixed_threshold, dtype)
    elif settings.start_threshold is not None:
        threshold = jnp.full(outputs, settings.start_threshold, dtype)
    else:
        threshold = jnp.zeros(outputs, dtype)
    return ThresholdUnits(weights, threshold)


def _learn(
    first: _State, data: Rows, settings: _Settings, epochs: Array, standardize: bool
) -> _State:
    """Applies Rosenblatt's rule to each row in turn, until an epoch leaves the units unchanged.

    The rule acts on standardized inputs, and each update is converted to x's own units.
    """
    learns_threshold = settings.fixed_threshold is None
    if standardize:
        center, inverse_variance = _preconditioner(data, centered=learns_threshold)
    else:
        center = jnp.zeros_like(data.x[0])
        inverse_variance = jnp.ones_like(data.x[0])

    def update(units: ThresholdUnits, row: tuple[Array, ...]) -> tuple[ThresholdUnits, None]:
        x, y, weight = row
        error = settings.rate * weight * (y - units.fire(x).astype(y.dtype))
        step = jnp.outer((x - center) * inverse_variance, error)
        threshold = units.threshold
        if learns_threshold:
            threshold += jnp.sum(center[:, None] * step, axis=0) - error
        return ThresholdUnits(units.weights + step, threshold), None

    def epoch(state: _State) -> _State:
        before = state.units
        after, _ = lax.scan(update, before, (data.x, data.y, data.weights))
        has_moved = (after.weights != before.weights).any()
        has_moved |= (after.threshold != before.threshold).any()
        return _State(after, state.epoch + 1, has_moved)

    first = trees.varying_like(first, (data.x, data.y, data.weights, settings.rate, epochs))
    return trees.loop(lambda state: state.has_moved & (state.epoch < epochs), epoch, first)


def _preconditioner(data: Rows, *, centered: bool) -> tuple[Array, Array]:
    """Returns each column's centre, and 1 over its mean square from there, both (p,).

    The scale is rounded to a power of two, and the centre to a quarter of that. Whole numbers then
    stay exact, and so do their many ties. Unless it is `centered`, the centre is 0.
    """
    mean, scale = scaling.standard(data.x, data.weights)
    if not centered:
        scale = jnp.hypot(mean, scale)
    _, exponent = jnp.frexp(scale * 2**0.5)
    rounded_scale = jnp.ldexp(jnp.ones_like(scale), exponent - 1)
    inverse_variance = jnp.where(scale == 0, 0, 1 / rounded_scale / rounded_scale)
    if not centered:
        return jnp.zeros_like(mean), inverse_variance
    return jnp.round(4 * mean / rounded_scale) * rounded_scale / 4, inverse_variance
