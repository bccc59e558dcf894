"""What the baselines return."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jbrnn.core.checks import Names
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, shown, static
from jbrnn.networks.dense import Dense
from jbrnn.networks.network import General


class History(NamedTuple):
    """An entry for the start and for each epoch up to the limit. Spare ones repeat the last."""

    loss: Array  # Half the rows' mean sum of squared errors, in scaled units.
    missed: Array  # The total weight of the rows that are not recognised.


@pytree
class Backprop:
    """The result of `baselines.backprop`.

    Attributes:
        params: The weights, which map scaled inputs to scaled outputs.
        slope: The built-in network's sigmoids' slope.
        rate: Plain gradient descent's learning rate, or None for another optimizer.
        loss: Half the rows' mean sum of squared errors, in scaled units.
        missed: The total weight of the rows that are not recognised.
        epochs: How many steps were taken.
        status: A `jbrnn.Status` value.
        columns: A data frame's column labels.
    """

    params: PyTree
    slope: Array
    rate: Array | None
    loss: Array
    missed: Array
    epochs: Array
    status: Array
    history: History
    x_scaling: Scaling
    y_scaling: Scaling  # Its arrays have the shape of a row of y.
    columns: Names = static(default=None)
    _network: Dense | General = static()
    _dtype: np.dtype = static()

    def __repr__(self) -> str:
        return f"Backprop({self._network}, {shown(self, 'status', 'epochs', 'loss', 'missed')})"


@pytree
class Perceptron:
    """The result of `baselines.perceptron`. An output is 1 where x @ weights > threshold.

    Attributes:
        weights: (p,) or (p, outputs), in x's own units.
        threshold: One for each output.
        missed: The total weight of the rows with a wrong output.
        epochs: How many passes over the rows were made.
        status: A `jbrnn.Status` value.
        columns: A data frame's column labels.
    """

    weights: Array
    threshold: Array
    missed: Array
    epochs: Array
    status: Array
    columns: Names = static(default=None)
    _dtype: np.dtype = static(repr=False)


@pytree
class Competitive:
    """The result of `baselines.competitive`.

    Attributes:
        centers: The neurons' weights, (k, d).
        labels: Each row's winner, as `predict` gives it.
        inertia: The weighted sum of squared distances from rows to their winners.
        sizes: The total weight of the rows that each neuron wins, (k,).
        epochs: How many passes over the rows were made.
        status: A `jbrnn.Status` value.
        columns: A data frame's column labels.
    """

    centers: Array
    labels: Array
    inertia: Array
    sizes: Array
    epochs: Array
    status: Array
    columns: Names = static(default=None)
    _dtype: np.dtype = static(repr=False)


Baseline = Backprop | Perceptron | Competitive
