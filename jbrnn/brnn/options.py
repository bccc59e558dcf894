"""The user's options, and the default recipe that they adjust."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn.likelihoods.base import Learner, Noise
from jbrnn.brnn.problem import Problem
from jbrnn.brnn.recipe import Iterate, Kept, Search, Survey, Trial
from jbrnn.core import checks, scaling, trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.networks.network import Architecture

# A fit to noiseless data can creep on for ever. Below this RMSE, as a share of y's standard
# deviation, it no longer counts as making progress.
_EXACT = 1e-4


@pytree
class Options:
    """When to stop, and how to start. `epochs` and `mixed_precision` are compiled in.

    Attributes:
        epochs: The most epochs to run.
        tolerance: The rise in log evidence, per row, that counts as progress. A rise of t per
            row is what lowering the error by a fraction t gives.
        patience: The fit has converged after this many epochs without progress. With validation
            rows, it also stops once their loss has not fallen for as long.
        warmup: For this many epochs alpha and beta stay as they started, so that the network
            finds the signal before the prior can close in on it.
        occam: The strength, from 0 to 1, of the term that holds the built-in network's output
            weights to the scale that the evidence favours. With 0 the steps minimise F alone.
        hold: Keeps alpha, beta and that term as they started, so that only the weights move.
            Progress is then any fall of the objective, so the fit ends at its minimum.
        mixed_precision: The primal form's epochs take J'J in float32, and on a GPU from TF32
            products. The gradient, the test of each step and the final posterior keep the fit's
            own precision. It is faster on many rows, but like float32 it can stop sooner.
    """

    epochs: int = static(default=1000)
    tolerance: float | Array = 1e-3
    patience: int | Array = 20
    warmup: int | Array = 5
    occam: float | Array = 1.0
    hold: bool | Array = False
    mixed_precision: bool = static(default=False)


class Watch(NamedTuple):
    level: Array  # The log evidence when it last made progress.
    idle: Array  # Epochs since then.


@pytree
class Default:
    """The recipe behind `jbrnn.fit`."""

    tolerance: Array
    patience: Array
    warmup: Array
    occam: Array
    hold: Array

    @classmethod
    def of(cls, options: Options, dtype: np.dtype) -> "Default":
        """Checks the options and places them on the device."""
        if not isinstance(options, Options):
            raise ValueError(f"options must be a jbrnn.Options, not {options!r}.")
        checks.within("tolerance", options.tolerance, 0)
        checks.within("patience", options.patience, 1)
        checks.within("warmup", options.warmup, 0)
        checks.within("occam", options.occam, 0, 1)
        checks.within("hold", options.hold, 0, 1)
        checks.switch("mixed_precision", options.mixed_precision)
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: checks.place(getattr(options, name), dtype) for name in names})

    def pull(self, occam: Array, last: Array) -> Array:
        return jnp.where(self.hold > 0, last, self.occam * occam)

    @property
    def mu_max(self) -> float:
        return 1e25

    @property
    def scaling(self) -> Learner:
        return scaling.standard

    def draw(self, network: Architecture, key: Array, varying: Array, count: Array) -> PyTree:
        return network.init(key, varying)

    def begin(
        self, problem: Problem, theta: Array, noise: Noise
    ) -> tuple[Array, Array, Array, Watch]:
        """Priors twice as wide as the starting weights."""
        prior, one = problem.spec.prior, jnp.ones((), theta.dtype)
        drawn, size = (prior.pooled(prior.totals(a)) for a in (abs(jnp.sign(theta)), theta**2))
        alpha = jnp.where(size > 0, drawn / (8 * size), 0.5)
        return alpha, noise.beta, jnp.maximum(4 * alpha.max(), 1), Watch(-jnp.inf * one, 0 * one)

    def judge(self, survey: Survey, search: Search, trial: Trial) -> tuple[Array, Array]:
        """Nielsen's rule: mu follows how well the quadratic model foresaw the fall.

        It settles where most first trials succeed. Fixed factors swing about that level, and
        waste one factorization in every epoch.
        """
        fall = survey.objective - trial.objective
        rounding = 16 * jnp.finfo(fall.dtype).eps * survey.objective
        too_small_to_judge = (abs(trial.promised) <= rounding) & (fall >= -rounding)
        ratio = jnp.where(too_small_to_judge, 1, jnp.clip(fall / trial.promised, 0, 1))
        accepted = (fall > 0) | too_small_to_judge
        eased = jnp.maximum(1 / 3, 1 - (2 * ratio - 1) ** 3)
        raised = jnp.exp2(1 + search.trials.astype(fall.dtype))
        return accepted, jnp.maximum(search.mu * jnp.where(accepted, eased, raised), 1e-12)

    def stop(
        self, problem: Problem, now: Iterate, survey: Survey, search: Search
    ) -> tuple[Array, Watch]:
        level, idle = now.watch
        merit = jnp.where(self.hold > 0, -survey.objective, survey.log_evidence)
        rounding = 16 * jnp.finfo(merit.dtype).eps * survey.objective
        progress = merit > level + jnp.where(
            self.hold > 0, rounding, self.tolerance * problem.count
        )
        progress &= search.best.misfit.error.max() > _EXACT**2 * problem.count
        progress |= now.epochs.astype(idle.dtype) <= self.warmup
        converged = ~progress & (idle + 1 >= self.patience)
        idle = jnp.where(progress | converged, 0, idle + 1)
        return converged, Watch(jnp.where(progress, merit, level), idle)

    def temper(
        self, now: Iterate, alpha: Array, beta: Array, converged: Array
    ) -> tuple[Array, Array]:
        """Keeps them finite. The last epoch keeps those that its weights were fitted under."""
        held = converged | (self.hold > 0) | (now.epochs.astype(beta.dtype) < self.warmup)
        least_noise = max(float(jnp.finfo(beta.dtype).eps), 1e-12)  # As a share of y's variance.
        alpha, beta = jnp.clip(alpha, 1e-8, 1e12), jnp.minimum(beta, 1 / (2 * least_noise))
        return jnp.where(held, now.point.alpha, alpha), jnp.where(held, now.point.noise.beta, beta)

    def validate(self, after: Iterate, loss: Array) -> Iterate:
        """Keeps the best epoch after the warm-up, before which the noise level is a guess."""
        assert after.kept is not None
        early = after.epochs.astype(loss.dtype) <= self.warmup + 1
        latest = Kept(after.point, loss, after.epochs)
        kept = trees.where(early | (loss < after.kept.loss), latest, after.kept)
        spent = (after.epochs - kept.epochs).astype(loss.dtype) >= self.patience
        stops = spent & (after.status == Status.RUNNING)
        return after._replace(
            kept=kept, status=jnp.where(stops, Status.EARLY_STOP.value, after.status)
        )

    def gamma(self, last_epoch: Array, final: Array) -> Array:
        return final
