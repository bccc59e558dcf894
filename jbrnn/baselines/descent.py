"""Batch backpropagation's compiled loop."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.baselines.loss import SquaredError
from jbrnn.baselines.results import Backprop, History
from jbrnn.core import axes, checks, rows, scaling, status, trees
from jbrnn.core.checks import Table
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import General
from jbrnn.runtime import compiling

if TYPE_CHECKING:  # Reading a model file imports this package, and optax is slow to import.
    import optax


@dataclasses.dataclass(frozen=True)
class Config:
    """The static settings."""

    network: Dense | General
    optimizer: "optax.GradientTransformation | None"
    epochs: int
    block: int
    standardize: bool


class Settings(NamedTuple):
    """The traced settings."""

    slope: Array
    rate: Array | None
    tolerance: Array | None
    start: PyTree | None
    scalings: tuple[Scaling, Scaling] | None


class _State(NamedTuple):
    params: PyTree
    optimizer_state: "optax.OptState"
    history: History
    epoch: Array
    status: Array


@compiling.program("config")
def run(key: Array, table: Table, settings: Settings, config: Config) -> Backprop:
    x, y, weights, axis, _ = table.rows()
    y, settings = y.reshape(len(y), -1), trees.cast(settings, x.dtype)
    key, (slope, rate, tolerance, params, scalings) = axes.first((key, settings), axis)
    input_status = checks.status_of(x, y, weights=weights, axis=axis)
    if tolerance is None:
        span = 2 * scaling.unit_range(y, weights, axis).scale
        tolerance = 0.1 * jnp.where(span == 0, 1, span)

    fit_scaling = scaling.standard if config.standardize else scaling.identity
    x_scaling, y_scaling = fit_scaling(x, weights, axis), fit_scaling(y, weights, axis)
    if scalings is not None:  # The earlier fit's, except for the columns that were constant in it.
        x_scaling, y_scaling = (
            trees.where(earlier.scale == 0, own, earlier)
            for own, earlier in zip((x_scaling, y_scaling), scalings, strict=True)
        )
    x, y = rows.mask(x_scaling.apply(x), weights), rows.mask(y_scaling.apply(y), weights)
    constant, data = y_scaling.scale == 0, Rows(x, y, weights, axis)
    tolerance, total_weight = (
        tolerance / jnp.where(constant, 1, y_scaling.scale),
        rows.count(weights, axis),
    )
    objective = SquaredError(
        config.network, slope, data, total_weight, tolerance, constant, config.block
    )

    import optax

    if params is None:
        params = init_params(key, config.network, (x_scaling.scale != 0).astype(x.dtype))
    if (optimizer := config.optimizer) is None:
        rate = 1 / objective.max_curvature(params) if rate is None else rate
        optimizer = optax.sgd(rate)
    last = _descend(
        objective, optax.with_extra_args_support(optimizer), params, input_status, config.epochs
    )

    entries = jnp.minimum(jnp.arange(config.epochs + 1, dtype=jnp.int32), last.epoch)
    history = trees.take(last.history, entries)
    params, history = jax.tree.map(
        lambda a: jnp.where(input_status == Status.RUNNING.value, a, jnp.nan),
        (last.params, history),
    )
    return Backprop(
        params=params,
        slope=slope,
        rate=rate,
        loss=history.loss[-1],
        missed=history.missed[-1],
        epochs=last.epoch,
        status=last.status,
        history=history,
        x_scaling=x_scaling,
        y_scaling=jax.tree.map(lambda a: a.reshape(table.y.shape[1:]), y_scaling),
        mean_function=config.network,
        dtype=x.dtype,
    )


def init_params(key: Array, network: Dense | General, varying: Array) -> PyTree:
    """A custom network's own init, or Glorot's. A constant input uses no random numbers."""
    if isinstance(network, General):
        return network.init(key, varying)
    sizes, weights = (len(varying), *network.neurons, network.outputs), []
    for layer, shape in enumerate(itertools.pairwise(sizes)):
        draws = jax.random.uniform(jax.random.fold_in(key, layer), shape, varying.dtype, -1, 1)
        draws = draws[jnp.cumsum(varying.astype(jnp.int32)) - 1] * varying[:, None]
        weights.append(draws * math.sqrt(6) / jnp.sqrt(varying.sum() + shape[1]))
        varying = jnp.ones(shape[1], varying.dtype)
    return Layers(tuple(weights), tuple(jnp.zeros(size, varying.dtype) for size in sizes[1:]))


def _descend(
    objective: SquaredError,
    optimizer: "optax.GradientTransformationExtraArgs",
    params: PyTree,
    input_status: Array,
    epochs: int,
) -> _State:
    """Each iteration evaluates the weights, and takes a step unless they are the last."""
    import optax

    def iterate(state: _State) -> _State:
        entry, gradient = objective.evaluate(state.params)
        history = jax.tree.map(lambda a, value: a.at[state.epoch].set(value), state.history, entry)
        at_limit = state.epoch == epochs
        outcome = status.first(
            [
                (~jnp.isfinite(entry.loss), Status.DIVERGED),
                (entry.missed == 0, Status.CONVERGED),
                (at_limit & (entry.loss > 10 * (1 + history.loss[0])), Status.DIVERGED),
                (at_limit, Status.EPOCH_LIMIT),
            ],
            otherwise=Status.RUNNING,
        )
        step, optimizer_state = optimizer.update(
            gradient,
            state.optimizer_state,
            state.params,
            value=entry.loss,
            grad=gradient,
            value_fn=objective.loss,
        )
        running = outcome == Status.RUNNING.value
        params = trees.where(running, optax.apply_updates(state.params, step), state.params)
        return _State(
            params, optimizer_state, history, state.epoch + running.astype(jnp.int32), outcome
        )

    zeros = jnp.zeros(epochs + 1, objective.total_weight.dtype)
    first = _State(
        params, optimizer.init(params), History(zeros, zeros), jnp.int32(0), input_status
    )
    like = first, objective.slope, objective.tolerance, objective.data
    first = axes.varying_like(first, like, objective.data.axis)
    return trees.loop(lambda state: state.status == Status.RUNNING.value, iterate, first)
