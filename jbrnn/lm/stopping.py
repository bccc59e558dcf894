"""When a minimisation has converged."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks
from jbrnn.core.parts import TracedPart
from jbrnn.core.trees import PyTree
from jbrnn.lm.problem import Loss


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
        """The first state, for parameters of shape (m,)."""
        return None

    @abc.abstractmethod
    def should_stop(self, state: PyTree, info: Info) -> tuple[Array, PyTree]:
        """Whether this step is the last, and the next state."""


class Tolerance(Stopping):
    """Stops once the objective falls by at most `ftol` of itself, or the gradient is within `gtol`.

    The default `ftol` is the dtype's rounding. A fall that is small only because the damping is
    large does not count.
    """

    ftol: Array | float = 0.0
    gtol: Array | float = 0.0

    def should_stop(self, state: None, info: Info) -> tuple[Array, None]:
        eps, size = jnp.finfo(info.objective.dtype).eps, info.size
        exact = 256 * eps**2 * info.diagonal @ info.params**2  # What rounding leaves of a fit.
        level = info.previous - info.objective <= jnp.maximum(self.ftol, eps) * size
        level &= abs(info.previous) <= 64 * size  # Or the rest of it would hide any fall.
        level |= abs(info.gradient @ info.step) <= 16 * eps * size + exact  # Any fall is rounding.
        # What an undamped step along one parameter could gain.
        least = jnp.maximum(self.ftol, eps**0.5) * size + exact
        level &= jnp.all(abs(info.gradient) <= jnp.sqrt(least) * jnp.sqrt(info.diagonal))
        return (level & ~info.damped) | (abs(info.gradient).max() <= self.gtol), state

    def _check(self) -> None:
        checks.within("ftol", self.ftol, 0)
        checks.within("gtol", self.gtol, 0)
