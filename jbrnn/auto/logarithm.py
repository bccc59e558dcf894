"""Whether the automatic model fits the logarithm of a positive y.

Both a linear model and a pilot fit of the kernel must have a higher evidence for log y. It must
also predict y itself no worse, since a floor in place of zero raises the evidence of log y without
limit.
"""

import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import rows, scaling, warping
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.warping import Logged, Units
from jbrnn.inference import pilot, ridge
from jbrnn.inference.pilot import Pilot
from jbrnn.kernels.terms import Terms
from jbrnn.runtime import device

# A fit to log y lowers relative errors, and users count errors in y. So the logarithm has to be
# better by this much log evidence for each row.
_MARGIN = 0.2
_TOLERATED = 1.05  # The ratio of two RMSEs that so few rows cannot tell from 1.


def where_better(
    usual: Units,
    terms: Terms,
    x_scaling: Units,
    raw: Rows,
    validation: Rows | None,
    sample_size: int,
) -> Units:
    """Returns y's scaling, with the logarithm of those columns that call for it."""
    if pilot.kernel_without_length(terms) is None:
        return usual
    lowest, highest = _extremes_of_y(raw)
    if validation is not None:
        lowest = jnp.minimum(lowest, _extremes_of_y(validation)[0])
    x, y, weights, *_ = rows.sample(raw, sample_size)
    y = jnp.where(weights[:, None] > 0, y.reshape(len(y), -1), highest[None])
    sample = Rows(rows.mask(x_scaling.apply(x), weights), y, weights)
    ceiling = jnp.where(lowest > 0, highest, 0)
    ceiling = jnp.where(_is_better(terms, sample, ceiling), ceiling, 0).reshape(usual.scale.shape)
    moments = scaling.standard(
        warping.logarithm(raw.y, ceiling), raw.weights, raw.axis
    ).invertible()
    return Logged(center=moments.center, scale=moments.scale, ceiling=ceiling)


def _extremes_of_y(raw: Rows) -> tuple[Array, Array]:
    return rows.extremes(raw.y.reshape(len(raw.y), -1), raw.weights, raw.axis)


def _is_better(terms: Terms, sample: Rows, ceiling: Array) -> Array:
    """Returns for each column whether its logarithm wins, on rows with scaled x and unscaled y."""
    weights = sample.weights
    logs = warping.logarithm(sample.y, ceiling)
    both = jnp.hstack([sample.y, logs])
    units = scaling.standard(both, weights).invertible()
    data = sample._replace(y=rows.mask(units.apply(both), weights))
    linear = ridge.fit(data._replace(x=terms.inputs(data.x).affine)).log_evidence / weights.sum()
    trial = Pilot.of(terms, data)
    assert trial is not None
    best = trial.best()
    evidences = jnp.stack([linear, best.log_evidence]) - jnp.log(units.scale)[None]
    of_y, of_logs = jnp.split(evidences, 2, axis=1)
    log_jacobian = rows.mean(lambda part: warping.log_jacobian(part, ceiling), logs, weights, None)
    is_likelier = jnp.min(of_logs - of_y, axis=0) - log_jacobian > _MARGIN
    return is_likelier & _predicts_as_well(trial, best, units, ceiling)


def _predicts_as_well(trial: Pilot, best: pilot.Best, units: Scaling, ceiling: Array) -> Array:
    """Returns whether the fit to log y predicts the rows left out about as well as the fit to y.

    The pilot's columns are y and then log y, both in these units. The errors are in y.
    """
    n = trial.is_counted.sum()

    def left_out(stretch: Array, noise: Array, y: Array) -> tuple[Array, Array]:
        factor = linalg.inverse_factor(trial.matrix(stretch) / noise, jnp.ones_like(y))
        whitened = factor @ y
        precisions = jnp.sum(factor**2, axis=0)
        return y - whitened @ factor / precisions, jnp.sqrt(whitened @ whitened / n / precisions)

    means, stds = device.batch(left_out, best.stretch, best.noise, trial.y.T)
    y, _ = jnp.split(units.invert(trial.y + trial.center[None]), 2, axis=1)
    from_y, log_means = jnp.split(units.invert(means.T + trial.center[None]), 2, axis=1)
    _, log_stds = jnp.split(stds.T * units.scale[None], 2, axis=1)
    from_logs = warping.mean_of_exponential(log_means, log_stds, ceiling)
    y_scale, _ = jnp.split(units.scale[None], 2, axis=1)

    def squared_error(predicted: Array) -> Array:
        return trial.is_counted @ ((y - predicted) / y_scale) ** 2

    return squared_error(from_logs) < _TOLERATED**2 * squared_error(from_y)
