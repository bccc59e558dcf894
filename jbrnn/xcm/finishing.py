"""The end of a fit: exact steps in the data's own units, and the labels and sums to return."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, status
from jbrnn.core.status import Status
from jbrnn.xcm import labelling, metrics, seeding
from jbrnn.xcm.metrics import Sphere
from jbrnn.xcm.points import exact_cluster_stats
from jbrnn.xcm.problem import Problem, State
from jbrnn.xcm.result import Clusters

# The search's means are less precise than the data. One exact step mends that, unless the tolerance
# is looser than this and a pass has more multiplications than that.
_LOOSE, _CHEAP_PASS = 1e-5, 2**24


class Evaluation(NamedTuple):
    """Centres with their sums, and where Lloyd's step would take them."""

    centers: Array
    sizes: Array
    inertia: Array
    next_centers: Array
    moving: Array
    passes: Array


def finish(problem: Problem, state: State) -> Clusters:
    scaler, input_status, k = problem.scaler, problem.input_status, problem.k
    found, labels = _refine(problem, scaler.inverse_transform(state.descent.best.centers))
    options = problem.options
    unsettled = (
        found.moving if options.lloyd else state.history.evaluations[-1] >= options.iterations
    )
    inertia = found.inertia / scaler.weight_scale / scaler.prescale / scaler.prescale
    valid, empty = input_status == Status.RUNNING, (found.sizes == 0).any()
    cases: list[status.Case] = [
        (~valid, input_status),
        (~jnp.isfinite(inertia), Status.NUMERICAL_FAILURE),
        (empty & (found.inertia <= _rounding(problem)), Status.FEW_DISTINCT_ROWS),
        (empty, Status.EMPTY_CLUSTER),
        (unsettled, Status.ITERATION_LIMIT),
    ]
    return Clusters(
        centers=jnp.where(valid, found.centers / scaler.prescale, jnp.nan),
        labels=jnp.where(valid, labels, k),
        inertia=jnp.where(valid, inertia, jnp.nan),
        sizes=found.sizes / scaler.weight_scale,
        status=status.first(cases, otherwise=Status.CONVERGED),
        history=scaler.unscale_history(state.history),
        rounds=state.rounds,
        metric=scaler.metric,
        dtype=inertia.dtype,
    )


def _refine(problem: Problem, centers: Array) -> tuple[Evaluation, Array]:
    """Exact steps, which also reseed empty clusters, until one would gain too little to take."""
    data, scaler, options, (k, d) = problem.data, problem.scaler, problem.options, centers.shape
    one = jnp.ones((), centers.dtype)
    sphere = None if scaler.sphere is None else Sphere(jnp.zeros(d, one.dtype), one)
    tolerance = jnp.asarray(options.tolerance)
    costly = k * d > labelling.MAX_DIRECT and data.length * k * d > _CHEAP_PASS
    least = jnp.where((tolerance > _LOOSE) & costly | (not options.lloyd), 1, 2)
    if options.search == "split-merge":  # The descent has met it, and may have done so narrowly.
        tolerance *= 3

    def evaluate(carry: tuple[Evaluation, Array]) -> tuple[Evaluation, Array]:
        centers, count = carry[0].next_centers, carry[0].passes
        labels = labelling.labels(centers / scaler.prescale, data.x, scaler.metric)
        own = jnp.minimum(labels, k - 1)
        sizes, _, inertia = stats = exact_cluster_stats(centers, data, own, scaler.prescaled)
        if not options.lloyd:
            return Evaluation(centers, sizes, inertia, centers, count < 0, count + 1), labels
        stats = stats.on(sphere, centers)
        means = centers + stats.shifts
        # Far from the origin, rounding can lose part of a shift, and that part does not count.
        decrease = stats.decrease - stats._replace(shifts=stats.shifts - (means - centers)).decrease
        inexact = inertia > _rounding(problem)
        reseeded = seeding.reseed_empty(means, (sizes == 0) & inexact, data, own, scaler.prescaled)
        moving = (decrease > tolerance * inertia + _rounding(problem)) | (reseeded != means).any()
        return Evaluation(centers, sizes, inertia, reseeded, moving & inexact, count + 1), labels

    def goes_on(carry: tuple[Evaluation, Array]) -> Array:
        passes, moving = carry[0].passes, carry[0].moving
        return (passes < least) | (moving & (passes <= options.iterations))

    centers = metrics.project(centers, sphere)
    first = Evaluation(centers, centers[:, 0], one, centers, jnp.bool_(False), jnp.int32(0))
    labels = axes.varying_like(jnp.zeros_like(data.weights, jnp.int32), (data, first), None)
    return lax.while_loop(goes_on, evaluate, (axes.varying_like(first, labels, data.axis), labels))


def _rounding(problem: Problem) -> Array | float:
    """The inertia that is left between rows of one direction, once each is brought to length 1."""
    if problem.scaler.metric != "cosine":
        return 0.0
    eps = float(jnp.finfo(problem.data.weights.dtype).eps)
    return (4 * eps) ** 2  # The weights add up to about 1.
