"""The competitive layer: the nearest neuron wins each row, and moves towards it."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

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
    centers: Array
    wins: Array  # The weight of the rows that each neuron has won so far.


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
    key, columns, k = checks.key(key), checks.column_names(x), checks.whole_number("k", k)
    x, weights = checks.points(x, weights)
    axis, dtype, d = axes.named(axis_name, len(x)), checks.working_dtype(x), x.size // len(x)
    if k > (n := axes.length(x, axis)):
        raise ValueError(f"k can be at most the number of rows: k is {k} and x has {n}.")
    checks.switch("shuffle", shuffle)
    if rate is not None:
        checks.within("rate", rate, 0, 1)
        rate = checks.place(rate, dtype)
    if centers is not None:
        centers = checks.array("centers", checks.in_order("centers", centers, columns, d), k, d)
        centers = checks.place(centers, dtype)
    result = _fit(
        key, x, weights, axis, (rate, centers), arguments.epoch_limit(epochs), k, bool(shuffle)
    )
    return dataclasses.replace(result, columns=columns)


def winners(centers: Array, x: Array) -> Array:
    """Each row's nearest neuron, or k for a row that is not finite."""
    nearest = jax.vmap(functools.partial(_winner, centers))
    found = rows.each(nearest, x, chunk=device.chunk_rows(centers.nbytes))
    return jnp.where(jnp.isfinite(x).all(axis=1) & jnp.isfinite(centers).all(), found, len(centers))


def _winner(centers: Array, row: Array) -> Array:
    return lax.argmin(jnp.sum((centers - row[None]) ** 2, axis=1), 0, jnp.int32)


def _sample_distinct(key: Array, x: Array, weights: Array, k: int) -> Array:
    """k rows drawn by weight, no two alike while there are others."""

    def draw(scores: Array, _: None) -> tuple[Array, Array]:
        row = x[jnp.argmax(scores)]
        last = jnp.minimum(scores, jnp.finfo(x.dtype).min)  # Still above the rows of weight 0.
        return jnp.where((x == row[None]).all(axis=1), last, scores), row

    scores = jnp.log(weights) + jax.random.gumbel(key, weights.shape, x.dtype)
    return lax.scan(draw, trees.varying_like(scores, x), length=k)[1]


@compiling.program("k", "shuffle")
def _fit(
    key: Array,
    local_x: Array,
    weights: Array | None,
    axis: axes.Axis | None,
    settings: tuple,
    epochs: Array,
    k: int,
    shuffle: bool,
) -> Competitive:
    local_x, weights = checks.typed_points(local_x, weights)
    settings = trees.cast(settings, local_x.dtype)
    key, (rate, centers) = axes.first((key, settings), axis)
    input_status = checks.status_of_points(local_x, weights, axis)
    x, _, weights, *_ = rows.gather(Rows(rows.mask(local_x, weights), weights, weights, axis))
    start_key, order_key = jax.random.split(key)
    if centers is None:
        centers = _sample_distinct(start_key, x, weights, k)

    def update(layer: _Layer, index: Array) -> tuple[_Layer, None]:
        row, weight = x[index], weights[index]
        winner = _winner(layer.centers, row)
        wins = layer.wins[winner] + weight
        step_size = weight / wins if rate is None else 1 - (1 - rate) ** weight
        move = jnp.where(weight > 0, step_size, 0) * (row - layer.centers[winner])
        return _Layer(layer.centers.at[winner].add(move), layer.wins.at[winner].set(wins)), None

    def epoch(carry: tuple[_Layer, Array, Array, Array]) -> tuple[_Layer, Array, Array, Array]:
        layer, before, epochs_run, _ = carry
        order = jnp.arange(len(x), dtype=jnp.int32)
        if shuffle:
            order = jax.random.permutation(jax.random.fold_in(order_key, epochs_run), order)
        layer = lax.scan(update, layer, order)[0]
        labels = winners(layer.centers, x)
        return layer, labels, epochs_run + 1, ((labels != before) & (weights > 0)).any()

    layer = _Layer(centers, jnp.zeros(k, x.dtype))
    first = layer, winners(centers, x), jnp.int32(0), input_status == 0
    first = trees.varying_like(first, (key, x, weights, rate, epochs))
    layer, labels, epochs_run, moving = trees.loop(lambda c: c[3] & (c[2] < epochs), epoch, first)
    centers = jnp.where(input_status == 0, layer.centers, jnp.nan)
    inertia = jnp.sum(weights * jnp.sum((x - centers[labels]) ** 2, axis=1))
    sizes = rows.by_label(weights[:, None], jnp.minimum(labels, k - 1), k)[:, 0]
    cases: list[status.Case] = [
        (input_status != 0, input_status),
        (~jnp.isfinite(inertia), Status.NUMERICAL_FAILURE),
        ((sizes == 0).any(), Status.EMPTY_CLUSTER),
        (moving, Status.EPOCH_LIMIT),
    ]
    return Competitive(
        centers=centers,
        labels=winners(centers, local_x),
        inertia=inertia,
        sizes=jnp.where(input_status == 0, sizes, jnp.nan),
        epochs=epochs_run,
        status=status.first(cases, Status.CONVERGED),
        dtype=x.dtype,
    )
