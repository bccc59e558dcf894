"""How well a predictive distribution fits some rows."""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import numerics
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.likelihoods.predictive.probabilities import likeliest


def scores(predicted: Predictive, y: Array, weights: Array) -> dict[str, Array]:
    """Returns weighted means over the rows. All but the log loss are by output.

    An empty cell, which holds NaN, counts for nothing.
    """
    cell_weights = jnp.where(jnp.isnan(y), 0, lax.broadcast_in_dim(weights, y.shape, (0,)))

    def total(values: Array) -> Array:
        return jnp.sum(
            jnp.where(cell_weights > 0, cell_weights * values.astype(y.dtype), 0), axis=0
        )

    def mean(values: Array) -> Array:
        return total(values) / cell_weights.sum(axis=0)

    y = jnp.where(cell_weights > 0, y, 0)
    log_loss = -total(predicted.log_density(y)).sum() / weights.sum()
    if predicted.probs is not None:
        return {"log_loss": log_loss, "accuracy": mean(likeliest(predicted) == y.astype(jnp.int32))}
    # In this unit the squares stay in range.
    unit = numerics.positive_or_one(mean(abs(y - mean(y)[None]) + abs(y - predicted.mean)))
    truth = (y - mean(y)[None]) / unit[None]
    guess = (predicted.mean - mean(predicted.mean)[None]) / unit[None]
    return {
        "log_loss": log_loss,
        "rmse": unit * jnp.sqrt(mean(((y - predicted.mean) / unit[None]) ** 2)),
        "correlation": mean(truth * guess) / jnp.sqrt(mean(truth**2) * mean(guess**2)),
    }
