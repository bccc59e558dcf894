"""Batch backpropagation: the entry point."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.baselines import arguments, descent, sizing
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
    import optax

    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be made by optax, as optax.adam(0.01), not {optimizer!r}."
        )
    if optimizer is not None and rate is not None:
        raise ValueError("Pass rate for plain gradient descent, or optimizer, but not both.")
    if network is not None and (neurons is not None or slope is not None):
        raise ValueError("Pass neurons and slope for the built-in network, or network, not both.")
    checks.switch("standardize", standardize)
    if tolerance is not None:
        checks.within("tolerance", tolerance, 0)
    columns, scalings = checks.column_names(x), None
    if isinstance(start, Backprop):
        checks.single(start.status, "start")
        x = checks.in_order("x", x, start.columns, len(start.x_scaling.scale))
        if network is None and neurons is None and isinstance(start.mean_function, General):
            network = start.mean_function.network
        slope = start.slope if slope is None else slope
        columns, scalings, start = start.columns, (start.x_scaling, start.y_scaling), start.params
    key, table = checks.key(key), arguments.table(x, y, weights, axis_name)
    if neurons is None and network is None and isinstance(start, Layers):
        neurons = tuple(np.size(biases) for biases in start.biases[:-1])
    built = _network(table, neurons, network)
    shapes = _shapes(built, table.inputs, table.dtype)
    config = descent.Config(
        built,
        optimizer,
        checks.whole_number("epochs", epochs, least=0, most=_MAX_EPOCHS),
        _block_size(table, shapes, block),
        bool(standardize),
    )
    settings = descent.Settings(
        arguments.positive("slope", 1 if slope is None else slope, table.dtype),
        None if rate is None else arguments.positive("rate", rate, table.dtype),
        None if tolerance is None else checks.place(tolerance, table.dtype),
        None if start is None else _checked_start(start, shapes),
        scalings,
    )
    result = descent.run(key, table, settings, config)
    return dataclasses.replace(result, columns=columns)


def _network(table: Table, neurons: Sizes | None, network: Network | None) -> Dense | General:
    shape, activation = (table.length, table.inputs, table.outputs), None
    if network is None:
        neurons, activation = (
            sizing.default_neurons(*shape) if neurons is None else neurons,
            "sigmoid",
        )
    built = architecture(
        shape, None, neurons=neurons, activation=activation, groups=None, network=network
    )
    assert isinstance(built, Dense | General)
    return built


@functools.lru_cache
def _shapes(network: Dense | General, inputs: int, dtype: np.dtype) -> PyTree:
    return jax.eval_shape(
        lambda: descent.init_params(jax.random.key(0), network, jnp.ones(inputs, dtype))
    )


def _block_size(table: Table, shapes: PyTree, block: int | None) -> int:
    """The rows in a block. A layer is taken to be as wide as its arrays' longest side."""
    leaves, size = jax.tree.leaves(shapes), table.dtype.itemsize
    by_row = size * (table.inputs + sum(max(a.shape, default=1) for a in leaves))
    block = device.chunk_rows(by_row) if block is None else checks.whole_number("block", block)
    block, count = min(block, len(table.x)), sum(a.size for a in leaves)
    device.require_memory(
        size * (4 * count + 2 * table.x.size) + block * by_row,
        f"Training {count:,} parameters on blocks of {block:,} rows",
        "Use a smaller network or block.",
    )
    return block


def _checked_start(start: PyTree, shapes: PyTree) -> PyTree:
    expected, actual = (str(jax.tree.structure(tree)) for tree in (shapes, start))
    if expected != actual:
        raise ValueError(f"start must have the network's structure, {expected}, not {actual}.")

    def placed(path: jax.tree_util.KeyPath, values: Data, like: Array) -> Array:
        name = f"start{jax.tree_util.keystr(path)}"
        return checks.place(checks.array(name, values, *like.shape), like.dtype)

    return jax.tree.map_with_path(placed, start, shapes)
