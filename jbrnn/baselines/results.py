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
    """An entry for the start and for each epoch up to the limit. Unused ones repeat the last.

    Attributes:
        loss: Half the rows' mean sum of squared errors, in scaled units, (limit + 1,).
        missed: The total weight of the rows with an error above the tolerance, (limit + 1,).
    """

    loss: Array
    missed: Array


@pytree
class Backprop:
    """The result of `baselines.backprop`.

    Attributes:
        params: The weights, which map scaled inputs to scaled outputs. The built-in network's are
            `jbrnn.Layers`, with weights (fan_in, fan_out) and biases (fan_out,) for each layer.
        slope: The slope of the built-in network's sigmoids, a scalar.
        rate: Gradient descent's learning rate, a scalar, or None for another optimizer.
        loss: Half the rows' mean sum of squared errors, in scaled units, a scalar.
        missed: The total weight of the rows with an error above the tolerance, a scalar.
        epochs: How many steps were taken, a scalar.
        status: A `jbrnn.Status` value, a scalar.
        history: A `History`, whose arrays have one entry more than the limit on epochs.
        x_scaling: The inputs' centres and scales, each (p,).
        y_scaling: The targets', each in the shape of a row of y: () or (outputs,).
        columns: A data frame's p column labels, or None.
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
    y_scaling: Scaling
    columns: Names = static(default=None)
    mean_function: Dense | General = static()
    dtype: np.dtype = static()

    def __repr__(self) -> str:
        figures = shown(self, "status", "epochs", "loss", "missed")
        return f"Backprop({self.mean_function}, {figures})"


@pytree
class Perceptron:
    """The result of `baselines.perceptron`. An output is 1 where x @ weights > threshold.

    Attributes:
        weights: The weights in x's own units, (p,) or (p, outputs).
        threshold: One for each output, () or (outputs,).
        missed: The total weight of the rows with a wrong output, a scalar.
        epochs: How many passes over the rows were made, a scalar.
        status: A `jbrnn.Status` value, a scalar.
        columns: A data frame's p column labels, or None.
    """

    weights: Array
    threshold: Array
    missed: Array
    epochs: Array
    status: Array
    columns: Names = static(default=None)
    dtype: np.dtype = static(repr=False)


@pytree
class Competitive:
    """The result of `baselines.competitive`.

    Attributes:
        centers: The neurons' weights, (k, d).
        labels: Each row's winner, as `predict` gives it, (n,) int32.
        inertia: The weighted sum of squared distances from rows to their winners, a scalar.
        sizes: The total weight of the rows that each neuron wins, (k,).
        epochs: How many passes over the rows were made, a scalar.
        status: A `jbrnn.Status` value, a scalar.
        columns: A data frame's d column labels, or None.
    """

    centers: Array
    labels: Array
    inertia: Array
    sizes: Array
    epochs: Array
    status: Array
    columns: Names = static(default=None)
    dtype: np.dtype = static(repr=False)


Baseline = Backprop | Perceptron | Competitive
