"""Damped Newton steps on the latent term's hyperparameters.

The Hessian is the average information. A step is judged by the gradients at its two ends and never
taken back, so each costs one factorization, and the sites and the weights may move meanwhile. All
gradients are those of minus the log evidence, and `bounds`, (2, k), are the least and the most that
a step may change each parameter by.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg, lm
from jbrnn.core import trees

LONGEST = 2.0  # The most that one step changes a logarithm by.
UNIT = 0.2  # Of a variance and of its square root, as a fraction of all variance.
_INNER_STEPS = 12  # On the quadratic model of `squared_step`.


class Step(NamedTuple):
    """A step, and what it was taken from.

    Attributes:
        predicted: The rise in log evidence that it should bring.
        effective: How many of the parameters the data determines.
    """

    mu: Array
    gradient: Array
    change: Array
    predicted: Array
    effective: Array

    @classmethod
    def none(cls, params: Array, mu: Array | float = 1.0) -> "Step":
        """Returns what precedes the first step on parameters like these."""
        zero = jnp.zeros_like(params, shape=())
        return cls(zero + mu, jnp.zeros_like(params), jnp.zeros_like(params), zero, zero)


class Squares(NamedTuple):
    """Variances, or matrices of them, as the squares of parameters that may take any value.

    Attributes:
        roots: The parameters to search from. None may be 0, where it would have no gradient.
        values: From those to the variances, and then to any logarithms.
        curvature: From a gradient g in the values to the Hessian of g @ values, for the part of g
            that is positive.
    """

    roots: Array
    values: Callable[[Array], Array]
    curvature: Callable[[Array], Array]


def step(
    last: Step,
    gradient: Array,
    information: Array,
    prior: Array,
    bounds: Array,
    least_mu: float,
) -> Step:
    """Returns the next step, for a Hessian that is the information plus the prior's precision."""
    chex.assert_shape([information, prior], (len(gradient), len(gradient)))
    mu = _next_mu(last, gradient, least_mu)
    change, effective = _damped_change(mu, gradient, information, prior, bounds)
    is_free = _is_free(gradient, bounds)
    hessian = _among(is_free, information) + prior
    return Step(mu, gradient, change, -change @ (gradient + hessian @ change / 2), effective)


def squared_step(
    last: Step,
    start: Array,
    gradient: Array,
    hessian: Array,
    squares: Squares,
    bounds: Array,
    least_mu: float,
) -> tuple[Step, Array]:
    """Returns a step from `start` in the values, and the change of their roots within `bounds`.

    A variance of 0, or a matrix of lower rank, is many steps away in a logarithm or a root. So the
    quadratic model is in the values, and its minimum is found in the roots, which costs little.
    """
    mu = _next_mu(last, gradient, least_mu)
    damped = hessian + mu * jnp.diag(jnp.ones_like(gradient))

    def improve(_: Array, change: Array) -> Array:
        roots = squares.roots + change
        model_gradient = gradient + damped @ (squares.values(roots) - start)
        jacobian = jax.jacfwd(squares.values)(roots)
        curvature = jacobian.T @ damped @ jacobian + squares.curvature(model_gradient)
        remaining = bounds - change[None]
        no_prior = jnp.zeros_like(curvature)
        return (
            change
            + _damped_change(1e-6, model_gradient @ jacobian, curvature, no_prior, remaining)[0]
        )

    no_change = trees.varying_like(jnp.zeros_like(squares.roots), gradient)
    change = lax.fori_loop(0, _INNER_STEPS, improve, no_change)
    moved = squares.values(squares.roots + change) - start
    predicted = -moved @ (gradient + hessian @ moved / 2)
    return Step(mu, gradient, moved, predicted, last.effective), change


