"""Batch backpropagation: the entry point."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.baselines import arguments, descent, sizing, squared_error
from jbrnn.baselines.results import Backprop
from jbrnn.core import checks
from jbrnn.core.checks import Data, Table
from jbrnn.core.trees import PyTree
from jbrnn.networks.building import Sizes, architecture
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import General, Network
from jbrnn.runtime import device

if TYPE_CHECKING:  # Reading a model file imports this package, and optax is slow to import.
    import optax

_MAX_EPOCHS = 10**7  # The history has room for all.


@device.of_data
def backprop(
    key: Array,
    x: Data,
    y: Data,
    *,
    neurons: Sizes | None = None,
    slope: float | Array | None = None,
    network: Network | None = None,
    rate: float | Array | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    epochs: int = 1000,
    tolerance: float | Array | None = None,
    weights: Data | None = None,
    start: Backprop | PyTree | None = None,
    standardize: bool = True,
    block: int | None = None,
    axis_name: Hashable | None = None,
) -> Backprop:
    """Minimises sum |f(x) - y|^2 / (2 n) by one gradient step an epoch, as one compiled program.

    Args:
        key: A random key for the starting weights.
        x: The inputs, (n, p) or (n,).
        y: The targets, (n,) or (n, outputs). For classes, pass a column of 0s and 1s for each.
        neurons: The size of the hidden layer, or a tuple of sizes. The outputs are linear.
        slope: Hidden neurons give 1 / (1 + exp(-slope z)). It is 1 unless given.
        network: Any `jbrnn.Network`, in place of `neurons` and `slope`.
        rate: Gradient descent's learning rate. By default it is half the largest that is stable
            at the start.
        optimizer: Any of optax's, in place of `rate`. Make it once: each new one recompiles.
        epochs: The most steps to take.
        tolerance: The fit stops as converged once every output of every row is this near its
            target, in y's units. By default it is a tenth of the output's range, so 0.1 for
            classes. With 0, only an exact fit stops early.
        weights: How many times each row counts, (n,). A row of weight 0 may hold anything.
        start: Starting parameters, or an earlier result to resume with its network, slope and
            scaling.
        standardize: Whether the network sees x and y with mean 0 and variance 1.
        block: How many rows pass through the network at once. It changes only time and memory.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the rows are split over.

    Returns:
        A `Backprop`, with the trained `params` and a `history` whose arrays are (epochs + 1,).

    Raises:
        ValueError: For a wrong shape or option, for bad values in host arrays, and for a network
            too large for the device. Bad values in JAX arrays end in `status` instead.

    >>> x, xor = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> model = backprop(jax.random.key(0), x, xor, neurons=8, epochs=100)
    >>> model.history.loss.shape, bool(model.loss < model.history.loss[0])
    ((101,), True)
    """
    _check_optimizer(optimizer, rate)
    if network is not None and (neurons is not None or slope is not None):
        raise ValueError("Pass neurons and slope for the built-in network, or network, not both.")
    checks.switch("standardize", standardize)
    if tolerance is not None:
        checks.within("tolerance", tolerance, 0)

    columns = checks.column_names(x)
    scalings = None
    start_params = start
    if isinstance(start, Backprop):
        checks.single(start.status, "start")
        x = checks.in_order("x", x, start.columns, len(start.x_scaling.scale))
        columns = start.columns
        scalings = (start.x_scaling, start.y_scaling)
        start_params = start.params
        if network is None and neurons is None and isinstance(start.mean_function, General):
            network = start.mean_function.network
        if slope is None:
            slope = start.slope
    if slope is None:
        slope = 1

    key = checks.key(key)
    table = arguments.table(x, y, weights, axis_name)
    mean_function = _mean_function(table, neurons, network, start_params)
    shapes = _parameter_shapes(mean_function, table.inputs, table.dtype)
    config = descent.Config(
        network=mean_function,
        optimizer=optimizer,
        epochs=checks.whole_number("epochs", epochs, least=0, most=_MAX_EPOCHS),
        block=_block_size(table, shapes, block),
        standardize=bool(standardize),
    )

    slope = arguments.positive("slope", slope, table.dtype)
    if rate is not None:
        rate = arguments.positive("rate", rate, table.dtype)
    if tolerance is not None:
        tolerance = checks.place(tolerance, table.dtype)
    if start_params is not None:
        start_params = _checked_start(start_params, shapes)
    settings = descent.Settings(slope, rate, tolerance, start_params, scalings)
    result = descent.run(key, table, settings, config)
    return dataclasses.replace(result, columns=columns)


def _check_optimizer(optimizer: object, rate: float | Array | None) -> None:
    import optax

    if optimizer is None:
        return
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be made by optax, as optax.adam(0.01), not {optimizer!r}."
        )
    if rate is not None:
        raise ValueError("Pass rate for plain gradient descent, or optimizer, but not both.")


def _mean_function(
    table: Table, neurons: Sizes | None, network: Network | None, start: PyTree | None
) -> Dense | General:
    """Returns the user's network, or one of sigmoids whose sizes are by default the start's."""
    shape = (table.length, table.inputs, table.outputs)
    activation = None
    if network is None:
        activation = "sigmoid"
        if neurons is None and isinstance(start, Layers):
            neurons = tuple(np.size(biases) for biases in start.biases[:-1])
        elif neurons is None:
            neurons = sizing.default_neurons(*shape)
    mean_function = architecture(
        shape, None, neurons=neurons, activation=activation, groups=None, network=network
    )
    assert isinstance(mean_function, Dense | General)
    return mean_function


@functools.lru_cache
def _parameter_shapes(network: Dense | General, inputs: int, dtype: np.dtype) -> PyTree:
    return jax.eval_shape(
        lambda: descent.init_params(jax.random.key(0), network, jnp.ones(inputs, dtype))
    )


def _block_size(table: Table, shapes: PyTree, block: int | None) -> int:
    """Returns how many rows pass through at once, or raises if the device cannot hold them."""
    itemsize = table.dtype.itemsize
    bytes_by_row = itemsize * (table.inputs + squared_error.total_width(shapes))
    if block is None:
        block = device.chunk_rows(bytes_by_row)
    else:
        block = checks.whole_number("block", block)
    block = min(block, len(table.x))

    # The parameters come with a gradient and up to two moments, and the inputs with a scaled copy.
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    device.require_memory(
        itemsize * (4 * parameters + 2 * table.x.size) + block * bytes_by_row,
        f"Training {parameters:,} parameters on blocks of {block:,} rows",
        "Use a smaller network or block.",
    )
    return block


def _checked_start(start: PyTree, shapes: PyTree) -> PyTree:
    """Returns the starting parameters on the device, if they have the network's shapes."""
    expected = str(jax.tree.structure(shapes))
    actual = str(jax.tree.structure(start))
    if expected != actual:
        raise ValueError(f"start must have the network's structure, {expected}, not {actual}.")

    def placed(path: jax.tree_util.KeyPath, values: Data, like: Array) -> Array:
        name = f"start{jax.tree_util.keystr(path)}"
        return checks.place(checks.array(name, values, *like.shape), like.dtype)

    return jax.tree.map_with_path(placed, start, shapes)
