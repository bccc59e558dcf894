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
    weights: Array  # (p, q)
    threshold: Array  # (q,)

    def fire(self, row: Array) -> Array:
        return jnp.sum(row[:, None] * self.weights, axis=0) > self.threshold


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
    columns, learned = checks.column_names(x), None
    if isinstance(start, Perceptron):
        checks.single(start.status, "start")
        x = checks.in_order("x", x, start.columns, len(start.weights))
        columns, learned, start = start.columns, start.threshold, start.weights
    table = arguments.table(x, y, weights, axis_name)
    if not isinstance(y, Array) and not isinstance(weights, Array):
        _check_labels(np.asarray(checks.as_numbers("y", y)), weights)
    checks.switch("standardize", standardize)
    if threshold is not None:
        checks.within("threshold", threshold, -np.inf, ends=False)
    if start is not None:
        start = checks.array("start", start, table.inputs, *table.y.shape[1:])
    initial = jax.tree.map(lambda a: checks.place(a, table.dtype), (start, learned, threshold))
    rate = arguments.positive("rate", rate, table.dtype)
    result = _fit(table, (rate, *initial), arguments.epoch_limit(epochs), bool(standardize))
    return dataclasses.replace(result, columns=columns)


def _check_labels(y: np.ndarray, weights: Data | None) -> None:
    bad = (y != 0) & (y != 1)
    if weights is not None:
        bad[checks.as_numbers("weights", weights) == 0] = False
    if len(places := np.argwhere(bad)):
        raise ValueError(
            f"y must hold only 0 and 1, but has {y[tuple(places[0])]} at row {places[0][0]}. "
            "Pass y == label, or a column of those for each class."
        )


@compiling.program("standardize")
def _fit(table: Table, settings: tuple, epochs: Array, standardize: bool) -> Perceptron:
    x, y, weights, axis, _ = table.rows()
    settings = trees.cast(settings, x.dtype)
    rate, start, learned, fixed = axes.first(settings, axis)
    y, shape = y.reshape(len(y), -1), (x.shape[1], table.outputs)
    input_status = checks.status_of(x, y, weights=weights, axis=axis)
    labels = rows.every((rows.mask(y, weights) == 0) | (y == 1), axis)
    input_status = status.first(
        [(input_status != 0, input_status), (~labels, Status.BAD_LABELS)], Status.RUNNING
    )
    x, y, weights, *_ = rows.gather(
        Rows(rows.mask(x, weights), rows.mask(y, weights), weights, axis)
    )
    center, inverse_variance = _preconditioner(
        x, weights, centered=fixed is None, standardize=standardize
    )

    def update(units: ThresholdUnits, row: tuple[Array, ...]) -> tuple[ThresholdUnits, None]:
        x, y, weight = row
        error = rate * weight * (y - units.fire(x).astype(y.dtype))
        change = jnp.outer((x - center) * inverse_variance, error)
        shift = jnp.sum(center[:, None] * change, axis=0) - error if fixed is None else 0
        return ThresholdUnits(units.weights + change, units.threshold + shift), None

    def epoch(carry: tuple[ThresholdUnits, Array, Array]) -> tuple[ThresholdUnits, Array, Array]:
        units = lax.scan(update, carry[0], (x, y, weights))[0]
        moved = jnp.stack([(a != b).any() for a, b in zip(units, carry[0], strict=True)]).any()
        return units, carry[1] + 1, moved

    threshold = next(a for a in (fixed, learned, 0) if a is not None)
    first = ThresholdUnits(
        jnp.zeros(shape, x.dtype) if start is None else start.reshape(shape),
        jnp.full(shape[1], threshold, x.dtype),
    )
    carry = trees.varying_like(
        (first, jnp.int32(0), input_status == 0), (x, y, weights, rate, epochs)
    )
    units, epochs_run, _ = trees.loop(lambda carry: carry[2] & (carry[1] < epochs), epoch, carry)
    wrong = (jax.vmap(units.fire)(x) != (y == 1)).any(axis=1)
    missed, finite = jnp.where(wrong, weights, 0).sum(), jnp.isfinite(jnp.vstack(units)).all()
    units, missed = jax.tree.map(
        lambda a: jnp.where(input_status == 0, a, jnp.nan), (units, missed)
    )
    cases: list[status.Case] = [
        (input_status != 0, input_status),
        (~finite, Status.DIVERGED),
        (missed > 0, Status.NOT_SEPARATED),
    ]
    return Perceptron(
        weights=units.weights.reshape(-1, *table.y.shape[1:]),
        threshold=units.threshold.reshape(table.y.shape[1:]),
        missed=missed,
        epochs=epochs_run,
        status=status.first(cases, Status.CONVERGED),
        dtype=x.dtype,
    )


def _preconditioner(
    x: Array, weights: Array, *, centered: bool, standardize: bool
) -> tuple[Array, Array]:
    """Each column's centre, and 1 over its mean square from there.

    Both are rounded to a few bits. Whole numbers then stay exact, and so do their many ties.
    """
    if not standardize:
        return jnp.zeros_like(x[0]), jnp.ones_like(x[0])
    center, scale = scaling.standard(x, weights)
    scale = scale if centered else jnp.hypot(center, scale)
    unit = jnp.ldexp(jnp.ones_like(scale), jnp.frexp(scale * 2**0.5)[1] - 1)
    center = jnp.round(4 * center / unit) * unit / 4 if centered else jnp.zeros_like(center)
    return center, jnp.where(scale == 0, 0, 1 / unit / unit)
