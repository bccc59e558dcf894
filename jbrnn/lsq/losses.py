"""Robust losses. Each is a function rho of z = (residual / scale)^2, with a slope of 1 at 0."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks

Rho: TypeAlias = Callable[[Array], Array]


def _huber(z: Array) -> Array:
    return jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1)


def _soft_l1(z: Array) -> Array:
    return 2 * z / (jnp.sqrt(1 + z) + 1)


_BY_NAME: dict[str, Rho | None] = {
    "linear": None,
    "huber": _huber,
    "soft_l1": _soft_l1,
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}


def checked(loss: str | Rho) -> Rho | None:
    """The `loss` argument, with None for plain squares."""
    if callable(loss):
        return loss
    checks.choice("A loss that is no function", loss, _BY_NAME)
    return _BY_NAME[loss]


class Weighted(NamedTuple):
    """For each residual."""

    cost: Array
    weight: Array  # rho's slope. Weighted squares have the cost's gradient.


def weighted(rho: Rho | None, residuals: Array, scale: Array) -> Weighted:
    if rho is None:
        return Weighted(residuals**2 / 2, jnp.ones_like(residuals))
    z = (residuals / scale) ** 2
    values, slopes = jax.jvp(rho, [z], [jnp.ones_like(z)])
    checks.shaped("loss(z)", values, z.shape)
    # A bounded loss would pass a residual that has overflowed.
    return Weighted(jnp.where(jnp.isfinite(z), scale**2 * values / 2, jnp.nan), slopes)


def moments(rho: Rho | None, residuals: Array, scale: Array) -> Array:
    """For each residual, (3, ...): its weight, its influence squared, and the influence's slope."""

    def influence(r: Array) -> Array:
        return r * weighted(rho, r, scale).weight

    values, slopes = jax.jvp(influence, [residuals], [jnp.ones_like(residuals)])
    return jnp.stack([weighted(rho, residuals, scale).weight, values**2, slopes])
