"""The competitive layer: the nearest neuron wins each row, and moves towards it."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.baselines import arguments
from jbrnn.baselines.results import Competitive
from jbrnn.core import axes, checks, rows, status, trees
from jbrnn.core.checks import Data
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.runtime import compiling, device


class _Layer(NamedTuple):
    """The neurons' weights, (k, d), and the weight of the rows that each has won so far, (k,)."""

    centers: Array
    wins: Array


class _Settings(NamedTuple):
    """The learning rate and the starting centres, or None for their defaults."""

    rate: Array | None
    centers: Array | None


class _State(NamedTuple):
    """The layer after an epoch, each row's winner, and whether the epoch changed any winner."""

    layer: _Layer
    labels: Array
    epoch: Array
    has_changed: Array


@device.of_data
def competitive(
    key: Array,
    x: Data,
    k: int,
    *,
    rate: float | Array | None = None,
    centers: Data | None = None,
    epochs: int = 100,
    shuffle: bool = True,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Competitive:
    """Moves each row's nearest neuron towards it, until an epoch changes no row's winner.

    Args:
        key: A random key for the start and the rows' order.
        x: The rows, (n, d) or (n,). Columns are not rescaled against each other.
        k: The number of neurons, at most n.
        rate: The learning rate: the fraction of the way that the winner moves, up to 1. By default
            it is 1 over the neuron's wins so far, which makes the neuron their mean.
        centers: Where the neurons start, (k, d). By default on k distinct rows drawn at random.
        epochs: The most passes over the rows.
        shuffle: Whether each pass takes the rows in a new order, or in their own.
        weights: How many times in succession each row is shown, (n,). A row of weight 0 may hold
            anything.
        axis_name: A mapped axis that the rows are split over. Each shard gathers all of them, and
            gets its own rows' labels.

    Returns:
        A `Competitive`, with `centers` (k, d), `labels` (n,) and a scalar `inertia`.

    >>> layer = competitive(jax.random.key(0), [0, 2, 10, 14], 2, centers=[[1], [9]])
    >>> layer.centers.round().tolist(), layer.labels.tolist()
    ([[1.0], [12.0]], [0, 0, 1, 1])
    """
    key = checks.key(key)
    columns = checks.column_names(x)
    k = checks.whole_number("k", k)
    x, weights = checks.points(x, weights)
    axis = axes.named(axis_name, len(x))
    n = axes.length(x, axis)
    if k > n:
        raise ValueError(f"k can be at most the number of rows: k is {k} and x has {n}.")
    checks.switch("shuffle", shuffle)
    if rate is not None:
        checks.within("rate", rate, 0, 1)
    if centers is not None:
        d = x.size // len(x)
        centers = checks.in_order("centers", centers, columns, d)
        centers = checks.array("centers", centers, k, d)
    dtype = checks.working_dtype(x)
    settings = _Settings(arguments.placed(rate, dtype), arguments.placed(centers, dtype))
    result = _fit(key, x, weights, axis, settings, arguments.epoch_limit(epochs), k, bool(shuffle))
    return dataclasses.replace(result, columns=columns)


def winners(centers: Array, x: Array) -> Array:
    """Returns each row's nearest neuron, (n,), or k for a row that is not finite."""
    chex.assert_shape(x, (None, centers.shape[1]))
    of_block = jax.vmap(functools.partial(_winner, centers))
    nearest = rows.each(of_block, x, chunk=device.chunk_rows(centers.nbytes))
    is_finite = jnp.isfinite(x).all(axis=1) & jnp.isfinite(centers).all()
    return jnp.where(is_finite, nearest, len(centers))


def _winner(centers: Array, row: Array) -> Array:
    squared_distances = jnp.sum((centers - row[None]) ** 2, axis=1)
    return lax.argmin(squared_distances, 0, jnp.int32)


@compiling.program("k", "shuffle")
def _fit(
    key: Array,
    local_x: Array,
    weights: Array | None,
    axis: axes.Axis | None,
    settings: _Settings,
    epochs: Array,
    k: int,
    shuffle: bool,
) -> Competitive:
    local_x, weights = checks.typed_points(local_x, weights)
    key, settings = axes.first((key, trees.cast(settings, local_x.dtype)), axis)
    input_status = checks.status_of_points(local_x, weights, axis)
    is_valid = input_status == Status.RUNNING.value

    # The rule takes one row after another, so every shard runs it on all of them.
    gathered = rows.gather(Rows(rows.mask(local_x, weights), weights, weights, axis))
    x = gathered.x
    weights = gathered.weights
    start_key, order_key = jax.random.split(key)
    centers = settings.centers
    if centers is None:
        centers = _sample_distinct(start_key, x, weights, k)

    def epoch(state: _State) -> _State:
        order = jnp.arange(len(x), dtype=jnp.int32)
        if shuffle:
            order = jax.random.permutation(jax.random.fold_in(order_key, state.epoch), order)
        layer = _show_rows(state.layer, x, weights, order, settings.rate)
        labels = winners(layer.centers, x)
        has_changed = ((labels != state.labels) & (weights > 0)).any()
        return _State(layer, labels, state.epoch + 1, has_changed)

    first = _State(
        layer=_Layer(centers, wins=jnp.zeros(k, x.dtype)),
        labels=winners(centers, x),
        epoch=jnp.int32(0),
        has_changed=is_valid,
    )
    first = trees.varying_like(first, (key, x, weights, settings.rate, epochs))
    last = trees.loop(lambda state: state.has_changed & (state.epoch < epochs), epoch, first)

    centers = jnp.where(is_valid, last.layer.centers, jnp.nan)
    inertia = jnp.sum(weights * jnp.sum((x - centers[last.labels]) ** 2, axis=1))
    sizes = rows.by_label(weights[:, None], jnp.minimum(last.labels, k - 1), k)[:, 0]
    cases: list[status.Case] = [
        (~is_valid, input_status),
        (~jnp.isfinite(inertia), Status.NUMERICAL_FAILURE),
        ((sizes == 0).any(), Status.EMPTY_CLUSTER),
        (last.has_changed, Status.EPOCH_LIMIT),
    ]
    return Competitive(
        centers=centers,
        labels=winners(centers, local_x),
        inertia=inertia,
        sizes=jnp.where(is_valid, sizes, jnp.nan),
        epochs=last.epoch,
        status=status.first(cases, Status.CONVERGED),
        dtype=x.dtype,
    )


def _show_rows(layer: _Layer, x: Array, weights: Array, order: Array, rate: Array | None) -> _Layer:
    """Moves the winner of each row towards it, for the rows in this order.

    A row of weight w moves its winner as far as w copies of it would in succession.
    """

    def update(layer: _Layer, index: Array) -> tuple[_Layer, None]:
        row = x[index]
        weight = weights[index]
        winner = _winner(layer.centers, row)
        wins = layer.wins[winner] + weight
        if rate is None:
            fraction = weight / wins
        else:
            fraction = 1 - (1 - rate) ** weight
        step = jnp.where(weight > 0, fraction, 0) * (row - layer.centers[winner])
        return _Layer(layer.centers.at[winner].add(step), layer.wins.at[winner].set(wins)), None

    layer, _ = lax.scan(update, layer, order)
    return layer


def _sample_distinct(key: Array, x: Array, weights: Array, k: int) -> Array:
    """Draws k rows by weight, (k, d), by the Gumbel-max trick.

    Once a row is drawn, all its copies go to the back of the queue, but stay ahead of the rows of
    weight 0. So no two are alike while there are others.
    """

    def draw(scores: Array, _: None) -> tuple[Array, Array]:
        row = x[jnp.argmax(scores)]
        is_copy = (x == row[None]).all(axis=1)
        lowest = jnp.minimum(scores, jnp.finfo(x.dtype).min)
        return jnp.where(is_copy, lowest, scores), row

    scores = jnp.log(weights) + jax.random.gumbel(key, weights.shape, x.dtype)
    _, drawn = lax.scan(draw, trees.varying_like(scores, x), length=k)
    return drawn
