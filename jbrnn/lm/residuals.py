"""What a problem says of some of its rows: their loss, and their residuals near a point.

Near the point, the loss is |e - J step|^2 / 2 plus a constant, for whitened residuals e and the
Jacobian J in m parameters. Another r parameters without a penalty may follow those, as an ordinal
model's thresholds do. They border J'J with J' times one more right-hand side each.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core.trees import PyTree
from jbrnn.linalg.jacobian import Jacobian


class Loss(NamedTuple):
    """Sums over rows: the loss's `value`, a scalar, and any others that the problem wants."""

    value: Array
    aux: PyTree = None


class Border(NamedTuple):
    """The further parameters' own corner of the Hessian, (r, r), and their score, (r,)."""

    information: Array
    score: Array


class LinearResiduals(NamedTuple):
    """The residuals with their Jacobian.

    Attributes:
        jacobian: J, (n, q, m).
        rhs: The right-hand sides, (n, q, 1 + r), of which e is the first.
    """

    jacobian: Jacobian
    rhs: Array
    loss: Loss
    border: Border | None = None

    def with_idle_parameters(self, count: int) -> "LinearResiduals":
        """Returns the residuals with further parameters, which no step moves."""
        if count == 0:
            return self
        zeros = jnp.zeros_like(self.rhs, shape=count)
        rhs = jnp.pad(self.rhs, ((0, 0), (0, 0), (0, count)))
        return self._replace(rhs=rhs, border=Border(jnp.diag(zeros + 1), zeros))


class MatrixFreeResiduals(NamedTuple):
    """The residuals with a function of the m parameters, whose Jacobian at `point` is J."""

    point: Array
    outputs: Callable[[Array], Array]
    rhs: Array
    loss: Loss
    border: Border | None = None
