"""Damped Newton steps on the variances and lengths.

The Hessian is the average information. A step is judged by the slopes at its two ends and never
taken back, so each costs one factorization, and the sites and the weights may move meanwhile.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import linalg, trees

_LONGEST = 2.0
_INNER = 12  # Steps on the quadratic model of a bounded step.
UNIT = 0.2  # Of a variance and of its root, as a share of the whole.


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
    mu = _damping(last, gradient, least_mu)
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


class Roots(NamedTuple):
    """Variances, or matrices of them, as the squares of parameters that are free to take any value.

    `values` gives the variances and then any logs. For a slope in those, `bend` is the Hessian of
    slope @ values, with only the slope's rising part.
    """

    point: Array  # Where to search from. No root may be 0 there, since it would have no slope.
    values: Callable[[Array], Array]
    bend: Callable[[Array], Array]


def bounded_step(
    last: Newton,
    start: Array,
    gradient: Array,
    hessian: Array,
    roots: Roots,
    room: Array,
    least_mu: float,
) -> tuple[Newton, Array]:
    """A step from `start` in the variances, and the change of their roots, within `room`.

    A variance of 0, or a matrix of lower rank, is many steps away in a log or a root. So the
    quadratic model is in the variances, and its minimum is found in the roots, which costs little.
    """
    mu = _damping(last, gradient, least_mu)
    damped, zero = hessian + mu * jnp.diag(jnp.ones_like(gradient)), Newton.first(roots.point)

    def improve(_: Array, change: Array) -> Array:
        at = roots.point + change
        slope, along = gradient + damped @ (roots.values(at) - start), jax.jacfwd(roots.values)(at)
        curvature, left = along.T @ damped @ along + roots.bend(slope), room - change[None]
        return (
            change
            + step(zero._replace(mu=0 * mu), slope @ along, curvature, 0 * mu, left, 1e-6).step
        )

    change = lax.fori_loop(0, _INNER, improve, trees.varying_like(zero.step, gradient))
    moved = roots.values(roots.point + change) - start
    predicted = -moved @ (gradient + hessian @ moved / 2)
    return Newton(mu, gradient, moved, predicted, last.effective), change


def step_in_shares(
    last: Newton,
    gradient: Array,
    hessian: Array,
    room: Array,
    least_mu: float,
    shares: Array,
    chosen: np.ndarray,
) -> tuple[Newton, Array]:
    """`bounded_step` from logs to logs, of which the `chosen` are variances with these shares."""
    unit, point = jnp.where(chosen, shares / UNIT, 1), jnp.where(chosen, jnp.sqrt(shares) / UNIT, 0)
    roots = Roots(
        point,
        lambda at: jnp.where(chosen, UNIT * at**2, at),
        lambda slope: jnp.diag(jnp.where(chosen, 2 * UNIT * jnp.maximum(slope, 0), 0)),
    )
    room = jnp.where(
        chosen[None], point[None] * jnp.expm1(room / 2), room.clip(-_LONGEST, _LONGEST)
    )
    found, change = bounded_step(
        last,
        roots.values(point),
        gradient / unit,
        hessian / jnp.outer(unit, unit),
        roots,
        room,
        least_mu,
    )
    return found, jnp.where(chosen, 2 * jnp.log1p(jnp.maximum(change / point, -0.9999)), change)


def effective(information: Array, prior: Array) -> Array:
    """Returns how many of the parameters the data determines, tr(I (I + P)^-1).

    `prior` is P. A parameter without one gets a little, so that one left open does not count.
    """
    least = jnp.full_like(information[0], 0.1)
    root = linalg.invert(information + prior, least, linalg.jitter(jnp.diagonal(information))).root
    return jnp.sum((root @ information) * root)


def errors(information: Array) -> Array:
    """A root of the inverse, as root' root. What the data leaves open gets a vast error."""
    limits, diagonal = jnp.finfo(information.dtype), jnp.diagonal(information)
    unit = jnp.maximum(diagonal, limits.tiny**0.5) ** -0.5
    least = jnp.full_like(unit, limits.eps**0.7)
    return linalg.invert(unit[:, None] * information * unit[None], least, least).root * unit[None]


def _damping(last: Newton, gradient: Array, least: float) -> Array:
    """From how the last step turned out. The slopes are at its two ends."""
    decrease = -(last.gradient + gradient) @ last.step / 2
    trial = lm.Trial(last.mu, 0 * decrease, decrease, last.predicted, jnp.ones((), jnp.int32))
    mu = jnp.where(last.predicted > 0, lm.Nielsen().update(trial, decrease > 0), last.mu)
    # A step that overshot has measured the curvature that the average information lacks.
    lacking = 2 * (last.predicted - decrease) / jnp.maximum(last.step @ last.step, 1e-12)
    return jnp.maximum(
        jnp.where(decrease < last.predicted / 2, jnp.maximum(mu, lacking), mu), least
    )