def undamped_change(
    params: Array, gradient: Array, hessian: Array, bounds: Array
) -> tuple[Array, Array]:
    """Returns a change that is 0 at a maximum, and the rise in log evidence that it promises.

    It is for derivatives, in which the Hessian counts as constant. A parameter that has ended at a
    bound follows the bound, and one that nothing determines stays where it is.
    """
    is_free = _is_free(gradient, bounds)
    ridge = float(jnp.finfo(params.dtype).eps) ** 0.5
    at_bound = jnp.where(gradient > 0, bounds[0], bounds[1])
    gradient = jnp.where(is_free, gradient + ridge * (params - lax.stop_gradient(params)), 0)
    hessian = lax.stop_gradient(_among(is_free, hessian))
    jitter = linalg.jitter(jnp.diagonal(hessian))
    factor = linalg.invert(hessian, jnp.full_like(jitter, ridge), jitter).inverse_factor
    whitened = factor @ gradient
    return jnp.where(is_free, -whitened @ factor, at_bound), whitened @ whitened / 2


def bounds_on_change(limits: Array, params: Array) -> Array:
    """Returns the bounds of a step, from the parameters' own. No step has to move them."""
    bounds = limits - params[None]
    excess = jnp.stack([jnp.maximum(bounds[0], 0), jnp.minimum(bounds[1], 0)])
    return bounds - lax.stop_gradient(excess)


def effective(information: Array, prior: Array) -> Array:
    """Returns how many of the parameters the data determines, tr(I (I + prior)^-1).

    A parameter without a prior gets a little, so that one which is left open does not count.
    """
    weak_prior = jnp.full_like(information[0], 0.1)
    jitter = linalg.jitter(jnp.diagonal(information))
    factor = linalg.invert(information + prior, weak_prior, jitter).inverse_factor
    return jnp.sum((factor @ information) * factor)


def covariance_factor(information: Array) -> Array:
    """Returns W with W'W as the inverse. What the data leaves open gets a vast variance."""
    limits = jnp.finfo(information.dtype)
    scale = jnp.maximum(jnp.diagonal(information), limits.tiny**0.5) ** -0.5
    jitter = jnp.full_like(scale, limits.eps**0.7)
    scaled = scale[:, None] * information * scale[None]
    return linalg.invert(scaled, jitter, jitter).inverse_factor * scale[None]


def _damped_change(
    mu: Array | float, gradient: Array, information: Array, prior: Array, bounds: Array
) -> tuple[Array, Array]:
    """Returns the change downhill, and the effective number of parameters."""
    is_free = _is_free(gradient, bounds)
    gradient = jnp.where(is_free, gradient, 0)
    information = _among(is_free, information)
    hessian = information + prior
    # Damping by its own gradient keeps a parameter without curvature from taking the whole step.
    damping = mu + abs(gradient) / LONGEST / 2
    factor = linalg.invert(hessian, damping, linalg.jitter(jnp.diagonal(hessian))).inverse_factor
    change = jnp.nan_to_num(-(factor @ gradient) @ factor)
    change /= jnp.maximum(1, abs(change).max() / LONGEST)
    return jnp.clip(change, *bounds), jnp.sum((factor @ information) * factor)


def _is_free(gradient: Array, bounds: Array) -> Array:
    """Returns which parameters can move downhill."""
    return jnp.where(gradient > 0, bounds[0] < -1e-3, bounds[1] > 1e-3)


def _among(is_free: Array, matrix: Array) -> Array:
    return jnp.where(is_free[:, None] & is_free[None], matrix, 0)


def _next_mu(last: Step, gradient: Array, least: float) -> Array:
    """Returns the damping by Nielsen's rule. The trapezoid rule gives the last step's gain."""
    gain = -(last.gradient + gradient) @ last.change / 2
    trial = lm.Trial(last.mu, jnp.zeros_like(gain), gain, last.predicted, jnp.ones((), jnp.int32))
    mu = jnp.where(last.predicted > 0, lm.Nielsen().update(trial, gain > 0), last.mu)
    # A step that overshot has measured the curvature that the average information lacks.
    lacking = 2 * (last.predicted - gain) / jnp.maximum(last.change @ last.change, 1e-12)
    has_overshot = gain < last.predicted / 2
    return jnp.maximum(jnp.where(has_overshot, jnp.maximum(mu, lacking), mu), least)
