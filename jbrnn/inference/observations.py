"""The likelihood of a table's rows, which may have empty cells and known variances.

An empty cell holds NaN. A known variance s acts as a weight of 1 / (2 beta s) on its cell.
"""

import dataclasses

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import cells, checks, numerics, rows, status
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.core.warping import Logged, Units
from jbrnn.likelihoods.base import Likelihood
from jbrnn.likelihoods.noise import Errors, Noise, Quadratic


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Observations:
    """A likelihood, and whether y has empty cells."""

    likelihood: Likelihood
    has_gaps: bool = False

    def scaled(self, raw: Rows, x_scaling: Units, y_scaling: Units) -> Rows:
        """Returns rows as the fit takes them, with zeros in those of weight 0."""
        is_empty = jnp.isnan(raw.y)
        if self.has_gaps:  # A NaN would reach the scaling's derivative.
            raw = raw._replace(y=cells.filled(raw.y))
        x = rows.mask(x_scaling.apply(rows.mask(raw.x, raw.weights)), raw.weights)
        y = self.likelihood.encoded_targets(raw, y_scaling)
        if self.has_gaps:
            y = jnp.where(is_empty, jnp.nan, y)
        if raw.noise is None:
            return raw._replace(x=x, y=y)
        noise = rows.mask(raw.noise, raw.weights, 1)
        if self.has_gaps:
            noise = jnp.where(is_empty, 1, noise)
        noise /= y_scaling.scale.reshape(1, -1) ** 2
        return raw._replace(x=x, y=y, noise=jnp.maximum(noise, numerics.least_noise(x.dtype)))

    def fault(self, raw: Rows, fewest: int = 2) -> Array:
        """Returns RUNNING, or the status for what the host would have refused in these rows."""
        arrays = [raw.x, cells.filled(raw.y) if self.has_gaps else raw.y]
        if raw.noise is not None:
            is_empty = jnp.isnan(raw.y).reshape(raw.noise.shape)
            arrays.append(jnp.where(is_empty, 0, jnp.sqrt(raw.noise)))
        fault = checks.status_of(*arrays, weights=raw.weights, axis=raw.axis, least=fewest)
        is_possible = self.likelihood.possible_rows(raw)
        if is_possible is None:
            return fault
        are_possible = rows.every((raw.weights == 0) | is_possible, raw.axis)
        return status.or_else(fault, ~are_possible, Status.BAD_LABELS)

    def counts(self, data: Rows) -> Array:
        """Returns the rows' total weight, or with empty cells that of each column of y."""
        if self.has_gaps:
            return cells.counts(data)
        return rows.count(data.weights, data.axis)

    def loss(self, f: Array, part: Rows, noise: Noise) -> lm.Loss:
        """Returns the loss at outputs (n, q), with its `Errors`. Known variances leave those be."""
        chex.assert_shape(f, (len(part.weights), None))
        y = self._targets(f, part)
        value, errors = self.likelihood.loss_of_rows(f, y, part.weights, noise)
        if part.noise is not None:
            value, _ = self.likelihood.loss_of_rows(f, y, _cell_weights(part, noise.beta), noise)
        return lm.Loss(value, errors)

    def loss_with_errors_in_y(self, f: Array, part: Rows, noise: Noise, units: Units) -> lm.Loss:
        """Returns `loss`, whose squared errors are y's own where the fit is of its logarithm."""
        value, errors = self.loss(f, part, noise)
        if isinstance(units, Logged):
            residuals = (units.invert(f) - units.invert(part.y)) / units.scale.reshape(1, -1)
            squared = rows.sums(residuals**2, part.weights).reshape(errors.squared.shape)
            errors = Errors(squared, for_beta=errors.squared)
        return lm.Loss(value, errors)

    def whole_loss(self, loss: lm.Loss, beta: Array) -> Array:
        """Returns minus the log-likelihood, but for the likelihood's `log_normalizer`."""
        return loss.value + self.likelihood.omitted_loss(loss.aux, beta)

    def quadratic_model(self, f: Array, part: Rows, noise: Noise) -> Quadratic:
        """Returns the loss near these outputs."""
        weights = _cell_weights(part, noise.beta)
        model = self.likelihood.quadratic_model(f, self._targets(f, part), weights, noise)
        if not self.has_gaps:
            return model
        is_empty = jnp.isnan(part.y)[:, :, None]
        return model._replace(whiten=lambda values: model.whiten(jnp.where(is_empty, 0, values)))

    def _targets(self, f: Array, part: Rows) -> Array:
        """Returns y with the outputs in its empty cells, which so add nothing to the loss."""
        if self.has_gaps:
            return cells.filled(part.y, f)
        return part.y


def _cell_weights(part: Rows, beta: Array) -> Array:
    """Returns the rows' weights, or with known variances each cell's."""
    if part.noise is None:
        return part.weights
    variances = rows.mask(part.noise, part.weights, 1)
    return part.weights[:, None] / (2 * beta.reshape(1, -1) * variances)
