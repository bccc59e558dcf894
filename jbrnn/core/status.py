"""Why a fit stopped, and what to do about it."""

import enum
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """How a fit ended. A result carries it as an int32 array, which compares equal to these.

    >>> Status(1)
    <Status.CONVERGED: 1>
    """

    RUNNING = 0
    CONVERGED = 1
    EPOCH_LIMIT = 2
    STALLED = 3
    NO_SIGNAL = 4
    INTERPOLATING = 5
    NONFINITE_INPUT = 6
    BAD_WEIGHTS = 7
    NUMERICAL_FAILURE = 8
    ITERATION_LIMIT = 9
    FEW_DISTINCT_ROWS = 10
    EMPTY_CLUSTER = 11
    BAD_LABELS = 12
    EARLY_STOP = 13
    INTERRUPTED = 14
    DIVERGED = 15
    NOT_SEPARATED = 16
    NO_DETAIL = 17
    BAD_START = 18
    LEVELS_LEFT_OUT = 19
    OVER_CAPACITY = 20

    @property
    def advice(self) -> str:
        """What the status means and what to do next."""
        return _ADVICE[self]


Case: TypeAlias = tuple[Array, Status | Array]


def first(cases: Sequence[Case], otherwise: Status | Array) -> Array:
    """Returns the status of the first case whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.asarray(value, jnp.int32), status)
    return status


def or_else(status: Array, condition: Array, new: Status | Array) -> Array:
    """Returns the new status where the condition holds, unless the fit has stopped already."""
    return first([(condition & (status == Status.RUNNING), new)], otherwise=status)


_ADVICE = {
    Status.RUNNING: "The fit has not stopped yet. Call step again to go on.",
    Status.CONVERGED: "The fit has settled. Nothing needs doing.",
    Status.EPOCH_LIMIT: (
        "The fit was still moving at the epoch limit. It can be used; for a better one, "
        "allow more epochs, or in least_squares more steps."
    ),
    Status.STALLED: (
        "No step lowered the objective, however much it was damped. The last accepted weights "
        "are kept, and may well be good. If not, enable x64 or try another key."
    ),
    Status.NO_SIGNAL: (
        "The data determines almost nothing (gamma is near 0, or the fit is flat), so the model "
        "predicts about the mean of y. Either y is constant or the inputs tell little about it. "
        "If you expect a signal, try more neurons or another key, and look for outliers."
    ),
    Status.INTERPOLATING: (
        "The model uses about one parameter for each row (gamma is near n), so it cannot tell "
        "noise from signal and its noise level is too low to trust. Check it on held-out rows, "
        "and add rows or drop inputs."
    ),
    Status.NONFINITE_INPUT: (
        "The data holds NaN, infinity, a negative variance or, for cosines, a row of zeros, so "
        "nothing was fitted and the results are NaN. Fill in those values or give their rows "
        "weight 0. Pass NumPy arrays to be told where they are."
    ),
    Status.BAD_WEIGHTS: (
        "Weights are counts: they must be finite, not negative, and add up to at least 2 (for "
        "clusters, to more than 0). Nothing was fitted and the results are NaN."
    ),
    Status.NUMERICAL_FAILURE: (
        "The objective is not finite or its curvature could not be factorized, so do not use "
        "this result. Enable x64 or rescale the data, and check that a custom network and its "
        "derivatives are finite."
    ),
    Status.ITERATION_LIMIT: (
        "The centres were still moving at the limit on iterations. They can be used; to let them "
        "settle, allow more iterations."
    ),
    Status.FEW_DISTINCT_ROWS: (
        "There are fewer distinct rows than clusters. Each has a centre of its own, the inertia is "
        "0, and the other centres have no rows. Ask for fewer clusters."
    ),
    Status.EMPTY_CLUSTER: (
        "A centre is nearest to no row. Use xcm.fit with Lloyd's steps, which move such centres, "
        "or ask for fewer clusters."
    ),
    Status.BAD_LABELS: (
        "y holds a value that is not one of the classes, or a count is negative or its exposure is "
        "not positive, so nothing was fitted and the results are NaN. In a JAX array the classes "
        "are 0 to k - 1, unless the likelihood has `labels`."
    ),
    Status.EARLY_STOP: (
        "The loss on the validation rows stopped falling, and the model is that of its best "
        "epoch. Nothing needs doing."
    ),
    Status.INTERRUPTED: (
        "The fit was interrupted, and the model is that of its last epoch. It can be used, or "
        "continued: pass it to fit as start, or to the command as --resume. Clusters are the best "
        "so far, and xcm.fit goes on from them as its centers."
    ),
    Status.DIVERGED: (
        "The error grew instead of falling, or is not finite, so do not use this result. Lower "
        "the learning rate, and check that a custom network and its derivatives are finite."
    ),
    Status.NOT_SEPARATED: (
        "The perceptron still gets rows wrong. If it stopped before the epoch limit, its weights "
        "go round in a cycle, and no plane separates the classes: use a hidden layer. Otherwise "
        "more epochs may find one."
    ),
    Status.NO_DETAIL: (
        "The images are flat or transparent, so nothing was learned and the filters interpolate "
        "bilinearly. Train on photographs."
    ),
    Status.BAD_START: (
        "The residuals or their derivatives are not finite at the start, or a lower bound is above "
        "its upper one, so nothing was fitted. Check the data, and start from other values."
    ),
    Status.LEVELS_LEFT_OUT: (
        "Some levels of a Factor are in no inducing row, and would get no effect, so nothing was "
        "fitted and the results are NaN. Use the exact kernel, or more inducing rows."
    ),
    Status.OVER_CAPACITY: (
        "condition has been given more rows than the model's capacity, so its predictions are NaN. "
        "Start again from the fit, with a larger capacity."
    ),
}
