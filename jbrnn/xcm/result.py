"""What a clustering returns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core.checks import Names
from jbrnn.core.trees import pytree, static


class History(NamedTuple):
    """One entry for each stage of smoothing, in the data's units.

    The sums are over the points that the stage ran on: by default, a sketch of a large table. The
    genetic search reports its best start. The split-merge search smooths over two centres a row.

    Attributes:
        epsilon, tau, gamma: The smoothing parameters, each (stages,).
        objective: The smoothed sum of squares at the stage's end, (stages,).
        inertia: The true sum of squares at the same centres, (stages,).
        evaluations: How often the objective and its gradient were evaluated, (stages,).
    """

    epsilon: Array
    tau: Array
    gamma: Array
    objective: Array
    inertia: Array
    evaluations: Array

    @classmethod
    def empty(cls, dtype: np.dtype) -> "History":
        """Returns the history of a fit that has no stages."""
        values = jnp.zeros(0, dtype)
        return cls(values, values, values, values, values, jnp.zeros(0, jnp.int32))


@pytree
class Clusters:
    """The result of `xcm.fit`.

    Attributes:
        centers: The centres, (k, d), also where x was (n,).
        labels: Each row's nearest centre, as `predict` gives it, (n,) int32.
        inertia: The weighted sum of squared distances from rows to their centres, a scalar.
        sizes: The sum of each cluster's weights, (k,).
        status: A `jbrnn.Status` value, a scalar.
        history: A `History` of the smoothing, whose arrays are (stages,).
        rounds: How many rounds of relocation ran, a scalar.
        columns: A data frame's d column labels, or None.
        metric: "euclidean", or "cosine": then the centres have length 1, and the inertia is that
            of the rows brought to length 1.
    """

    centers: Array
    labels: Array
    inertia: Array
    sizes: Array
    status: Array
    history: History
    rounds: Array
    columns: Names = static(default=None)
    metric: str = static(default="euclidean")
    dtype: np.dtype = static(repr=False)  # Unpickling without x64 would change the arrays' own.
