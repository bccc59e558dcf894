"""How well a predictive distribution fits some rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.posterior.distributions import Predictive, Probabilities
from jbrnn.brnn.posterior.prediction import likeliest


def scores(p: Predictive, y: Array, weights: Array) -> dict[str, Array]:
    """Weighted means over the rows. With several outputs, all but the log loss are by output.

    An empty cell, which holds NaN, counts for nothing.
    """
    own = jnp.where(jnp.isnan(y), 0, jax.lax.broadcast_in_dim(weights, y.shape, (0,)))

    def mean(values: Array) -> Array:
        return jnp.sum(jnp.where(own > 0, own * values.astype(y.dtype), 0), 0) / own.sum(axis=0)

    y = jnp.where(own > 0, y, 0)
    log_loss = -jnp.sum(jnp.where(own > 0, own * p._log_density(y), 0)) / weights.sum()
    if isinstance(p, Probabilities):
        return {"log_loss": log_loss, "accuracy": mean(likeliest(p) == y.astype(jnp.int32))}
    unit = mean(abs(y - mean(y)[None]) + abs(y - p.mean))[None]  # Keeps the squares in range.
    unit = jnp.where(unit > 0, unit, 1)
    truth, guess = ((a - mean(a)[None]) / unit for a in (y, p.mean))
    return {
        "log_loss": log_loss,
        "rmse": unit[0] * jnp.sqrt(mean(((y - p.mean) / unit) ** 2)),
        "correlation": mean(truth * guess) / jnp.sqrt(mean(truth**2) * mean(guess**2)),
    }
