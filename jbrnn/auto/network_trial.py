"""Whether the automatic model keeps its network.

The kernels are learned alone first. The network stays only if it then raises the log-likelihood of
the rows, each left out in turn. That judges it better than the evidence, which counts only one of
the many equivalent orders of its neurons.

A compiled program's result has one structure either way. So a network that loses is pruned, as in
automatic relevance determination: its weights are 0, and its alphas are at their upper bound.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbrnn.auto.counting import Counting
from jbrnn.core import trees
from jbrnn.inference.factorized import Evaluation
from jbrnn.inference.loop import Referee
from jbrnn.inference.mackay import LARGEST_ALPHA
from jbrnn.inference.reml import REMLState
from jbrnn.inference.scheme import Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.likelihoods.noise import Noise

_MARGIN = 3.0  # The log-likelihood that a network must add, which is odds of 20 to 1.
_PER_WEIGHT = 20.0  # More for each weight per row, since its linearization has seen all rows.


class Baseline(NamedTuple):
    """The fit of the kernels alone: the scheme's state, its score, and the likelihood's part."""

    latent: REMLState
    score: Array
    beta: Array
    thresholds: Array


class Notes(NamedTuple):
    """The last round's score, and the baseline."""

    score: Array
    baseline: Baseline


class NetworkTrial(Referee):
    """The referee."""

    counting: Counting

    def first_notes(self, training: Training, point: Point) -> Notes:
        score = jnp.zeros_like(training.count)
        return Notes(score, Baseline(point.hyper.latent, score, *training.noise_at(point)))

    def next_notes(
        self,
        notes: Notes,
        training: Training,
        point: Point,
        evaluation: Evaluation,
        update: Update,
        is_early: Array,
    ) -> Notes:
        score = self._score(training, evaluation, training.noise_at(point))
        latest = Baseline(update.point.hyper.latent, score, *training.noise_at(update.point))
        return Notes(score, trees.where(is_early, latest, notes.baseline))

    def final_point(self, notes: Notes, training: Training, point: Point) -> Point:
        baseline = notes.baseline
        zeros = jnp.zeros_like(point.hyper.occam)
        alpha = training.with_flat_priors(jnp.full_like(point.hyper.alpha, LARGEST_ALPHA))
        hyper = Hyperparameters(alpha, baseline.beta, zeros, baseline.latent)
        pruned = Point(jnp.concatenate([zeros, baseline.thresholds]), hyper)
        margin = _MARGIN + _PER_WEIGHT * training.mean.size / training.count
        is_kept = (notes.score > baseline.score + margin) | training.is_held
        return trees.where(is_kept, point, pruned)

    def _score(self, training: Training, evaluation: Evaluation, noise: Noise) -> Array:
        """Returns the rows' log-likelihood when left out, or for lack of that the evidence."""
        data = training.rows
        left_out = evaluation.left_out(self.counting.observations(data.weights))
        score = training.likelihood.log_predictive(left_out, data, noise)
        if score is None:
            return evaluation.solved.log_evidence
        return score
