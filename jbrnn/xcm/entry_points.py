"""The entry points: each checks its arguments, places them, and calls a compiled core."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, checks
from jbrnn.core.axes import Axis
from jbrnn.core.checks import Data
from jbrnn.runtime import cache, compiling, device, tuning
from jbrnn.runtime import progress as host
from jbrnn.runtime.progress import Progress
from jbrnn.xcm import (
    arguments,
    derivatives,
    driver,
    labelling,
    metrics,
    side_by_side,
    smooth,
    soft_labels,
)
from jbrnn.xcm.arguments import Arguments
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.smoothed_distance import Smoothing

DEFAULTS = Options()
# With the cache, a fit of fewer values runs in parts, which compile sooner but hold a copy of x.
_FEW = 2**22


@device.of_data
def fit(
    key: Array,
    x: Data,
    k: int,
    *,
    weights: Data | None = None,
    centers: Data | None = None,
    metric: str = "euclidean",
    options: Options = DEFAULTS,
    axis_name: Hashable | None = None,
    progress: Progress = False,
) -> Clusters:
    """Finds k centres with a low sum of squared distances to the rows, on the device.

    Relocation searches among the local minima, smoothing finds lower ones near them, and Lloyd's
    steps make the centres their rows' means. The centres, sizes and inertia have derivatives in x
    and the weights, with the labels held.

    Args:
        key: A random key for the starts and the search.
        x: The rows, (n, d) or (n,). Columns are not rescaled against each other. Rows of float16
            or bfloat16 are not copied to float32, but the results have that dtype.
        k: The number of clusters, at most n.
        weights: How many times each row counts, (n,). A row of weight 0 may hold anything.
        centers: The first start's initial centres, (k, d). By default they come from k-means++.
        metric: "euclidean", or "cosine" to cluster the rows' directions (spherical k-means).
        options: How hard to search. `Options.quick()` takes about as long as k-means.
        axis_name: The axis of a `pmap`, `shard_map` or `vmap` that the rows are split over. Every
            shard gets the centres of all rows, from the first one's key, and its own rows' labels.
        progress: True shows a bar, and Ctrl-C then ends the fit with what it has. A function
            hears the rounds and steps so far and the inertia, and ends the fit by returning True.

    Returns:
        `Clusters`, with `centers` (k, d), `labels` (n,) and a scalar `inertia`.

    Raises:
        ValueError: For a wrong shape or option, for bad values in host arrays, and for a problem
            too large for the device. Bad values in JAX arrays end in `status` instead.

    >>> clusters = fit(jax.random.key(0), [[0, 1], [1, 3], [6, 0], [8, 0]], 2)
    >>> sorted(clusters.centers.tolist()), float(clusters.inertia)
    ([[0.5, 2.0], [7.0, 0.0]], 4.5)
    """
    key = checks.key(key)
    columns = checks.column_names(x)
    host.check(progress)
    parsed = arguments.parse(x, k, weights, centers, metric, options, axis_name)
    return dataclasses.replace(_run(key, parsed, progress), columns=columns)


@device.of_data
def predict(clusters: Clusters, x: Data) -> Array:
    """Assigns each row to its nearest centre.

    Args:
        clusters: The result of `xcm.fit`.
        x: The rows, (n, d), or (n,) if d is 1. If both x and the fitted rows have named columns,
            they are matched by name.

    Returns:
        The labels, (n,) int32, from 0 to k - 1. A row of a JAX array gets k if it is not
        finite or, for cosines, if it is all zeros.

    >>> clusters = fit(jax.random.key(0), [[0, 1], [1, 3], [6, 0], [8, 0]], 2)
    >>> clusters.centers[predict(clusters, [[0, 0], [9, 1]])].tolist()
    [[0.5, 2.0], [7.0, 0.0]]
    """
    x = arguments.new_rows(clusters, x)
    return _predict(clusters.centers, x, clusters.metric)


@device.of_data
def memberships(clusters: Clusters, x: Data, tau: float | Array | None = None) -> Array:
    """Shares each row among the centres, by the weights that the smoothing gives them.

    They are the derivatives of `objective`'s z_j in the distances theta_ij. Centres within about
    4 tau of the nearest share the row, and the nearest has most of it.

    Args:
        clusters: The result of `xcm.fit`.
        x: The rows, as in `predict`.
        tau: A positive length in x's units: the larger, the softer. By default it is the last
            that the fit used, but small enough that far centres take little together.

    Returns:
        The shares, (n, k). Each row adds up to 1, or is NaN where `predict` gives k.

    >>> clusters = fit(jax.random.key(0), [-1.5, -0.5, 0.5, 1.5], 2)
    >>> memberships(clusters, [0.0]).tolist()
    [[0.5, 0.5]]
    """
    x = arguments.new_rows(clusters, x)
    if tau is not None:
        checks.within("tau", tau, 0, ends=False)
        tau = checks.place(tau, clusters.centers.dtype)
    return _memberships(clusters, x, tau)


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
    """Returns the smoothed sum of squares, sum_j weights_j z_j^2.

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
    return _objective(arguments.placed_centers(centers, x, columns), x, weights, axis, **placed)


def _run(key: Array, parsed: Arguments, progress: Progress) -> Clusters:
    """Runs a fit in the way that suits its caller. All ways compute the same."""
    if progress:
        host.require_untraced(key, parsed)
        return driver.in_parts(key, parsed, progress)
    if cache.is_enabled():
        if parsed.x.size < _FEW and not compiling.traced(key, parsed):
            return driver.in_parts(key, parsed, progress)
    elif side_by_side.suits(key, parsed):
        return side_by_side.fit(key, parsed)
    return _fit(key, parsed)


@compiling.program(tuning=tuning.CLUSTERS)
def _fit(key: Array, parsed: Arguments) -> Clusters:
    """Runs a fit as one program, with the derivatives that `fit` describes."""
    if not parsed.options.lloyd:  # The centres are then no means, and follow the steps taken.
        return driver.whole(key, parsed)
    x, weights, _, axis = parsed.points()
    return derivatives.attach(driver.whole(key, lax.stop_gradient(parsed)), x, weights, axis)


@compiling.program("metric", tuning=tuning.CLUSTERS)
def _predict(centers: Array, x: Array, metric: str) -> Array:
    x = metrics.stored(lax.stop_gradient(x))
    return labelling.labels(centers, x.reshape(len(x), centers.shape[1]), metric)


@compiling.program(tuning=tuning.CLUSTERS)
def _memberships(clusters: Clusters, x: Array, tau: Array | None) -> Array:
    x = metrics.stored(x).reshape(len(x), clusters.centers.shape[1])
    return soft_labels.memberships(clusters, x, tau)


@compiling.program()
def _objective(
    centers: Array,
    x: Array,
    weights: Array | None,
    axis: Axis | None,
    epsilon: Array | None,
    tau: Array,
    gamma: Array | None,
) -> Array:
    x, weights = checks.typed_points(x, weights)
    if epsilon is None:
        epsilon = 4 * tau
    if gamma is None:
        gamma = tau / 100
    parameters = epsilon, tau, gamma
    smoothing = Smoothing(*(jnp.where(a > 0, a.astype(x.dtype), jnp.nan) for a in parameters))
    # A row of weight 0 keeps what values it safely can, for the derivative in its weight.
    kept = (weights[:, None] != 0) | (abs(x) < float(jnp.finfo(x.dtype).max) ** 0.4)
    centers = centers.astype(x.dtype).reshape(len(centers), x.shape[1])
    return smooth.value(centers, Points(jnp.where(kept, x, 0), weights, axis=axis), smoothing)
