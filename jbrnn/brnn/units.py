"""The units that a fit works in."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.brnn import within_effects
from jbrnn.brnn.request import Arguments, Spec
from jbrnn.core import axes, cells, rows, scaling, trees, warping
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaler, Scaling
from jbrnn.core.warping import Logged, Units
from jbrnn.inference import ridge
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.continuous import StudentT
from jbrnn.networks import fixed
from jbrnn.networks.network import row_format_of

_SCALERS: dict[bool | str, Scaler] = {
    True: scaling.standard,
    False: scaling.identity,
    "range": scaling.unit_range,
    "robust": scaling.standard,  # For y.
}
_SAMPLE = 4096  # Rows, on which outliers are looked into.


def of_x(arguments: Arguments, raw: Rows) -> Units:
    """Returns x's scaling.

    Kernels take indicators and allele counts unscaled, and codes as they are. An exposure gets the
    scale of a constant, and so is no input. Rows that are no table stay as they are.
    """
    spec = arguments.spec
    if row_format_of(spec.mean_function) is not None:
        return scaling.identity(raw.x, raw.weights)
    terms = arguments.terms
    positions = np.arange(raw.x.shape[1])
    is_effect = np.isin(positions, fixed.columns_of(spec.mean_function))
    is_unscaled = np.isin(positions, (terms or Terms()).unscaled_columns(len(positions)))
    units: Units
    if spec.standardize == "robust":
        units = warping.robust(raw.x, raw.weights, raw.axis, is_effect | is_unscaled)
    elif spec.standardize == "range" or not spec.standardize:
        units = _SCALERS[spec.standardize](raw.x, raw.weights, raw.axis)
    elif terms is None:
        units = scaling.without_wild_values(raw.x, raw.weights, raw.axis)
    else:
        scaler = scaling.without_wild_values if terms.are_of_distances else scaling.standard
        units, _ = scaling.keeping_counts(raw.x, raw.weights, raw.axis, scaler)
    if is_unscaled.any():
        units = _with_affine_part(units, is_unscaled, scaling.exactly_invertible(Scaling(*units)))
    if fixed.is_zero(spec.mean_function) and is_effect.any():
        units = _with_affine_part(units, is_effect, scaling.about_zero(Scaling(*units)))
    is_code = np.isin(positions, (terms or Terms()).codes)
    is_exposure = positions == spec.likelihood.exposure_column
    if not (is_code | is_exposure).any():
        return units
    units = jax.tree.map(lambda leaf: jnp.where(is_code | is_exposure, 0, leaf), units)
    return _with_affine_part(units, is_code, scaling.identity(raw.x, raw.weights))


def of_y(arguments: Arguments, raw: Rows, validation: Rows | None, x_scaling: Units) -> Units:
    """Returns y's scaling."""
    spec = arguments.spec
    if not spec.standardize:
        return scaling.identity(raw.y, raw.weights)
    units = _by_likelihood(spec, _SCALERS[spec.standardize], raw)
    if fixed.is_zero(spec.mean_function):
        return scaling.about_zero(units).invertible()
    units = units.invertible()
    if isinstance(spec.likelihood, StudentT) and raw.x.shape[1] <= ridge.FEW_INPUTS:
        units = _keeping_real_groups(spec, raw, x_scaling, units)
    if _has_network_and_effects(spec):
        sample = rows.sample(lax.stop_gradient(raw), _SAMPLE)
        sample = spec.observations.scaled(sample, x_scaling, units)
        units = within_effects.narrowed(units, sample, fixed.columns_of(spec.mean_function))
    # Fixed effects, a given beta and known variances are in y's own units.
    is_tied = fixed.columns_of(spec.mean_function) or raw.noise is not None
    is_tied = is_tied or spec.has_gaps or arguments.beta is not None
    if arguments.terms is None or is_tied or not spec.likelihood.has_normal_noise:
        return units
    terms = arguments.terms.for_rows_in(x_scaling)
    sample_size = arguments.form.sample_size(axes.length(raw.x, raw.axis))
    return spec.policy.y_scaling(units, terms, x_scaling, raw, validation, sample_size)


def moments_of_y(spec: Spec, raw: Rows) -> Scaling:
    """Returns y's centre and deviation in the fit's units, with a scale of 0 if it is not known."""
    if not spec.likelihood.has_known_scale:
        return Scaling(*jnp.zeros(2, raw.y.dtype))
    if spec.standardize:
        return scaling.identity(raw.y, raw.weights)
    return lax.stop_gradient(_by_likelihood(spec, scaling.standard, raw))


def variance_for_effects(spec: Spec, data: Rows) -> Array | float:
    """Returns the scaled y's largest variance, where fixed effects may have left that above 1."""
    if not _has_network_and_effects(spec):
        return 1.0
    y = lax.stop_gradient(cells.filled(data.y))
    mean_squares = rows.mean(jnp.square, y, lax.stop_gradient(data.weights), data.axis)
    return jnp.maximum(mean_squares.max(), 1)


def mean_log_jacobian(y_scaling: Units, data: Rows | None) -> Array | float:
    """Returns what a scaled row's log density loses to any logarithm of y, on average."""
    if data is None or not isinstance(y_scaling, Logged):
        return 0.0

    def of_rows(y: Array) -> Array:
        return warping.log_jacobian(y_scaling.affine.invert(y), y_scaling.ceiling)

    return rows.mean(of_rows, data.y, data.weights, data.axis).sum()


def _has_network_and_effects(spec: Spec) -> bool:
    """Returns whether y is scaled, and is the sum of those two and of noise."""
    function = spec.mean_function
    has_both = fixed.has_network(function) and bool(fixed.columns_of(function))
    return has_both and spec.likelihood.has_additive_noise and bool(spec.standardize)


def _with_affine_part(units: Units, is_chosen: np.ndarray, affine: Scaling) -> Units:
    """Returns the units with this centre and scale in the chosen columns."""
    center = jnp.where(is_chosen, affine.center, units.center)
    scale = jnp.where(is_chosen, affine.scale, units.scale)
    if isinstance(units, Scaling):
        return Scaling(center, scale)
    return dataclasses.replace(units, center=center, scale=scale)


def _by_likelihood(spec: Spec, scaler: Scaler, raw: Rows) -> Scaling:
    of_rows = functools.partial(spec.likelihood.y_scaling_of, scaler)
    if spec.has_gaps:
        return cells.by_column(of_rows, raw)
    return of_rows(raw)


def _keeping_real_groups(spec: Spec, raw: Rows, x_scaling: Units, robust: Scaling) -> Scaling:
    """Returns the ordinary scaling for the columns of y in which x tells which rows lie far out.

    In robust units, Student's t would start by taking a real group for outliers, and stay.
    """
    if spec.has_gaps:
        raw = cells.with_means(raw)
    x = rows.mask(x_scaling.apply(raw.x), raw.weights)
    y = rows.mask(robust.apply(raw.y), raw.weights)
    sample = rows.sample(lax.stop_gradient(Rows(x, y, raw.weights, raw.axis)), _SAMPLE)
    sides = jnp.where(abs(sample.y) > 4, jnp.sign(sample.y), 0).reshape(len(sample.y), -1)
    signal = ridge.fit(Rows(jnp.clip(sample.x, -3, 3), sides, sample.weights)).signal
    are_real = ((signal > 5) & (sample.weights @ abs(sides) >= 4)).reshape(y.shape[1:])
    return trees.where(
        are_real, scaling.standard(raw.y, raw.weights, raw.axis).invertible(), robust
    )
