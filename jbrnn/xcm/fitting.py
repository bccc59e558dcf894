"""The entry points: each checks its arguments, places them, and calls a compiled core."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, compiling, device
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data
from jbrnn.core.linalg import full_precision
from jbrnn.xcm import options as settings
from jbrnn.xcm import program, scaling, smooth
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.roots import Smoothing

DEFAULTS = Options()
_MAX_CLUSTERS = 2**16  # `points.packed_argmin` stores a label in float32's 23-bit mantissa.


@device.of_data
def fit(
    key: Array,
    x: Data,
    k: int,
    *,
    weights: Data | None = None,
    centers: Data | None = None,
    options: Options = DEFAULTS,
    axis_name: Hashable | None = None,
) -> Clusters:
    """Finds k centres with a low sum of squared distances to the rows, as one compiled program.

    Several starts go through a sequence of smoothed problems. Relocation then searches among the
    local minima, and Lloyd's steps make the centres exact means.

    Args:
        key: A random key for the starts and the search.
        x: The rows, (n, d) or (n,). Columns are not rescaled against each other.
        k: The number of clusters, at most n.
        weights: How many times each row counts, (n,). A row of weight 0 may hold anything.
        centers: The first start's initial centres, (k, d). By default they come from k-means++.
        options: How hard to search. `Options.plain()` is the smoothing alone.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the rows are split over. Every
            shard gets the centres of all rows, from the first one's key, and its own rows' labels.

    Returns:
        `Clusters`, with `centers` (k, d), `labels` (n,) and a scalar `inertia`.

    Raises:
        ValueError: For a wrong shape or option, for bad values in host arrays, and for a problem
            too large for the device. Bad values in JAX arrays end in `status` instead.

    >>> clusters = fit(jax.random.key(0), [[0, 1], [1, 3], [6, 0], [8, 0]], 2)
    >>> sorted(clusters.centers.tolist()), float(clusters.inertia)
    ([[0.5, 2.0], [7.0, 0.0]], 4.5)
    """
    key, columns, k = checks.key(key), checks.column_names(x), checks.whole_number("k", k)
    x, weights = checks.points(x, weights)
    axis = axes.named(axis_name, len(x))
    centers, options = check_arguments(x, axis, columns, k, centers, options)
    return dataclasses.replace(_fit(key, x, weights, axis, centers, options, k), columns=columns)


def check_arguments(
    x: Array, axis: Axis | None, columns: checks.Names, k: int, centers: Data, options: Options
) -> tuple[Array | None, Options]:
    """Checks `fit`'s other arguments against its rows, and places them."""
    if k > (n := axes.length(x, axis)):
        raise ValueError(
            f"k can be at most the number of rows: k is {k} and x has shape {(n, *x.shape[1:])}."
        )
    checks.whole_number("k", k, most=_MAX_CLUSTERS)
    options = settings.placed(options, checks.working_dtype(x), n * k)
    _require_memory(x, k, options)
    return None if centers is None else _centers(centers, x, columns, k), options


def cast_arguments(
    x: Array, weights: Array | None, axis: Axis | None, centers: Array | None, options: Options
) -> tuple[Points, Array | None, Options]:
    """The arguments in one dtype and in standard shapes. Call it inside the compiled program."""
    data = Points(*checks.typed_points(x, weights), axis=axis)
    initial_centers = None if centers is None else _like(centers, data.x)
    return data, initial_centers, settings.cast(options, data.x.dtype)


@device.of_data
def predict(clusters: Clusters, x: Data) -> Array:
    """Assigns each row to its nearest centre.

    Args:
        clusters: The result of `xcm.fit`.
        x: The rows, (n, d), or (n,) if d is 1. If both x and the fitted rows have named columns,
            they are matched by name.

    Returns:
        The labels, (n,) int32, from 0 to k - 1. A row of a JAX array that is not finite gets k.

    >>> clusters = fit(jax.random.key(0), [[0, 1], [1, 3], [6, 0], [8, 0]], 2)
    >>> clusters.centers[predict(clusters, [[0, 0], [9, 1]])].tolist()
    [[0.5, 2.0], [7.0, 0.0]]
    """
    if not isinstance(clusters, Clusters):
        kind = type(clusters).__name__
        raise ValueError(f"clusters must be the result of xcm.fit, not a {kind}.")
    checks.single(clusters.status, "clusters")
    checks.held(clusters._dtype)
    centers = clusters.centers
    return _predict(centers, checks.new_rows(x, centers.shape[1], clusters.columns, centers.dtype))


