"""What a fit returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.curvature import Covariance
from jbrnn.brnn.likelihoods import Gaussian
from jbrnn.core.checks import Names
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.networks.network import Architecture


@pytree
class History:
    """One entry for each epoch up to the limit. Those after the last epoch repeat it.

    Attributes:
        objective: What the step minimised, at the accepted weights.
        rmse: The error on the training rows after the step, in y's units.
        log_evidence: The log evidence before the step.
        alpha, beta, gamma, mu: Their values after the epoch.
        trials: How many damped steps the epoch tried.
    """

    objective: Array
    rmse: Array
    log_evidence: Array
    alpha: dict[str, Array]
    beta: Array
    gamma: Array
    mu: Array
    trials: Array

    @classmethod
    def blank(
        cls, groups: Sequence[str], dtype: np.dtype, shape: tuple[int, ...] = ()
    ) -> "History":
        zeros = jnp.zeros(shape, dtype)
        fields: dict[str, Any] = {field.name: zeros for field in dataclasses.fields(cls)}
        fields |= {"alpha": dict.fromkeys(groups, zeros), "trials": jnp.zeros(shape, jnp.int32)}
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the user's data was arranged. It stays outside the compiled fit."""

    columns: Names = None
    y_is_column: bool = False


@pytree
class Model:
    """A fitted network and its posterior, as a pytree.

    Attributes:
        params: The weights, which map scaled inputs to a scaled output.
        alpha: Each prior group's alpha, by name, in scaled units.
        beta: The noise has variance 1 / (2 beta), in scaled units.
        gamma: The effective number of parameters.
        log_evidence: The log marginal likelihood of y in its own units. Higher is better.
        epochs: How many epochs ran.
        status: Why the fit stopped: an int32 that equals a `jbrnn.Status`.
        history: The course of the fit.
        rmse: The error on the training rows, in y's units.
        x_scaling, y_scaling: A `center` and a `scale`, with `apply` to go into scaled units and
            `invert` to come back.
    """

    params: PyTree
    alpha: dict[str, Array]
    beta: Array
    gamma: Array
    log_evidence: Array
    epochs: Array
    status: Array
    history: History
    rmse: Array
    x_scaling: Scaling
    y_scaling: Scaling
    _count: Array
    _covariance: Covariance
    _dtype: np.dtype = static()  # Outlives a load without x64, which casts the arrays.
    _network: Architecture = static()
    _likelihood: Gaussian = static()
    _layout: Layout = static(default=Layout())

    @property
    def columns(self) -> Names:
        """The inputs' names, if x was a data frame."""
        return self._layout.columns

    def __repr__(self) -> str:
        shown = ("status", "epochs", "gamma", "log_evidence")
        return f"Model({self._network}, {', '.join(f'{n}={getattr(self, n)}' for n in shown)})"
