"""What is minimised: a sum of losses over rows, plus a quadratic penalty."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import numerics, rows, trees
from jbrnn.core.axes import Axis
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.residuals import LinearResiduals, Loss, MatrixFreeResiduals
from jbrnn.lm.sparse import SparseResiduals, Structure
from jbrnn.runtime import device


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
        """Returns one row's residuals, (q,) or a scalar, at the flat parameters, (m,)."""
        raise NotImplementedError(f"{type(self).__name__} must define residuals(params, x, y).")

    def loss(self, params: Array) -> Loss:
        """Returns the loss of all rows. Residuals take little memory, so the chunks are large."""
        chunk = self.rows_per_chunk or device.chunk_rows(32)
        return rows.total(lambda part: self.loss_of_rows(params, part), self.rows, chunk=chunk)

    # The rest is what the solvers ask. The package's own problems have closed forms for it.

    def loss_of_rows(self, params: Array, part: Rows) -> Loss:
        """Returns the loss of some rows."""
        return Loss(jnp.sum(self._weighted_residuals(params, part) ** 2) / 2)

    def linear_residuals(self, params: Array, part: Rows) -> LinearResiduals:
        """Returns some rows' residuals with their Jacobian."""
        residuals = self._weighted_residuals(params, part)
        differentiate = jax.jacrev if residuals.shape[1] <= len(params) else jax.jacfwd
        by_row = jax.vmap(differentiate(self._weighted_row), (None, 0))
        jacobian = Jacobian.of(by_row(trees.varying_like(params, part), part))
        return LinearResiduals(jacobian, -residuals[:, :, None], Loss(jnp.sum(residuals**2) / 2))

    def matrix_free_residuals(self, params: Array, part: Rows) -> MatrixFreeResiduals:
        """Returns some rows' residuals with the function that gives them."""

        def outputs(point: Array) -> Array:
            return self._weighted_residuals(point, part)

        rhs = -outputs(params)[:, :, None]
        return MatrixFreeResiduals(params, outputs, rhs, self.loss_of_rows(params, part))

    def sparse_residuals(self, params: Array) -> tuple[Structure, list[SparseResiduals]]:
        """Returns which parameters make up the blocks, and each set of rows with its Jacobian."""
        raise NotImplementedError(f"{type(self).__name__} does not say which blocks a row touches.")

    def completed(self, linearization: Linearization) -> Linearization:
        """Adds any part of the objective that is not a sum over rows."""
        return linearization

    def objective_size(self, linearization: Linearization) -> Array:
        """Returns what a fall of the objective is small beside."""
        return abs(linearization.objective)

    def objective_rounding(self, linearization: Linearization) -> Array | None:
        """Returns the objective's rounding, where it is more than that of a sum."""
        return None

    @property
    def row_sets(self) -> tuple["Problem", ...]:
        """The problems, with one set of rows each, whose losses add up to this one's."""
        return (self,)

    @property
    def split_axis(self) -> Axis | None:
        """The mapped axis that any rows are split over."""
        return self.rows.axis

    @property
    def parameter_bounds(self) -> tuple[Array, Array] | None:
        """The least and the most that each parameter may be."""
        return None

    @property
    def rows_per_chunk(self) -> int | None:
        """How many rows to work on at once, where the problem has a need of its own."""
        return None

    @property
    def separates_outputs(self) -> bool:
        """Whether the effective parameters of each of the q residuals are wanted apart."""
        return False

    @property
    def has_layerwise_precision(self) -> bool:
        """Whether the precision varies within J's blocks only as `Block.divided_by` allows."""
        return True

    def _weighted_residuals(self, params: Array, part: Rows) -> Array:
        return jax.vmap(self._weighted_row, (None, 0))(params, part)

    def _weighted_row(self, params: Array, row: Rows) -> Array:
        return numerics.safe_sqrt(row.weights) * jnp.ravel(self.residuals(params, row.x, row.y))
