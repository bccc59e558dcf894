"""All that one epoch hands to the next."""

from typing import NamedTuple

from jax import Array

from jbrnn import lm
from jbrnn.core.trees import PyTree
from jbrnn.lm.loop import Log


class Hyperparameters(NamedTuple):
    """All that is learned besides the flat parameters.

    Attributes:
        alpha: The prior's, flat and group by group.
        beta: The likelihood's.
        occam: The Occam precision that the steps add to the prior's, (m,).
        latent: The scheme's state: the kernels' hyperparameters, and what the sites follow from.
    """

    alpha: Array
    beta: Array
    occam: Array
    latent: PyTree = None


class Point(NamedTuple):
    """The mean function's m weights and then any thresholds, with the hyperparameters."""

    params: Array
    hyper: Hyperparameters


class Best(NamedTuple):
    """The epoch that predicts the validation rows best."""

    point: Point
    loss: Array
    epochs: Array


class State(NamedTuple):
    """The state of a fit.

    Attributes:
        gamma: The effective number of parameters that the last epoch found.
        is_tied: Whether the entries of a group's alpha still share one value, if it has several.
        round_end: The epoch after which the latent term is next updated. It is 0 for as long as the
            kernels are learned before the network's first epoch.
        notes: What the referee keeps.
    """

    optimizer: lm.State
    hyper: Hyperparameters
    gamma: Array
    log: Log
    is_tied: Array | None = None
    best: Best | None = None
    round_end: Array | None = None
    notes: PyTree = None

    @property
    def steps(self) -> Array:
        return self.optimizer.steps

    @property
    def status(self) -> Array:
        return self.optimizer.status

    @property
    def point(self) -> Point:
        return Point(self.optimizer.params, self.hyper)

    def at(self, point: Point) -> "State":
        """Returns the state that has moved to this point."""
        optimizer = self.optimizer._replace(params=point.params)
        return self._replace(optimizer=optimizer, hyper=point.hyper)
