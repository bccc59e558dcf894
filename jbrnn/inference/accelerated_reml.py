"""The scheme for classes without a network: REML, with `anderson.py` on its last rounds."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees
from jbrnn.inference import anderson, newton
from jbrnn.inference.anderson import Iterate
from jbrnn.inference.factorized import Evaluation
from jbrnn.inference.reml import REML, REMLRound, REMLState
from jbrnn.inference.scheme import Update
from jbrnn.inference.state import Hyperparameters, Point
from jbrnn.inference.training import Training
from jbrnn.likelihoods import expectation_propagation

_NEAR = 0.05  # The rounds are near their end once a step promises less log evidence.


class AcceleratedREML(REML):
    """The scheme, for sites from expectation propagation."""

    @classmethod
    def of(cls, plain: REML) -> "AcceleratedREML":
        return cls(**vars(plain))

    def first_state(self, training: Training, params: Array, beta: Array) -> REMLState:
        state = super().first_state(training, params, beta)
        first = Iterate.of(state.values, params[training.mean.size :], state.sites)
        return state._replace(memory=anderson.Memory.empty(first))

    def may_have_ended(self, state: REMLState) -> Array:
        return state.memory.has_arrived

    def factorize(self, training: Training, hyper: Hyperparameters) -> REMLRound:
        return _AcceleratedRound(**vars(super().factorize(training, hyper)))


@dataclasses.dataclass(frozen=True)
class _AcceleratedRound(REMLRound):
    """A round whose update goes on to where the last few lead."""

    def update(
        self, evaluation: Evaluation, point: Point, *, is_early: Array, is_last: Array
    ) -> Update:
        update = super().update(evaluation, point, is_early=is_early, is_last=is_last)
        m = self.training.mean.size
        weights = self.training.rows.weights
        old = point.hyper.latent
        params, hyper = update.point
        new = hyper.latent
        image = Iterate.of(new.values, params[m:], new.sites)
        is_near = (abs(new.step.predicted) < _NEAR) & (
            old.rounds > self.scheme.rounds_for_sites + 1
        )
        cavity = evaluation.left_out(weights)
        before = Iterate.of(old.values, point.params[m:], old.sites)
        information = jnp.diagonal(evaluation.score.information)[: len(new.values)]
        change, memory = anderson.extrapolation(
            old.memory.with_round(before, image, is_near), image, evaluation.leverages, information
        )
        has_settled = update.has_settled & (memory.distance**2 < self.scheme.least_gain)
        has_settled &= memory.has_arrived
        # Where the quadrature is rough, the rounds have many fixed points to jump among.
        is_smooth = expectation_propagation.is_resolved(cavity, evaluation.leverages)
        change = jax.tree.map(lambda part: jnp.where(is_smooth & ~has_settled, part, 0), change)
        sites = expectation_propagation.moved_sites(
            new.sites, change.log_precisions, change.targets, cavity, weights
        )
        # The damping learns nothing from a step that was not taken as it was.
        step = trees.where(is_near, newton.Step.none(new.step.change, new.step.mu), new.step)
        step = step._replace(effective=new.step.effective)
        new = new._replace(values=new.values + change.values, sites=sites, step=step, memory=memory)
        params = params.at[m:].add(change.thresholds)
        return Update(Point(params, hyper._replace(latent=new)), has_settled)
