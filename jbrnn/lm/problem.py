"""What is minimised: a sum of losses over rows, plus a quadratic penalty."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import device, rows, scaling, trees
from jbrnn.core.axes import Axis
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree

if TYPE_CHECKING:
    from jbrnn.lm.linearization import Linearization


class Loss(NamedTuple):
    """Sums over rows: the loss's `value`, a scalar, and any others that the problem wants."""

    value: Array
    aux: PyTree = None


class Linear(NamedTuple):
    """The loss of some rows near a point, as |e - J step|^2 / 2.

    r unpenalized parameters may follow J's m. They border J'J with J' times one more column of
    `sides` each, and bring their own corner of the Hessian, (r, r), and score, (r,).
    """

    jacobian: Jacobian  # (n, q, m)
    sides: Array  # (n, q, 1 + r), of which e is the first.
    loss: Loss
    border: tuple[Array, Array] | None = None


class Local(NamedTuple):
    """`Linear`, with a function of the m parameters in place of its Jacobian J at `point`."""

    point: Array
    outputs: Callable[[Array], Array]  # (n, q)
    sides: Array
    loss: Loss
    border: tuple[Array, Array] | None = None


class Problem(TracedPart):
    """Minimise sum_i weights_i |r_i|^2 / 2 + sum_j precision_j params_j^2 / 2.

    A subclass gives `residuals`. Derivatives of the minimum reach all of its traced fields.

    Attributes:
        rows: The data, which must be finite.
        precision: The penalty's diagonal, a scalar or (m,).
    """

    rows: Rows
    precision: Array | float = dataclasses.field(default=0.0, kw_only=True)

    def residuals(self, params: Array, x: PyTree, y: PyTree) -> Array:
        """One row's residuals, (q,) or a scalar, at the flat parameters, (m,)."""
        raise NotImplementedError(f"{type(self).__name__} must define residuals(params, x, y).")

    def loss(self, params: Array) -> Loss:
        """Of all rows. Residuals take little room, and slicing copies, so the chunks are large."""
        chunk = self._chunk or device.chunk_rows(32)
        return rows.total(lambda part: self._loss(params, part), self.rows, chunk=chunk)

    def _loss(self, params: Array, part: Rows) -> Loss:
        return Loss(jnp.sum(jax.vmap(self._weighted, (None, 0))(params, part) ** 2) / 2)

    def _linear(self, params: Array, part: Rows) -> Linear:
        values = jax.vmap(self._weighted, (None, 0))(params, part)
        derivative = jax.jacrev if values.shape[1] <= len(params) else jax.jacfwd
        slopes = jax.vmap(derivative(self._weighted), (None, 0))(
            trees.varying_like(params, part), part
        )
        loss = Loss(jnp.sum(values**2) / 2)
        return Linear(Jacobian((Block(slopes=slopes),)), -values[:, :, None], loss)

    def _local(self, params: Array, part: Rows) -> Local:
        def outputs(at: Array) -> Array:
            return jax.vmap(self._weighted, (None, 0))(at, part)

        return Local(params, outputs, -outputs(params)[:, :, None], self._loss(params, part))

    def _weighted(self, params: Array, row: Rows) -> Array:
        return scaling.root(row.weights) * jnp.ravel(self.residuals(params, row.x, row.y))

    def _completed(self, linearization: "Linearization") -> "Linearization":
        """With any part of the loss that is not a sum over rows."""
        return linearization

    def _size(self, linearization: "Linearization") -> Array:
        """What a fall of the objective is small beside."""
        return abs(linearization.objective)

    def _rounding(self, linearization: "Linearization") -> Array | None:
        """The objective's, where it is more than that of a sum."""
        return None

    @property
    def _sets(self) -> tuple["Problem", ...]:
        """The problems, with one set of rows each, whose losses add up to this one's."""
        return (self,)

    @property
    def _axis(self) -> Axis | None:
        return self.rows.axis

    @property
    def _bounds(self) -> tuple[Array, Array] | None:
        """The least and the most that each parameter may be."""
        return None

    @property
    def _chunk(self) -> int | None:
        """How many rows to work on at once, where the problem has a need of its own."""
        return None

    @property
    def _by_output(self) -> bool:
        """Whether the leverages of each of the q residuals are wanted apart."""
        return False

    @property
    def _factored(self) -> bool:
        """Whether the precision varies within J's factored blocks only as `Block.over` allows."""
        return True
