"""The interface of a policy, which decides what the engine leaves open.

A policy says how the rows count, which units y has and where the hyperparameters start. It may end
the fit at an earlier point, and it may calibrate the result. This one takes the user's word.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import lm
from jbrnn.auto.counting import Counting
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Units
from jbrnn.inference.hyperpriors import Hyperprior
from jbrnn.inference.log_variances import Limits
from jbrnn.inference.loop import Referee
from jbrnn.inference.scheme import Conclusion, Scheme
from jbrnn.inference.training import Training
from jbrnn.kernels.terms import Terms
from jbrnn.latent.levels import Levels
from jbrnn.likelihoods.base import Likelihood
from jbrnn.posterior.calibration import Calibration


class Sizes(NamedTuple):
    """The default sizes, which keep a fit to some seconds on a CPU.

    Attributes:
        exact: The most distinct rows of an exact kernel.
        sample: How many rows the kernels are learned on beyond that.
        inducing: How many inducing rows there then are.
    """

    exact: int
    sample: int
    inducing: int


class Calibrated(NamedTuple):
    """A model's calibration, if it has one, and the beta to predict with."""

    calibration: Calibration | None
    beta: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Policy:
    """The policy for a model that the user has specified."""

    # Whether only the ratios of the rows' weights matter.
    has_relative_weights: ClassVar[bool] = False

    @property
    def estimates_variances(self) -> bool:
        """Whether the variances are REML's estimates, and not only a means to predictions."""
        return True

    @property
    def hyperprior(self) -> Hyperprior:
        return Hyperprior()

    def sizes(self, unit: int, terms: Terms, likelihood: Likelihood) -> Sizes:
        """Returns the default sizes, as multiples of a number of rows."""
        return Sizes(10 * unit, 4 * unit, 4 * unit)

    def levels(self, terms: Terms) -> Levels:
        """Returns the terms whose levels each get an inducing row."""
        return Levels()

    def stopping(self, rule: lm.Stopping, likelihood: Likelihood) -> lm.Stopping:
        """Returns the stopping rule to use in place of this one."""
        return rule

    def counting(self, raw: Rows, sample_size: int, likelihood: Likelihood) -> Counting | None:
        """Returns how the rows count, unless their weights say it."""
        return None

    def held_out(self, weights: Array) -> Array:
        """Returns which rows of a large table play no part in learning its kernels, (n,)."""
        return jnp.zeros_like(weights, bool)

    def y_scaling(
        self,
        usual: Units,
        terms: Terms,
        x_scaling: Units,
        raw: Rows,
        validation: Rows | None,
        sample_size: int,
    ) -> Units:
        """Returns the units of a y with normal noise, where nothing else ties it to its own.

        Args:
            terms: They have the warp of `x_scaling`.
        """
        return usual

    def first_variances(
        self, likelihood: Likelihood, terms: Terms, data: Rows, variance: Array
    ) -> tuple[Array, list[Array]]:
        """Returns the noise's variance and each term's, from the one that they share, (c,)."""
        count = len(terms.kernels)
        if terms.learns_fields:
            return 0.1 * variance, [variance / count] * count
        return variance / 2, [variance / count / 2] * count

    def limits(self, terms: Terms, data: Rows) -> Limits:
        """Returns the bounds on the variances."""
        return Limits()

    def first_weights(self, drawn: PyTree, scheme: Scheme) -> PyTree:
        """Returns the mean function's first parameters, from those that were drawn."""
        return drawn

    def referee(self, training: Training, counting: Counting | None) -> Referee:
        """Returns the referee for a fit whose kernels are first learned without the network."""
        return Referee()

    def calibrated(
        self, training: Training, conclusion: Conclusion, counting: Counting | None
    ) -> Calibrated:
        """Returns the calibration of a finished fit."""
        return Calibrated(None, conclusion.point.hyper.beta)
