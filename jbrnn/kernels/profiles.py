"""The Matern kernels as functions phi of the squared distance r^2, and their decays -2 phi'.

They pass through r, whose derivative is infinite at 0 although theirs need not be. So each has its
derivative in closed form. That makes derivatives between equal rows right, as those of a process
with observed gradients must be.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

Function: TypeAlias = Callable[[Array], Array]


def _with_derivative(derivative: Function) -> Callable[[Function], Function]:
    """Returns a decorator that gives an elementwise function this derivative."""

    def decorate(function: Function) -> Function:
        decorated = jax.custom_jvp(function)
        decorated.defjvps(lambda tangent, _, squares: derivative(squares) * tangent)
        return decorated

    return decorate


def _distance(squares: Array) -> Array:
    """Returns the square root with a finite derivative at 0.

    It has no test for 0, which fused products can round in two ways.
    """
    return jnp.sqrt(squares + jnp.finfo(squares.dtype).eps ** 2)


@_with_derivative(lambda squares: -25 / 6 * jnp.exp(-_distance(5 * squares)))
def matern52_decay(squares: Array) -> Array:
    s = _distance(5 * squares)
    return 5 / 3 * (1 + s) * jnp.exp(-s)


@_with_derivative(lambda squares: -matern52_decay(squares) / 2)
def matern52(squares: Array) -> Array:
    s = _distance(5 * squares)
    return (1 + s + 5 / 3 * squares) * jnp.exp(-s)


def matern32_decay(squares: Array) -> Array:
    return 3 * jnp.exp(-_distance(3 * squares))


@_with_derivative(lambda squares: -matern32_decay(squares) / 2)
def matern32(squares: Array) -> Array:
    s = _distance(3 * squares)
    return (1 + s) * jnp.exp(-s)


def laplace_decay(squares: Array) -> Array:
    """Between equal rows the kernel has a corner, where the decay counts as 0."""
    r = _distance(squares)
    are_apart = squares > jnp.finfo(squares.dtype).eps ** 1.5
    return jnp.where(are_apart, jnp.exp(-r) / r, 0)


@_with_derivative(lambda squares: -laplace_decay(squares) / 2)
def laplace(squares: Array) -> Array:
    return jnp.exp(-_distance(squares))
