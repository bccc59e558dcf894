"""Damped Newton steps on the logarithms of the variances and lengths.

The Hessian is the average information. A step is judged by the slopes at its two ends and never
taken back, so each costs one factorization, and the sites and the weights may move meanwhile.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.core import linalg

_LONGEST = 2.0
ROOT_UNIT = 0.2  # What the root of a variance is measured in, as a share of the whole deviation.


class Newton(NamedTuple):
    """The last step, and what it was taken from."""

    mu: Array
    gradient: Array
    step: Array
    predicted: Array  # Its rise in log evidence.
    effective: Array  # How many of the parameters the data determines.

    @classmethod
    def first(cls, logs: Array) -> "Newton":
        zero = jnp.zeros_like(logs, shape=())
        return cls(zero + 1, 0 * logs, 0 * logs, zero, zero)


def step(
    last: Newton, gradient: Array, information: Array, prior: Array, room: Array, least_mu: float
) -> Newton:
    """Downhill. `prior` is the prior's precision, and `room`, (2, size), bounds the step."""
    decrease = -(last.gradient + gradient) @ last.step / 2
    trial = lm.Trial(last.mu, 0 * decrease, decrease, last.predicted, jnp.ones((), jnp.int32))
    mu = jnp.where(last.predicted > 0, lm.Nielsen().update(trial, decrease > 0), last.mu)
    # A step that overshot has measured the curvature that the average information lacks.
    lacking = 2 * (last.predicted - decrease) / jnp.maximum(last.step @ last.step, 1e-12)
    mu = jnp.maximum(
        jnp.where(decrease < last.predicted / 2, jnp.maximum(mu, lacking), mu), least_mu
    )
    free = jnp.where(gradient > 0, room[0] < -1e-3, room[1] > 1e-3)
    slope, information = jnp.where(free, gradient, 0), jnp.where(free[None], information, 0)
    information = jnp.where(free[:, None], information, 0)
    hessian = information + prior
    # Damping by its own slope keeps a parameter that has no curvature from taking the whole step.
    damping = mu + abs(slope) / _LONGEST / 2
    root = linalg.invert(hessian, damping, linalg.jitter(jnp.diagonal(hessian))).root
    change = jnp.nan_to_num(-(root @ slope) @ root)
    change = jnp.clip(change / jnp.maximum(1, abs(change).max() / _LONGEST), *room)
    predicted = -change @ (gradient + hessian @ change / 2)
    return Newton(mu, gradient, change, predicted, jnp.sum((root @ information) * root))


def step_in_roots(
    last: Newton,
    gradient: Array,
    information: Array,
    prior: Array,
    room: Array,
    least_mu: float,
    shares: Array,
) -> tuple[Newton, Array]:
    """`step` for logs, but in the root of each variance that has a share. Also the logs' change.

    A variance of 0 is infinitely far in its log, and one near 0 has no slope there to return by.
    """
    is_root = shares > 0
    roots = jnp.where(is_root, jnp.sqrt(shares) / ROOT_UNIT, 2)
    gradient, information = 2 * gradient / roots, 4 * information / jnp.outer(roots, roots)
    information += jnp.diag(jnp.where(is_root, jnp.maximum(gradient, 0) / roots, 0))
    room = jnp.where(is_root[None], roots[None] * jnp.maximum(jnp.expm1(room / 2), -0.95), room)
    found = step(last, gradient, information, prior, room, least_mu)
    return found, jnp.where(is_root, 2 * jnp.log1p(found.step / roots), found.step)


def errors(information: Array) -> Array:
    """A root of the inverse, as root' root. What the data leaves open gets a vast error."""
    limits, diagonal = jnp.finfo(information.dtype), jnp.diagonal(information)
    unit = jnp.maximum(diagonal, limits.tiny**0.5) ** -0.5
    least = jnp.full_like(unit, limits.eps**0.7)
    return linalg.invert(unit[:, None] * information * unit[None], least, least).root * unit[None]
