"""Bounds on the parameters. A step is clipped to them, and leaves alone what is pressed on one."""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Loss, Problem


def within(problem: Problem, params: Array) -> Array:
    """The nearest point, or NaN if there is none."""
    if problem._bounds is None:
        return params
    lower, upper = problem._bounds
    return jnp.where(lower <= upper, jnp.clip(params, lower, upper), jnp.nan)


def held(problem: Problem, params: Array, gradient: Array) -> Array | None:
    """Which parameters are on a bound that keeps the objective from falling."""
    if problem._bounds is None:
        return None
    lower, upper = problem._bounds
    return ((params <= lower) & (gradient >= 0)) | ((params >= upper) & (gradient <= 0))


def holding(held: Array, linearization: Linearization) -> Array:
    """What to add to H's diagonal so that the others are solved for as if these were constants."""
    diagonal = linearization.diagonal()
    vast = jnp.where(diagonal > 0, diagonal, 1) / jnp.finfo(diagonal.dtype).eps ** 1.5
    return jnp.where(held, vast, 0)


def bent(problem: Problem, params: Array, change: Array) -> Array:
    """With a correction to a step, except where that step has reached a bound."""
    if problem._bounds is not None:
        change = jnp.where(_on_a_bound(problem, params), 0, change)
    return within(problem, params + change)


def loss(problem: Problem, params: Array, before: Array) -> Loss:
    """NaN where a step reaches a bound on which the derivative is lost, such as a root's 0."""
    if problem._bounds is None:
        return problem.loss(params)
    reached = (_on_a_bound(problem, params) & (params != before)).astype(params.dtype)

    def with_slope(point: Array) -> tuple[Loss, Array]:
        value, slope = jax.jvp(problem.loss, [point], [reached])
        return value, jnp.isfinite(slope.value)

    value, has_slope = with_slope(params)
    is_lost = reached.any() & ~has_slope & with_slope(before)[1]
    return value._replace(value=jnp.where(is_lost, jnp.nan, value.value))


def _on_a_bound(problem: Problem, params: Array) -> Array:
    return jnp.any(params[None] == jnp.stack(problem._bounds or ()), axis=0)
