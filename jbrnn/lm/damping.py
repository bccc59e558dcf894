"""Rules for the damping mu, which says how far to trust the quadratic model.

A step solves (H + mu D) step = -g. Its gain ratio rho is the objective's decrease over the one that
the model predicted.

    Marquardt (1963)   mu is multiplied by one fixed factor after a success, and another otherwise.
    Nielsen (1999)     After a success, mu is multiplied by max(1/3, 1 - (2 rho - 1)^3). After k
                       failures in a row, it is multiplied by 2^k.
    More (1978)        D is the largest that H's diagonal has been, which makes steps free of units.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks, numerics
from jbrnn.core.parts import TracedPart
from jbrnn.core.trees import PyTree
from jbrnn.lm.linearization import Linearization


class Trial(NamedTuple):
    """A step that has been tried. All are scalars.

    Attributes:
        mu: Its damping.
        objective: The objective before it.
        decrease: How far the objective fell. It is NaN if the step failed.
        predicted: How far the quadratic model said that it would.
        rejections: How many trials from the same point came before it.
        rounding: The least change in the objective that can be told, if the problem knows it.
    """

    mu: Array
    objective: Array
    decrease: Array
    predicted: Array
    rejections: Array
    rounding: Array | None = None


class Damping(TracedPart):
    """Adds mu times a scale to the Hessian's diagonal. A subclass gives at least `update`.

    Attributes:
        mu: Its first value. The default is twice the largest precision, and at least 1.
        mu_max: Past this, the search for a step gives up.
    """

    mu: Array | float | None = dataclasses.field(default=None, kw_only=True)
    mu_max: Array | float = dataclasses.field(default=1e25, kw_only=True)

    @abc.abstractmethod
    def update(self, trial: Trial, accepted: Array) -> Array:
        """Returns the next mu."""

    def accepts(self, trial: Trial) -> Array:
        """Returns whether the step helps, or is too small for the objective to tell."""
        return (trial.decrease > 0) | _within_rounding(trial)

    def init(self, params: Array) -> PyTree:
        """Returns the first state of `scale`, for parameters of shape (m,)."""
        return None

    def scale(self, state: PyTree, linearization: Linearization) -> tuple[Array | float, PyTree]:
        """Returns D at this point, a positive scalar or (m,), and the next state."""
        return 1.0, state

    def check_fields(self) -> None:
        if self.mu is not None:
            checks.within("mu", self.mu, 0, ends=False)
        checks.within("mu_max", self.mu_max, 0)


class Nielsen(Damping):
    """mu follows the ratio of the actual to the predicted decrease.

    It settles where most first trials succeed. Fixed factors swing about that level, and waste
    one factorization in nearly every step.
    """

    _least_mu: ClassVar[float] = 1e-12
    _least_factor: ClassVar[float] = 1 / 3

    def update(self, trial: Trial, accepted: Array) -> Array:
        ratio = jnp.clip(trial.decrease / trial.predicted, 0, 1)
        ratio = jnp.where(_within_rounding(trial), 1, ratio)
        down = jnp.maximum(self._least_factor, 1 - (2 * ratio - 1) ** 3)
        up = jnp.exp2(1 + trial.rejections.astype(ratio.dtype))
        return jnp.maximum(trial.mu * jnp.where(accepted, down, up), self._least_mu)


class Scaled(Nielsen):
    """Nielsen's rule, on H's diagonal, so that the steps do not depend on any units.

    Attributes:
        memory: The least share of its last value that an entry keeps. At 0, a parameter runs off
            once it has lost its effect. At 1, which is More's rule, it stays damped for good.
    """

    mu: Array | float | None = dataclasses.field(default=1e-3, kw_only=True)
    memory: Array | float = 0.5
    _least_mu: ClassVar[float] = 1e-30

    def init(self, params: Array) -> Array:
        return jnp.zeros_like(params)

    def scale(self, state: Array, linearization: Linearization) -> tuple[Array, Array]:
        largest = jnp.maximum(self.memory * state, linearization.diagonal())
        return numerics.positive_or_one(largest), largest

    def check_fields(self) -> None:
        super().check_fields()
        checks.within("memory", self.memory, 0, 1)


class Eager(Scaled):
    """`Scaled` from a lower mu, which falls tenfold after a step that the model predicted well.

    The slowest modes of a large sparse problem have far less curvature than H's diagonal, and do
    not move until mu has fallen below it.
    """

    mu: Array | float | None = dataclasses.field(default=1e-4, kw_only=True)
    _least_factor: ClassVar[float] = 0.1


class Marquardt(Damping):
    """An accepted step multiplies mu by `decrease`, and a rejected one by `increase`."""

    decrease: Array | float = 0.1
    increase: Array | float = 10.0

    def accepts(self, trial: Trial) -> Array:
        return trial.decrease > 0

    def update(self, trial: Trial, accepted: Array) -> Array:
        lower = jnp.maximum(trial.mu * self.decrease, 1e-20)
        return jnp.where(accepted, lower, trial.mu * self.increase)

    def check_fields(self) -> None:
        super().check_fields()
        checks.within("decrease", self.decrease, 0, 1)
        checks.within("increase", self.increase, 1, ends=False)


def rounding(objective: Array) -> Array:
    """Returns the least change in the objective that can be told from its rounding."""
    return 16 * jnp.finfo(objective.dtype).eps * abs(objective)


def _within_rounding(trial: Trial) -> Array:
    least = trial.rounding
    if least is None:
        least = rounding(trial.objective)
    return (abs(trial.predicted) <= least) & (trial.decrease >= -least)
