"""Batch backpropagation's compiled loop."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.baselines.results import Backprop, History
from jbrnn.baselines.squared_error import SquaredError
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
    """The settings that a program is compiled for. They are the arguments of `backprop`."""

    network: Dense | General
    optimizer: "optax.GradientTransformation | None"
    epochs: int
    block: int
    standardize: bool


class Settings(NamedTuple):
    """The settings that may change without a new compilation. None asks for the default.

    Attributes:
        slope, rate, tolerance: As in `backprop`.
        start: The starting parameters.
        scalings: Those of x and of y, from a fit that is resumed.
    """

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
    """Scales the rows, and takes full-batch gradient steps on their squared error."""
    import optax

    x, y, weights, axis, _ = table.rows()
    y = y.reshape(len(y), -1)
    key, settings = axes.first((key, trees.cast(settings, x.dtype)), axis)
    input_status = checks.status_of(x, y, weights=weights, axis=axis)

    data = Rows(x, y, weights, axis)
    x_scaling, y_scaling = _scalings(data, settings.scalings, config.standardize)
    objective = _objective(data, x_scaling, y_scaling, settings, config)

    params = settings.start
    if params is None:
        is_varying = (x_scaling.scale != 0).astype(x.dtype)
        params = init_params(key, config.network, is_varying)
    optimizer = config.optimizer
    rate = settings.rate
    if optimizer is None:
        if rate is None:
            rate = 1 / objective.max_curvature(params)
        optimizer = optax.sgd(rate)
    optimizer = optax.with_extra_args_support(optimizer)
    last = _descend(objective, optimizer, params, input_status, config.epochs)

    # The entries after the last epoch repeat it.
    entries = jnp.minimum(jnp.arange(config.epochs + 1, dtype=jnp.int32), last.epoch)
    history = trees.take(last.history, entries)
    is_valid = input_status == Status.RUNNING.value
    params, history = jax.tree.map(
        lambda leaf: jnp.where(is_valid, leaf, jnp.nan), (last.params, history)
    )
    return Backprop(
        params=params,
        slope=settings.slope,
        rate=rate,
        loss=history.loss[-1],
        missed=history.missed[-1],
        epochs=last.epoch,
        status=last.status,
        history=history,
        x_scaling=x_scaling,
        y_scaling=jax.tree.map(lambda leaf: leaf.reshape(table.y.shape[1:]), y_scaling),
        mean_function=config.network,
        dtype=x.dtype,
    )


def init_params(key: Array, network: Dense | General, is_varying: Array) -> PyTree:
    """Returns a custom network's own start, or Glorot's uniform weights with biases of 0.

    Args:
        is_varying: 1 for each input that varies and 0 for a constant one, (p,).
    """
    if isinstance(network, General):
        return network.init(key, is_varying)
    dtype = is_varying.dtype
    sizes = (len(is_varying), *network.neurons, network.outputs)
    weights = []
    for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(sizes)):
        draws = jax.random.uniform(jax.random.fold_in(key, layer), (fan_in, fan_out), dtype, -1, 1)
        # A constant input takes no random numbers, so the others start as if it were absent.
        rank_among_varying = jnp.cumsum(is_varying.astype(jnp.int32)) - 1
        draws = draws[rank_among_varying] * is_varying[:, None]
        weights.append(draws * math.sqrt(6) / jnp.sqrt(is_varying.sum() + fan_out))
        is_varying = jnp.ones(fan_out, dtype)
    biases = [jnp.zeros(size, dtype) for size in sizes[1:]]
    return Layers(tuple(weights), tuple(biases))


def _scalings(
    data: Rows, earlier: tuple[Scaling, Scaling] | None, standardize: bool
) -> tuple[Scaling, Scaling]:
    """Returns the scalings of x and of y.

    A fit that is resumed keeps its earlier ones, except for the columns that were constant then.
    """
    if standardize:
        learn = scaling.standard
    else:
        learn = scaling.identity
    x_scaling = learn(data.x, data.weights, data.axis)
    y_scaling = learn(data.y, data.weights, data.axis)
    if earlier is not None:
        earlier_x, earlier_y = earlier
        x_scaling = trees.where(earlier_x.scale == 0, x_scaling, earlier_x)
        y_scaling = trees.where(earlier_y.scale == 0, y_scaling, earlier_y)
    return x_scaling, y_scaling


def _objective(
    data: Rows, x_scaling: Scaling, y_scaling: Scaling, settings: Settings, config: Config
) -> SquaredError:
    """Returns the squared error of the scaled rows, with the tolerance in the same units."""
    x, y, weights, axis, _ = data
    tolerance = settings.tolerance
    if tolerance is None:
        y_range = 2 * scaling.unit_range(y, weights, axis).scale
        tolerance = 0.1 * jnp.where(y_range == 0, 1, y_range)
    is_constant = y_scaling.scale == 0
    scaled_x = rows.mask(x_scaling.apply(x), weights)
    scaled_y = rows.mask(y_scaling.apply(y), weights)
    return SquaredError(
        network=config.network,
        slope=settings.slope,
        data=Rows(scaled_x, scaled_y, weights, axis),
        total_weight=rows.count(weights, axis),
        tolerance=tolerance / jnp.where(is_constant, 1, y_scaling.scale),
        is_constant=is_constant,
        block=config.block,
    )


def _descend(
    objective: SquaredError,
    optimizer: "optax.GradientTransformationExtraArgs",
    params: PyTree,
    input_status: Array,
    epochs: int,
) -> _State:
    """Runs the epochs. Each evaluates the parameters, and takes a step unless they are the last."""
    import optax

    def epoch(state: _State) -> _State:
        entry, gradient = objective.evaluate(state.params)
        history = jax.tree.map(
            lambda series, value: series.at[state.epoch].set(value), state.history, entry
        )
        outcome = _status(entry, first_loss=history.loss[0], is_at_limit=state.epoch == epochs)
        step, optimizer_state = optimizer.update(
            gradient,
            state.optimizer_state,
            state.params,
            value=entry.loss,
            grad=gradient,
            value_fn=objective.loss,
        )
        is_running = outcome == Status.RUNNING.value
        stepped = optax.apply_updates(state.params, step)
        return _State(
            params=trees.where(is_running, stepped, state.params),
            optimizer_state=optimizer_state,
            history=history,
            epoch=state.epoch + is_running.astype(jnp.int32),
            status=outcome,
        )

    zeros = jnp.zeros(epochs + 1, objective.total_weight.dtype)
    first = _State(
        params=params,
        optimizer_state=optimizer.init(params),
        history=History(loss=zeros, missed=zeros),
        epoch=jnp.int32(0),
        status=input_status,
    )
    loop_inputs = (first, objective.slope, objective.tolerance, objective.data)
    first = axes.varying_like(first, loop_inputs, objective.data.axis)
    return trees.loop(lambda state: state.status == Status.RUNNING.value, epoch, first)


def _status(entry: History, first_loss: Array, is_at_limit: Array) -> Array:
    """Returns how a fit stands. A loss that ends far above its start has diverged, if finite."""
    has_grown = entry.loss > 10 * (1 + first_loss)
    cases: list[status.Case] = [
        (~jnp.isfinite(entry.loss), Status.DIVERGED),
        (entry.missed == 0, Status.CONVERGED),
        (is_at_limit & has_grown, Status.DIVERGED),
        (is_at_limit, Status.EPOCH_LIMIT),
    ]
    return status.first(cases, otherwise=Status.RUNNING)