@device.of_data
def objective(
    centers: Data,
    x: Data,
    *,
    tau: float | Array,
    epsilon: float | Array | None = None,
    gamma: float | Array | None = None,
    weights: Data | None = None,
    axis_name: Hashable | None = None,
) -> Array:
    """The smoothed sum of squares, sum_j weights_j z_j^2.

    z_j solves sum_i phi(z_j - theta_ij) = epsilon, where phi(y) = (y + sqrt(y^2 + tau^2)) / 2 and
    theta_ij = sqrt(|x_j - centers_i|^2 + gamma^2). Derivatives of any order, in any argument,
    come from that equation and not from the steps that solve it.

    Args:
        centers: The centres, (k, d). In one dimension, also (k,).
        x: The rows, (n, d) or (n,).
        tau: The smoothing of phi, a positive scalar in x's units, like the next two.
        epsilon: The right side of the equation. By default it is 4 tau.
        gamma: The smoothing of the distances. By default it is tau / 100.
        weights: How many times each row counts, (n,).
        axis_name: A mapped axis that the rows are split over. Every shard gets the whole sum.

    Returns:
        A scalar, which tends to the inertia as tau, epsilon and gamma go to 0 in proportion.

    >>> centers, x = jnp.array([[0.0], [10.0]]), jnp.array([-1.0, 2.0, 10.0])
    >>> value, gradient = jax.value_and_grad(objective)(centers, x, tau=1e-4)
    >>> round(float(value), 2), round(float(gradient[0, 0]), 2)
    (5.0, -2.0)
    """
    columns = checks.column_names(x)
    x, weights = checks.points(x, weights)
    parameters = {"epsilon": epsilon, "tau": tau, "gamma": gamma}
    for name, value in parameters.items():
        if value is not None or name == "tau":
            checks.within(name, value, 0, ends=False)
    placed = jax.tree.map(lambda value: checks.place(value, checks.working_dtype(x)), parameters)
    axis = axes.named(axis_name, len(x))
    return _objective(_centers(centers, x, columns), x, weights, axis, **placed)


def _centers(centers: Data, x: Array, columns: checks.Names, k: int | None = None) -> Array:
    """Checks centres against the rows. In one dimension they may be flat."""
    if isinstance(centers, Clusters):
        raise ValueError("centers must be an array. Pass clusters.centers.")
    d = x.size // len(x)
    centers = checks.as_numbers("centers", checks.in_order("centers", centers, columns, d))
    k = k or max(1, len(centers) if centers.ndim else 0)
    shape = (k,) if d == 1 and centers.ndim == 1 else (k, d)
    return checks.place(checks.array("centers", centers, *shape), checks.working_dtype(x))


def _require_memory(x: Array, k: int, options: Options) -> None:
    n, d = len(x), x.size // len(x)
    parallel = 1 if device.on_cpu() else options.starts
    by_row = 4 * d + 8 * (1 if options.sketch else parallel)
    values = n * by_row + options.starts * 8 * k * d + options.relocation * parallel * 16 * k * k
    device.require_memory(
        values * checks.working_dtype(x).itemsize,
        f"Finding {k:,} clusters in {n:,} x {d:,} values",
        "Use fewer rows, clusters or starts, or Options(relocation=False).",
    )


@compiling.program(compiling.CLUSTERS, "k")
def _fit(
    key: Array,
    x: Array,
    weights: Array | None,
    axis: Axis | None,
    centers: Array | None,
    options: Options,
    k: int,
) -> Clusters:
    inputs = key, *cast_arguments(x, weights, axis, centers, options)
    return program.run(*axes.varying_like(inputs, inputs, axis), k=k)


@jax.jit
def _predict(centers: Array, x: Array) -> Array:
    return scaling.labels(centers, _like(x, centers))


@jax.jit
@full_precision
def _objective(
    centers: Array,
    x: Array,
    weights: Array | None,
    axis: Axis | None,
    epsilon: Array | None,
    tau: Array,
    gamma: Array | None,
) -> Array:
    x, weights, _, _ = points = Points(*checks.typed_points(x, weights), axis=axis)
    parameters = 4 * tau if epsilon is None else epsilon, tau, tau / 100 if gamma is None else gamma
    smoothing = Smoothing(*(jnp.where(a > 0, a.astype(x.dtype), jnp.nan) for a in parameters))
    # A row of weight 0 keeps what values it safely can, for the derivative in its weight.
    kept = (weights[:, None] != 0) | (abs(x) < float(jnp.finfo(x.dtype).max) ** 0.4)
    return smooth.value(_like(centers, x), points._replace(x=jnp.where(kept, x, 0)), smoothing)


def _like(values: Array, table: Array) -> Array:
    return values.astype(table.dtype).reshape(len(values), table.shape[1])
