"""Rules that say when a minimisation has converged."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks
from jbrnn.core.parts import TracedPart
from jbrnn.core.trees import PyTree
from jbrnn.lm.residuals import Loss


class Info(NamedTuple):
    """What a step did. If no trial was accepted, it has not moved.

    Attributes:
        steps: How many steps came before it.
        previous, gradient, diagonal: The objective before it, and there its gradient and the
            diagonal of its Gauss-Newton Hessian, (m,).
        params, step: The parameters after it, and their change, (m,).
        objective, loss: Their values after it.
        accepted, trials: Whether a trial was accepted, and how many were made.
        aux: Whatever the caller of `step` passed.
        size: The part of the objective that a step can lower, as far as the problem can tell.
        damped: Whether a damping that is still falling held the step back, in any parameter.
    """

    steps: Array
    previous: Array
    gradient: Array
    diagonal: Array
    params: Array
    step: Array
    objective: Array
    loss: Loss
    accepted: Array
    trials: Array
    aux: PyTree
    size: Array
    damped: Array


class Stopping(TracedPart):
    """A rule for convergence. A subclass gives `should_stop`, and `init` if it keeps a state."""

    def init(self, params: Array) -> PyTree:
        """Returns the first state, for parameters of shape (m,)."""
        return None

    @abc.abstractmethod
    def should_stop(self, state: PyTree, info: Info) -> tuple[Array, PyTree]:
        """Returns whether this step is the last, and the next state."""


class Tolerance(Stopping):
    """Stops once the objective falls by at most `ftol` of itself, or the gradient is within `gtol`.

    The default `ftol` is the dtype's rounding. A fall that is small only because the damping is
    large does not count.
    """

    ftol: Array | float = 0.0
    gtol: Array | float = 0.0

    def should_stop(self, state: None, info: Info) -> tuple[Array, None]:
        eps = jnp.finfo(info.objective.dtype).eps
        exact_fit = 256 * eps**2 * info.diagonal @ info.params**2  # What rounding leaves of one.
        fell_little = info.previous - info.objective <= jnp.maximum(self.ftol, eps) * info.size
        # If most of the objective is a constant, that would hide any fall.
        fall_is_visible = abs(info.previous) <= 64 * info.size
        fall_is_rounding = abs(info.gradient @ info.step) <= 16 * eps * info.size + exact_fit
        # No undamped step along one parameter may gain more than this.
        least_gain = jnp.maximum(self.ftol, eps**0.5) * info.size + exact_fit
        is_flat = jnp.all(abs(info.gradient) <= jnp.sqrt(least_gain) * jnp.sqrt(info.diagonal))
        is_level = ((fell_little & fall_is_visible) | fall_is_rounding) & is_flat & ~info.damped
        return is_level | (abs(info.gradient).max() <= self.gtol), state

    def check_fields(self) -> None:
        checks.within("ftol", self.ftol, 0)
        checks.within("gtol", self.gtol, 0)
