"""What passes between the phases of an epoch, and the choices that the phases leave open."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax import Array

from jbrnn.brnn.curvature import Curvature
from jbrnn.brnn.likelihoods import Misfit
from jbrnn.brnn.problem import Problem
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Architecture


class Iterate(NamedTuple):
    """All that one epoch hands to the next."""

    theta: Array
    alpha: Array  # One for each prior group.
    beta: Array
    mu: Array
    gamma: Array
    epochs: Array
    status: Array
    watch: PyTree  # The stopping rule's memory.


class Survey(NamedTuple):
    """What is known about theta before a step is tried."""

    curvature: Curvature
    gammas: Array  # One for each prior group; NaN if H did not factorize.
    log_evidence: Array
    precision: Array  # The diagonal precision that the steps work with.
    objective: Array
    descent: Array  # Minus the objective's gradient.


class Trial(NamedTuple):
    """A theta that has been tried."""

    theta: Array
    misfit: Misfit
    objective: Array
    promised: Array  # How far the quadratic model said that the objective would fall.


class Search(NamedTuple):
    """The search for a step that lowers the objective."""

    best: Trial  # The accepted trial, and until there is one, where the epoch started.
    accepted: Array
    mu: Array
    trials: Array


class Recipe(Protocol):
    """How to start, damp, update and stop. It is a pytree, so its numbers are traced."""

    @property
    def occam(self) -> Array | float:
        """How much of the network's Occam precision the steps add to the prior's."""

    @property
    def mu_max(self) -> Array | float: ...

    @property
    def scaling(self) -> Callable[[Array, Array], Scaling]:
        """Learns the units to work in, from values and row weights."""

    def draw(self, network: Architecture, key: Array, varying: Array, count: Array) -> PyTree:
        """The starting parameters."""

    def begin(self, problem: Problem, theta: Array) -> tuple[Array, Array, Array, PyTree]:
        """The first alpha, beta, mu and watch."""

    def judge(self, survey: Survey, search: Search, trial: Trial) -> tuple[Array, Array]:
        """Whether to accept a trial, and the next mu."""

    def stop(
        self, problem: Problem, now: Iterate, survey: Survey, search: Search
    ) -> tuple[Array, PyTree]:
        """Whether the fit has converged with this epoch, and the next watch."""

    def temper(
        self, now: Iterate, alpha: Array, beta: Array, converged: Array
    ) -> tuple[Array, Array]:
        """The next alpha and beta, given those that the evidence update asks for."""

    def gamma(self, last_epoch: Array, final: Array) -> Array:
        """Which gamma to report: the last update's, or that at the final weights."""
