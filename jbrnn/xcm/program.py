"""A whole clustering: starts, smoothing, relocation and the last steps, as one traced function."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks, device, status, trees
from jbrnn.core.status import Status
from jbrnn.xcm import continuation, lloyd, relocation, seeding, sketch, units
from jbrnn.xcm.lloyd import Solution
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import Points, exact_tally, marked
from jbrnn.xcm.result import Clusters, History

_ROUGH = 1e-5  # The gain, as a share of the inertia, at which the search takes a descent as done.
_AUDITION = 3  # Steps on all rows, by which the search's solutions are ranked.


def run(key: Array, data: Points, given: Array | None, options: Options, k: int) -> Clusters:
    """Searches in standard units, and finishes in the data's own."""
    fault = _fault(data, given)
    sound = fault == Status.RUNNING
    data = Points(data.x, jnp.where(sound, data.weights, 0))  # Without rows, no loop goes on.
    frame = units.Frame.of(data)

    given = None if given is None else frame.inward(given)
    centers, history, rounds = _search(key, frame.standard(data), k, given, options)
    centers, points = frame.outward(centers), frame.exact(data)
    if options.lloyd:
        centers, settled = lloyd.settle(centers, points, options.iterations)
    else:
        settled = history.evaluations[-1] < options.iterations
    labels = units.labels(centers / frame.power, data.x)
    sizes, _, inertia = exact_tally(centers, points, jnp.minimum(labels, k - 1))
    own_inertia = inertia / frame.share / frame.power / frame.power

    cases: list[tuple[Array, Status | Array]] = [
        (~sound, fault),
        (~jnp.isfinite(own_inertia), Status.NUMERICAL_FAILURE),
        ((sizes == 0).any() & (inertia == 0), Status.FEW_DISTINCT_ROWS),
        ((sizes == 0).any(), Status.EMPTY_CLUSTER),
        (~settled, Status.ITERATION_LIMIT),
    ]
    return Clusters(
        centers=jnp.where(sound, centers / frame.power, jnp.nan),
        labels=jnp.where(sound, labels, k),
        inertia=jnp.where(sound, own_inertia, jnp.nan),
        sizes=sizes / frame.share,
        status=status.first(cases, otherwise=Status.CONVERGED),
        history=frame.report(history),
        rounds=rounds,
        _dtype=centers.dtype,
    )


def _fault(data: Points, given: Array | None) -> Array:
    least = float(jnp.finfo(data.x.dtype).tiny)
    fault = checks.status_of(data.x, weights=data.weights, least=least)
    if given is None:
        return fault
    return status.first([(~jnp.isfinite(given).all(), Status.NONFINITE_INPUT)], otherwise=fault)


def _search(
    key: Array, points: Points, k: int, given: Array | None, options: Options
) -> tuple[Array, History, Array]:
    """The best centres found, the best start's history, and the rounds of relocation."""
    keys = jax.random.split(key, 4)
    fine = sketch.fine(keys[0], points, k) if options.sketch else points
    coarse = sketch.coarse(keys[1], fine, k) if options.sketch else points
    sketched, twice = fine is not points, coarse is not fine

    seeds, variances = device.batch(
        lambda key: seeding.spread(key, coarse, k), jax.random.split(keys[2], options.starts)
    )
    seeds = seeds if given is None else seeds.at[0].set(given)
    points, fine, coarse = (marked(each, variances.min()) for each in (points, fine, coarse))

    def solve(centers: Array, goal: Array | float = jnp.inf) -> Solution:
        if options.lloyd:
            return lloyd.descend(centers, fine, _ROUGH, options.iterations, goal)
        centers, history = continuation.solve(centers, fine, options)
        return Solution(centers, history.inertia[-1])

    smoothed, histories = device.batch(
        lambda seed: continuation.solve(seed, coarse, options), seeds
    )
    if given is not None and options.relocation and options.lloyd:
        smoothed = smoothed.at[0].set(given)  # So that the search cannot end above them.
    if options.lloyd or twice:
        found = device.batch(solve, smoothed)
    else:
        found = Solution(smoothed, histories.inertia[:, -1])
    history, rounds = trees.take(histories, jnp.argmin(found.inertia)), jnp.int32(0)
    if options.relocation and k > 1:
        found, rounds, _ = relocation.search(keys[3], found, fine, solve, options)
    if options.lloyd and sketched:
        found = jax.lax.map(
            lambda centers: lloyd.descend(centers, points, 0, _AUDITION), found.centers
        )
    centers = found.centers[jnp.argmin(found.inertia)]
    if options.lloyd:
        centers = lloyd.descend(centers, points, lloyd.SETTLED, options.iterations).centers
    return centers, history, rounds
