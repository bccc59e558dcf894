"""The baselines' outputs for new rows."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.baselines import competition, squared_error
from jbrnn.baselines.perceptron_rule import ThresholdUnits
from jbrnn.baselines.results import Backprop, Baseline, Competitive, Perceptron
from jbrnn.core import checks, rows
from jbrnn.core.checks import Data
from jbrnn.runtime import compiling, device


@device.of_data
def predict(model: Baseline, x: Data) -> Array:
    """Applies a fitted baseline to new rows.

    Args:
        model: The result of `backprop`, `perceptron` or `competitive`.
        x: The rows, (n, p), or (n,) if p is 1. If both x and the fitted rows have named columns,
            they are matched by name.

    Returns:
        A network's outputs or a perceptron's 0s and 1s, (n,) or (n, outputs) as y was. From a
        competitive layer, each row's winning neuron, (n,) int32. A row of a JAX array that holds
        NaN gets NaN, or k from a competitive layer.

    >>> from jbrnn.baselines import perceptron
    >>> x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> predict(perceptron(x, [0, 0, 0, 1]), x).tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    if not isinstance(model, Baseline):
        raise ValueError(
            "model must be the result of backprop, perceptron or competitive, not a "
            f"{type(model).__name__}."
        )
    checks.single(model.status, "model")
    checks.held(model.dtype)
    checked = checks.new_rows(x, inputs(model), model.columns, model.dtype)
    return at_rows(model, checks.place_new_rows(checked, model.dtype))


def inputs(model: Baseline) -> int:
    """Returns how many columns the model takes."""
    if isinstance(model, Backprop):
        return len(model.x_scaling.scale)
    if isinstance(model, Competitive):
        return model.centers.shape[1]
    return len(model.weights)


@compiling.program()
def at_rows(model: Baseline, x: Array) -> Array:
    """Computes what `predict` returns, for rows that are checked and on the device."""
    x = x.astype(model.dtype).reshape(len(x), inputs(model))
    if isinstance(model, Competitive):
        return competition.winners(model.centers, x)
    if isinstance(model, Backprop):
        return _network_outputs(model, x)
    return _perceptron_outputs(model, x)


def _network_outputs(model: Backprop, x: Array) -> Array:
    network = functools.partial(
        squared_error.outputs, model.mean_function, model.params, model.slope
    )
    block = device.chunk_rows(8 * squared_error.total_width(model.params))
    scaled = rows.each(network, model.x_scaling.apply(x), chunk=block)
    return model.y_scaling.invert(scaled.reshape(len(x), *model.y_scaling.scale.shape))


def _perceptron_outputs(model: Perceptron, x: Array) -> Array:
    """Computes the 0s and 1s. A comparison hides NaN, so that is put back."""
    units = ThresholdUnits(model.weights.reshape(x.shape[1], -1), model.threshold.ravel())
    fired = jax.vmap(units.fire)(x).astype(x.dtype)
    is_finite = jnp.isfinite(x).all(axis=1, keepdims=True) & jnp.isfinite(units.weights).all()
    return jnp.where(is_finite, fired, jnp.nan).reshape(len(x), *model.threshold.shape)
