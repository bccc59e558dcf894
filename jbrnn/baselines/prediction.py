"""The baselines' outputs for new rows."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.baselines import competition, loss
from jbrnn.baselines.perceptron_rule import ThresholdUnits
from jbrnn.baselines.results import Backprop, Baseline, Competitive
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
    if isinstance(model, Backprop):
        return len(model.x_scaling.scale)
    return model.centers.shape[1] if isinstance(model, Competitive) else len(model.weights)


@compiling.program()
def at_rows(model: Baseline, x: Array) -> Array:
    x = x.astype(model.dtype).reshape(len(x), inputs(model))
    if isinstance(model, Competitive):
        return competition.winners(model.centers, x)
    if isinstance(model, Backprop):
        network = functools.partial(loss.outputs, model.mean_function, model.params, model.slope)
        width = sum(max(a.shape, default=1) for a in jax.tree.leaves(model.params))
        scaled = rows.each(network, model.x_scaling.apply(x), chunk=device.chunk_rows(8 * width))
        return model.y_scaling.invert(scaled.reshape(len(x), *model.y_scaling.scale.shape))
    units = ThresholdUnits(model.weights.reshape(x.shape[1], -1), model.threshold.ravel())
    finite = jnp.isfinite(x).all(axis=1, keepdims=True) & jnp.isfinite(units.weights).all()
    fired = jnp.where(finite, jax.vmap(units.fire)(x).astype(x.dtype), jnp.nan)
    return fired.reshape(len(x), *model.threshold.shape)
