"""What passes between the phases of an epoch, and the choices that the phases leave open."""

from typing import NamedTuple, Protocol

from jax import Array

from jbrnn.brnn.curvature import Curvature
from jbrnn.brnn.likelihoods.base import Learner, Misfit, Noise
from jbrnn.brnn.problem import Problem
from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Architecture


class Point(NamedTuple):
    """The numbers that make a model."""

    theta: Array
    alpha: Array  # Flat, group by group.
    noise: Noise
    pull: Array  # The Occam precision that the last step added to the prior's, (m,).


class Kept(NamedTuple):
    """The best point so far, by the validation rows."""

    point: Point
    loss: Array
    epochs: Array


class Iterate(NamedTuple):
    """All that one epoch hands to the next."""

    point: Point
    kept: Kept | None
    mu: Array
    gamma: Array
    epochs: Array
    status: Array
    watch: PyTree  # The stopping rule's memory.
    tied: Array | None  # Whether the inputs, which are to have an alpha each, still share one.

    @property
    def result(self) -> Point:
        return self.point if self.kept is None else self.kept.point


class Survey(NamedTuple):
    """What is known about theta before a step is tried."""

    curvature: Curvature
    gammas: Array  # One for each alpha; NaN if H did not factorize.
    by_output: Array  # One for each beta.
    log_evidence: Array
    pull: Array
    precision: Array  # The diagonal precision that the steps work with.
    objective: Array
    descent: Array  # Minus the objective's gradient.


class Step(NamedTuple):
    theta: Array
    cuts: Array


class Trial(NamedTuple):
    """A theta that has been tried."""

    theta: Array
    cuts: Array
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

    def pull(self, occam: Array, last: Array) -> Array:
        """What the steps add to the prior's precision, given the network's Occam precision."""

    @property
    def mu_max(self) -> Array | float: ...

    @property
    def scaling(self) -> Learner:
        """Learns the units to work in, from values and row weights."""

    def draw(self, network: Architecture, key: Array, varying: Array, count: Array) -> PyTree:
        """The starting parameters."""

    def begin(
        self, problem: Problem, theta: Array, noise: Noise
    ) -> tuple[Array, Array, Array, PyTree]:
        """The first alpha, beta, mu and watch, given the likelihood's own start."""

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

    def validate(self, after: Iterate, loss: Array) -> Iterate:
        """Takes note of the loss on the validation rows, if there are any."""

    def gamma(self, last_epoch: Array, final: Array) -> Array:
        """Which gamma to report: the last update's, or that at the final weights."""
