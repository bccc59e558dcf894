"""The evidence, MacKay's updates towards its maximum, and stopping once it has levelled off."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn import lm
from jbrnn.brnn.problem import Hyperparameters, Problem
from jbrnn.core import checks
from jbrnn.core.parts import TracedPart
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree
from jbrnn.lm.damping import rounding
from jbrnn.networks.network import Architecture
from jbrnn.priors.base import Broad

# A fit to noiseless data can creep on for ever. Below this RMSE, as a share of y's standard
# deviation, it no longer counts as making progress.
_EXACT = 1e-4


class Estimates(NamedTuple):
    """What the posterior says of a point. A stopping rule gets it as `info.aux`."""

    log_evidence: Array  # Of y in scaled units.
    gamma: Array
    n: Array  # The rows' total weight.
    variance: Array  # y's, in scaled units.
    warmup: Array | bool = False  # Whether alpha and beta have yet to move.


def laplace(
    problem: Problem, params: Array, alpha: Array
) -> tuple[lm.Linearization, lm.Inverse, Estimates]:
    """Laplace's approximation at these parameters. Without a prior the evidence is Schwarz's."""
    solver, partition, m = problem.method.solver, problem.partition, problem.unravel.size
    linearization, precision = solver.linearize(problem, params), partition.precision(alpha)
    inverse = solver.invert(linearization, None if partition.improper else precision)
    checks.shaped("The solver's effective", inverse.effective, (m,))
    log_det = len(params) * jnp.log(problem.count) if partition.improper else inverse.log_det
    objective = problem.whole(linearization.loss) + precision @ params[:m] ** 2 / 2
    normalizer, variance = problem.log_normalizer(alpha), problem.spread.scale**2
    gamma = inverse.effective.sum() + problem.other_gamma
    estimates = Estimates(normalizer - objective - log_det / 2, gamma, problem.count, variance)
    return linearization, inverse, estimates


def gamma_by_beta(problem: Problem, inverse: lm.Inverse) -> Array:
    even = inverse.effective.sum() / problem.noise.beta.size
    return even if inverse.by_output is None else inverse.by_output


class MacKay(TracedPart):
    """Where the weights, alpha and beta start, and how the last two move. See `Options`."""

    warmup: Array | float = 0.0
    occam: Array | float = 0.0
    hold: Array | float = 0.0
    patience: Array | float = 0.0  # For validation rows.
    reports_last_epoch: ClassVar[bool] = False  # Its gamma, and not that of the final weights.

    def draw(self, network: Architecture, key: Array, varying: Array, count: Array) -> PyTree:
        return network.init(key, varying)

    def first(self, problem: Problem, params: Array) -> tuple[Array, Array]:
        """Priors twice as wide as the starting weights, and noise of half y's variance or less."""
        partition, variance = problem.partition, problem.spread.scale**2
        each = abs(jnp.sign(params)), params**2
        drawn, size = (partition.pooled(partition.totals(a)) for a in each)
        beta = problem.noise.beta / jnp.where((variance > 0) & (variance < 1), variance, 1)
        return jnp.where(size > 0, drawn / (8 * size), 0.5), beta

    def occam_precision(self, problem: Problem, params: Array, gamma: Array, old: Array) -> Array:
        """From each weight's share of gamma."""
        if problem.partition.improper:
            return old
        new, _ = ravel_pytree(problem.config.network.occam(*map(problem.unravel, (params, gamma))))
        return jnp.where(self.hold, old, self.occam * jnp.where(jnp.isfinite(new), new, 0))

    def update(
        self,
        problem: Problem,
        old: Hyperparameters,
        inverse: lm.Inverse,
        state: lm.State,
        info: lm.Info,
        tied: Array | None,
    ) -> Hyperparameters:
        """The prior's update of alpha and the likelihood's of beta, after a step.

        Where a value is not a positive number, as when H did not factorize, the old one stays.
        """
        partition, likelihood = problem.partition, problem.config.likelihood
        sums = [partition.totals(a) for a in (inverse.effective, state.params**2)]
        if tied is not None:
            sums = [jnp.where(tied, partition.pooled(a), a) for a in sums]
        alpha, beta = partition.update(old.alpha, *sums), old.beta
        if problem.moves_beta:
            gamma = gamma_by_beta(problem, inverse)
            beta = likelihood._next_beta(beta, info.loss.aux, gamma, problem.observations)
        moves, safe_alpha, safe_beta = self.safeguard(problem, state, alpha, beta)
        safe_alpha = old.alpha if isinstance(partition.prior, Broad) else safe_alpha
        safe_beta = safe_beta if problem.moves_beta else old.beta
        alpha = jnp.where(moves & (alpha > 0) & jnp.isfinite(alpha), safe_alpha, old.alpha)
        beta = jnp.where(moves & (beta > 0) & jnp.isfinite(beta), safe_beta, old.beta)
        return old._replace(alpha=alpha, beta=beta)

    def safeguard(
        self, problem: Problem, state: lm.State, alpha: Array, beta: Array
    ) -> tuple[Array | bool, Array, Array]:
        """Whether they may move, and their values within bounds.

        The last epoch keeps those that its weights were fitted under.
        """
        warm = (state.steps - 1).astype(beta.dtype) >= self.warmup
        moves = warm & (self.hold == 0) & (state.status != Status.CONVERGED)
        bounds = (1e-8, 1e12) if problem.config.standardize else (1e-24, 1e24)
        variance = jnp.where(problem.spread.scale > 0, problem.spread.scale**2, 1)
        least_noise = max(float(jnp.finfo(beta.dtype).eps), 1e-12) * variance
        return moves, jnp.clip(alpha, *bounds), jnp.minimum(beta, 1 / (2 * least_noise))


class Plateau(lm.Stopping):
    """Stops after `patience` epochs in which the log evidence, or if held F, makes no progress."""

    tolerance: Array | float
    patience: Array | float
    warmup: Array | float
    hold: Array | float

    def init(self, params: Array) -> tuple[Array, Array]:
        """The score when it last made progress, and the epochs since then."""
        return jnp.full((), -jnp.inf, params.dtype), jnp.zeros((), params.dtype)

    def should_stop(self, state: PyTree, info: lm.Info) -> tuple[Array, PyTree]:
        (best, idle), (log_evidence, _, count, variance, _) = state, info.aux
        score = jnp.where(self.hold, -info.previous, log_evidence)
        least = jnp.where(self.hold, rounding(info.previous), self.tolerance * count)
        errors, exact = info.loss.aux.squared / count, _EXACT**2 * variance
        progress = (score > best + least) & jnp.any(errors > exact)
        progress |= info.steps.astype(idle.dtype) <= self.warmup
        converged = ~progress & (idle + 1 >= self.patience)
        # Without a prior's term, an exact fit's F is all rounding, and no step can lower it.
        converged |= ~info.accepted & jnp.all(errors <= jnp.where(exact > 0, exact, _EXACT**2))
        idle = jnp.where(progress | converged, 0, idle + 1)
        return converged, (jnp.where(progress, score, best), idle)
