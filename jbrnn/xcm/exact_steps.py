"""The end of a fit: exact steps in the data's own units, and the labels and sums to return."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, status
from jbrnn.core.status import Status
from jbrnn.xcm import labelling, metrics, seeding
from jbrnn.xcm.metrics import Sphere
from jbrnn.xcm.points import exact_cluster_stats
from jbrnn.xcm.result import Clusters
from jbrnn.xcm.state import Problem, State

# The search's means are less precise than the data, and one exact step mends that. It is left out
# where the tolerance is looser than _LOOSE and a pass has more multiplications than _CHEAP_PASS.
_LOOSE = 1e-5
_CHEAP_PASS = 2**24


class Evaluation(NamedTuple):
    """Centres with their exact sums, and where Lloyd's step would take them.

    Attributes:
        centers: The centres, (k, d), in the units of `Scaler.prescaled`.
        sizes, inertia: Their clusters' weights (k,), and the sum of squares.
        next_centers: The clusters' means, with any empty cluster reseeded, (k, d).
        moving: Whether that step would gain enough to be taken.
        passes: How many evaluations there have been, with this one.
    """

    centers: Array
    sizes: Array
    inertia: Array
    next_centers: Array
    moving: Array
    passes: Array


def finish(problem: Problem, state: State) -> Clusters:
    """Takes the exact steps from the descent's best centres, and returns the fit's result."""
    scaler = problem.scaler
    options = problem.options
    last, labels = _refine(problem, scaler.inverse_transform(state.descent.best.centers))
    if options.lloyd:
        is_unsettled = last.moving
    else:
        is_unsettled = state.history.evaluations[-1] >= options.iterations
    inertia = last.inertia / scaler.weight_scale / scaler.prescale / scaler.prescale
    is_valid = problem.input_status == Status.RUNNING
    has_empty = (last.sizes == 0).any()
    cases: list[status.Case] = [
        (~is_valid, problem.input_status),
        (~jnp.isfinite(inertia), Status.NUMERICAL_FAILURE),
        (has_empty & (last.inertia <= _rounding(problem)), Status.FEW_DISTINCT_ROWS),
        (has_empty, Status.EMPTY_CLUSTER),
        (is_unsettled, Status.ITERATION_LIMIT),
    ]
    return Clusters(
        centers=jnp.where(is_valid, last.centers / scaler.prescale, jnp.nan),
        labels=jnp.where(is_valid, labels, problem.k),
        inertia=jnp.where(is_valid, inertia, jnp.nan),
        sizes=last.sizes / scaler.weight_scale,
        status=status.first(cases, otherwise=Status.CONVERGED),
        history=scaler.unscale_history(state.history),
        rounds=state.rounds,
        metric=scaler.metric,
        dtype=inertia.dtype,
    )


def _refine(problem: Problem, centers: Array) -> tuple[Evaluation, Array]:
    """Takes exact steps until one would gain too little, and returns the last with its labels.

    The steps also reseed empty clusters.
    """
    data = problem.data
    scaler = problem.scaler
    options = problem.options
    k, d = centers.shape
    one = jnp.ones((), centers.dtype)
    sphere = None
    if scaler.sphere is not None:
        sphere = Sphere(jnp.zeros(d, one.dtype), one)
    tolerance = jnp.asarray(options.tolerance)
    is_costly = k * d > labelling.MAX_DIRECT and data.length * k * d > _CHEAP_PASS
    min_passes = jnp.where((tolerance > _LOOSE) & is_costly | (not options.lloyd), 1, 2)
    if options.search != "genetic":  # The descent has met it, and may have done so narrowly.
        tolerance *= 3

    def evaluate(carry: tuple[Evaluation, Array]) -> tuple[Evaluation, Array]:
        previous, _ = carry
        centers = previous.next_centers
        passes = previous.passes + 1
        labels = labelling.labels(centers / scaler.prescale, data.x, scaler.metric)
        valid_labels = jnp.minimum(labels, k - 1)
        stats = exact_cluster_stats(centers, data, valid_labels, scaler.prescaled)
        sizes, _, inertia = stats
        if not options.lloyd:
            return Evaluation(centers, sizes, inertia, centers, passes < 0, passes), labels
        stats = stats.on(sphere, centers)
        means = centers + stats.shifts
        # Far from the origin, rounding can lose part of a shift, and that part does not count.
        lost = stats._replace(shifts=stats.shifts - (means - centers))
        gains = stats.decrease - lost.decrease > tolerance * inertia + _rounding(problem)
        has_error = inertia > _rounding(problem)
        empty = (sizes == 0) & has_error
        reseeded = seeding.reseed_empty(means, empty, data, valid_labels, scaler.prescaled)
        moving = (gains | (reseeded != means).any()) & has_error
        return Evaluation(centers, sizes, inertia, reseeded, moving, passes), labels

    def goes_on(carry: tuple[Evaluation, Array]) -> Array:
        last, _ = carry
        return (last.passes < min_passes) | (last.moving & (last.passes <= options.iterations))

    centers = metrics.project(centers, sphere)
    first = Evaluation(centers, centers[:, 0], one, centers, jnp.bool_(False), jnp.int32(0))
    labels = axes.varying_like(jnp.zeros_like(data.weights, jnp.int32), (data, first), None)
    return lax.while_loop(goes_on, evaluate, (axes.varying_like(first, labels, data.axis), labels))


def _rounding(problem: Problem) -> Array | float:
    """Returns the inertia that rounding leaves between rows of one direction at length 1."""
    if problem.scaler.metric != "cosine":
        return 0.0
    eps = float(jnp.finfo(problem.data.weights.dtype).eps)
    return (4 * eps) ** 2  # The weights add up to about 1.
