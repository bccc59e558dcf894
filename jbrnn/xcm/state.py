"""What a clustering carries from one part of its program to the next."""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jbrnn.core import axes, checks, status, trees
from jbrnn.core.status import Status
from jbrnn.core.trees import pytree, static
from jbrnn.xcm import metrics, sketch
from jbrnn.xcm.lloyd import LloydState, Solution
from jbrnn.xcm.options import Options
from jbrnn.xcm.points import LOW_DIMENSION, Points, least_variance
from jbrnn.xcm.result import History
from jbrnn.xcm.scaled import AnyPoints, ScaledPoints
from jbrnn.xcm.scaling import Scaler

P = TypeVar("P")

IMPROVEMENT = 1e-4  # Inertias closer than this, relatively, count as one minimum.


@pytree
class Problem:
    """What stays fixed during a fit.

    Attributes:
        data: x as it came, and the weights times the scaler's `weight_scale`.
        scaler: The map from the data's units to those of the search.
        initial_centers: The caller's centres in the search's units, (k, d), if there are any.
        options: The settings, with those left open filled in.
        input_status: RUNNING if the data can be fitted, and otherwise the reason why not.
        k: The number of clusters.
        workers: The axis to shard the starts over, if there is one.
        fast_only: Whether to leave the code for exact distances out of the program. The caller
            must then check that the search's variance does not call for them.
    """

    data: Points
    scaler: Scaler
    initial_centers: Array | None
    options: Options
    input_status: Array
    k: int = static()
    workers: str | None = static()
    fast_only: bool = static(default=False)

    @classmethod
    def of(
        cls,
        data: Points,
        initial_centers: Array | None,
        options: Options,
        k: int,
        metric: str,
        workers: str | None,
    ) -> "Problem":
        """Checks the values of the data, and finds the search's units."""
        initial_centers, options = axes.first((initial_centers, options), data.axis)
        input_status = _input_status(data, initial_centers, metric)
        # With all weights 0, every loop ends at once.
        data = data._replace(weights=jnp.where(input_status == Status.RUNNING, data.weights, 0))
        # Passes over all rows for their median would be a quarter of a mini-batch fit's time.
        scaler = Scaler.fit(data, metric, from_sample=options.search == "mini-batch")
        if initial_centers is not None:
            initial_centers = scaler.transform(initial_centers)
        return cls(
            data=data._replace(weights=data.weights * scaler.weight_scale),
            scaler=scaler,
            initial_centers=initial_centers,
            options=options,
            input_status=input_status,
            k=k,
            workers=workers,
        )

    def with_x(self, x: Array | None) -> "Problem":
        """Returns the problem with this x in the place of its own."""
        return dataclasses.replace(self, data=self.data._replace(x=x))  # type: ignore[arg-type]

    def needs_exact(self, variance: Array, *, in_half: bool = False) -> Array | None:
        """Returns `Points.needs_exact`, given the variance within the clusters."""
        if self.fast_only or self.data.x.shape[1] <= LOW_DIMENSION:
            return None
        return trees.in_any(variance < least_variance(variance.dtype, in_half=in_half))

    def scaled(self, needs_exact: Array | None = None) -> ScaledPoints:
        """Returns all rows, to be converted to the search's units as they are read."""
        return ScaledPoints(data=self.data._replace(needs_exact=needs_exact), scaler=self.scaler)

    def sketches(self, keys: Array) -> tuple[ScaledPoints, ScaledPoints]:
        """Returns the fine and the coarse sketch, from two keys. Without sketches, both are x."""
        points = self.scaled()
        if not self.options.sketch:
            return points, points
        assert self.options.sample is not None
        fine = sketch.fine(keys[0], points, self.k, self.options.sample)
        return fine, sketch.coarse(keys[1], fine, self.k)

    def all_rows(self, variance: Array) -> AnyPoints:
        """Returns the rows for Lloyd's steps, given the variance within the clusters."""
        if self.options.search == "genetic" and self.data.x.dtype == self.data.weights.dtype:
            return self.scaled(self.needs_exact(variance)).whole()
        return self.scaled(self.needs_exact(variance, in_half=True)).halved()


class Rounds(NamedTuple):
    """What changes from one round of relocation to the next.

    Attributes:
        population: Solutions along a leading axis, with the best first.
        done: How many rounds have run.
        stalled: How many of them did not improve on the best.
    """

    population: Solution
    done: Array
    stalled: Array

    @classmethod
    def first(cls, population: Solution) -> "Rounds":
        """Returns the state before any round."""
        return cls(population, jnp.int32(0), jnp.int32(0))


class Search(NamedTuple, Generic[P]):
    """A search among local minima.

    Attributes:
        key: The key from which each round's is derived.
        points: What the search runs on: the fine sketch, or mini-batches.
        variance: A rough estimate of the variance within the clusters.
        history: The history of the smoothing, once there has been any.
        rounds: The solutions so far.
    """

    key: Array
    points: P
    variance: Array
    history: History | None
    rounds: Rounds


class State(NamedTuple):
    """What the search ended with, and how far Lloyd's steps on all rows have taken it."""

    descent: LloydState
    history: History
    rounds: Array
    variance: Array


def _input_status(data: Points, initial_centers: Array | None, metric: str) -> Array:
    """Returns RUNNING, or what is wrong with the rows, the weights or the initial centres."""
    flags = jnp.where(metrics.usable(data.x, metric), 0, jnp.nan).astype(data.weights.dtype)
    input_status = checks.status_of_points(flags, data.weights, data.axis)
    if initial_centers is None:
        return input_status
    usable = metrics.usable(initial_centers, metric).all()
    return status.first([(~usable, Status.NONFINITE_INPUT)], otherwise=input_status)
