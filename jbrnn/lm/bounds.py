"""Bounds on the parameters, by projection with an active set.

A step is clipped to the bounds. A parameter is active if it lies on a bound that the gradient
presses it against, and the others are solved for as if the active ones were constants.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import numerics
from jbrnn.lm.linearization import Linearization
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import Loss


def projected(problem: Problem, params: Array) -> Array:
    """Returns the nearest point within the bounds, or NaN if there is none."""
    if problem.parameter_bounds is None:
        return params
    lower, upper = problem.parameter_bounds
    return jnp.where(lower <= upper, jnp.clip(params, lower, upper), jnp.nan)


def active(problem: Problem, params: Array, gradient: Array) -> Array | None:
    """Returns which parameters are on a bound that keeps the objective from falling."""
    if problem.parameter_bounds is None:
        return None
    lower, upper = problem.parameter_bounds
    return ((params <= lower) & (gradient >= 0)) | ((params >= upper) & (gradient <= 0))


def without_active(is_active: Array | None, vector: Array) -> Array:
    """Returns the vector with zeros for any active parameters."""
    if is_active is None:
        return vector
    return jnp.where(is_active, 0, vector)


def holding(is_active: Array, linearization: Linearization) -> Array:
    """Returns what to add to H's diagonal, so that the active parameters act as constants."""
    diagonal = numerics.positive_or_one(linearization.diagonal())
    return jnp.where(is_active, diagonal / jnp.finfo(diagonal.dtype).eps ** 1.5, 0)


def corrected(problem: Problem, params: Array, correction: Array) -> Array:
    """Adds a correction to a step's result, except where that step has reached a bound."""
    if problem.parameter_bounds is not None:
        correction = jnp.where(_is_on_a_bound(problem.parameter_bounds, params), 0, correction)
    return projected(problem, params + correction)


def loss(problem: Problem, params: Array, before: Array) -> Loss:
    """Returns the loss, or NaN where a step reaches a bound on which the derivative is lost.

    So it is for a square root at 0.
    """
    if problem.parameter_bounds is None:
        return problem.loss(params)
    has_reached = _is_on_a_bound(problem.parameter_bounds, params) & (params != before)

    def with_derivative(point: Array) -> tuple[Loss, Array]:
        value, derivative = jax.jvp(problem.loss, [point], [has_reached.astype(params.dtype)])
        return value, jnp.isfinite(derivative.value)

    value, has_derivative = with_derivative(params)
    _, had_derivative = with_derivative(before)
    is_lost = has_reached.any() & ~has_derivative & had_derivative
    return value._replace(value=jnp.where(is_lost, jnp.nan, value.value))


def _is_on_a_bound(bounds: tuple[Array, Array], params: Array) -> Array:
    return jnp.any(params[None] == jnp.stack(bounds), axis=0)
