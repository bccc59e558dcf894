"""What a clustering returns."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jbrnn.core.checks import Names
from jbrnn.core.trees import pytree, static


class History(NamedTuple):
    """One entry for each stage of the best start, in the data's units.

    The sums are over the points that the stage ran on: by default, a sketch of a large table.
    """

    epsilon: Array
    tau: Array
    gamma: Array
    objective: Array  # The smoothed sum of squares at the stage's end.
    inertia: Array  # The true one, at the same centres.
    evaluations: Array  # Of the objective and its gradient.


@pytree
class Clusters:
    """The result of `xcm.fit`.

    Attributes:
        centers: (k, d), also where x was (n,).
        labels: Each row's nearest centre, as `predict` gives it.
        inertia: The weighted sum of squared distances from rows to their centres.
        sizes: The sum of each cluster's weights, (k,).
        status: A `jbrnn.Status` value.
        history: The stages of the smoothing.
        rounds: How many rounds of relocation ran.
        columns: A data frame's column labels.
    """

    centers: Array
    labels: Array
    inertia: Array
    sizes: Array
    status: Array
    history: History
    rounds: Array
    columns: Names = static(default=None)
    _dtype: np.dtype = static(repr=False)  # Unpickling without x64 would change the arrays' own.
