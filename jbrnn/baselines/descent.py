"""Batch backpropagation's compiled loop."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jbrnn.baselines.results import Backprop, History
from jbrnn.baselines.squares import Squares
from jbrnn.core import axes, checks, rows, scaling, status, trees
from jbrnn.core.checks import Table
from jbrnn.core.linalg import full_precision
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import General


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is compiled in."""

    network: Dense | General
    optimizer: optax.GradientTransformation | None
    epochs: int
    block: int
    standardize: bool


class Settings(NamedTuple):
    slope: Array
    rate: Array | None
    tolerance: Array | None
    start: PyTree | None
    scalings: tuple[Scaling, Scaling] | None


class _Carry(NamedTuple):
    params: PyTree
    memory: optax.OptState
    history: History
    epoch: Array
    status: Array


@functools.partial(jax.jit, static_argnames="plan")
@full_precision
def run(key: Array, table: Table, settings: Settings, plan: Plan) -> Backprop:
    x, y, weights, axis = table.rows()
    y, settings = y.reshape(len(y), -1), trees.cast(settings, x.dtype)
    key, (slope, rate, tolerance, params, scalings) = axes.first((key, settings), axis)
    fault = checks.status_of(x, y, weights=weights, axis=axis)
    if tolerance is None:
        span = 2 * scaling.unit_range(y, weights, axis).scale
        tolerance = 0.1 * jnp.where(span == 0, 1, span)

    measure = scaling.standard if plan.standardize else scaling.identity
    x_scaling, y_scaling = measure(x, weights, axis), measure(y, weights, axis)
    if scalings is not None:  # The earlier fit's, but for the columns that were constant in it.
        x_scaling, y_scaling = (
            trees.where(earlier.scale == 0, own, earlier)
            for own, earlier in zip((x_scaling, y_scaling), scalings, strict=True)
        )
    x, y = rows.mask(x_scaling.apply(x), weights), rows.mask(y_scaling.apply(y), weights)
    constant, data = y_scaling.scale == 0, Rows(x, y, weights, axis)
    tolerance, mass = tolerance / jnp.where(constant, 1, y_scaling.scale), rows.count(weights, axis)
    squares = Squares(plan.network, slope, data, mass, tolerance, constant, plan.block)

    if params is None:
        params = start(key, plan.network, (x_scaling.scale != 0).astype(x.dtype))
    if (optimizer := plan.optimizer) is None:
        rate = 1 / squares.sharpness(params) if rate is None else rate
        optimizer = optax.sgd(rate)
    last = _descend(squares, optax.with_extra_args_support(optimizer), params, fault, plan.epochs)

    entries = jnp.minimum(jnp.arange(plan.epochs + 1, dtype=jnp.int32), last.epoch)
    history = trees.take(last.history, entries)
    params, history = jax.tree.map(
        lambda a: jnp.where(fault == Status.RUNNING.value, a, jnp.nan), (last.params, history)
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
        _network=plan.network,
        _dtype=x.dtype,
    )


def start(key: Array, network: Dense | General, varying: Array) -> PyTree:
    """A custom network's own start, or Glorot's. A constant input uses up no random numbers."""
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
    squares: Squares,
    optimizer: optax.GradientTransformationExtraArgs,
    params: PyTree,
    fault: Array,
    epochs: int,
) -> _Carry:
    """Each turn of the loop evaluates the weights, and takes a step unless they are the last."""

    def turn(now: _Carry) -> _Carry:
        entry, gradient = squares.evaluate(now.params)
        history = jax.tree.map(lambda a, value: a.at[now.epoch].set(value), now.history, entry)
        over = now.epoch == epochs
        outcome = status.first(
            [
                (~jnp.isfinite(entry.loss), Status.DIVERGED),
                (entry.missed == 0, Status.CONVERGED),
                (over & (entry.loss > 10 * (1 + history.loss[0])), Status.DIVERGED),
                (over, Status.EPOCH_LIMIT),
            ],
            otherwise=Status.RUNNING,
        )
        step, memory = optimizer.update(
            gradient, now.memory, now.params, value=entry.loss, grad=gradient, value_fn=squares.loss
        )
        goes_on = outcome == Status.RUNNING.value
        params = trees.where(goes_on, optax.apply_updates(now.params, step), now.params)
        return _Carry(params, memory, history, now.epoch + goes_on.astype(jnp.int32), outcome)

    blank = jnp.zeros(epochs + 1, squares.mass.dtype)
    first = _Carry(params, optimizer.init(params), History(blank, blank), jnp.int32(0), fault)
    like = first, squares.slope, squares.tolerance, squares.data
    first = axes.varying_like(first, like, squares.data.axis)
    return trees.loop(lambda now: now.status == Status.RUNNING.value, turn, first)
