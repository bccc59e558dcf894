"""The default stopping rule: the evidence has levelled off."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jbrnn import lm
from jbrnn.core.trees import PyTree
from jbrnn.lm.damping import rounding

# A fit to noiseless data can creep on for ever. Below this RMSE, as a fraction of y's standard
# deviation, it no longer counts as making progress.
_EXACT = 1e-4
_USUAL_TOLERANCE = 1e-3


class Plateau(lm.Stopping):
    """Stops after `patience` epochs in which the log evidence, or if held F, makes no progress."""

    tolerance: Array | float
    patience: Array | float
    warmup: Array | float
    hold: Array | float

    def init(self, params: Array) -> tuple[Array, Array]:
        """Returns the score when it last made progress, and the epochs since then."""
        return jnp.full((), -jnp.inf, params.dtype), jnp.zeros((), params.dtype)

    def should_stop(self, state: PyTree, info: lm.Info) -> tuple[Array, PyTree]:
        best, idle_epochs = state
        estimates = info.aux
        score = jnp.where(self.hold, -info.previous, estimates.log_evidence)
        least_rise = jnp.where(self.hold, rounding(info.previous), self.tolerance * estimates.n)
        mean_squares = info.loss.aux.squared / estimates.n
        exact = _EXACT**2 * estimates.variance
        has_progressed = (score > best + least_rise) & jnp.any(mean_squares > exact)
        has_progressed |= info.steps.astype(score.dtype) <= self.warmup
        has_converged = ~has_progressed & (idle_epochs + 1 >= self.patience)
        # Without a prior's term, an exact fit's F is all rounding, and no step can lower it.
        is_exact = jnp.all(mean_squares <= jnp.where(exact > 0, exact, _EXACT**2))
        has_converged |= ~info.accepted & is_exact
        idle_epochs = jnp.where(has_progressed | has_converged, 0, idle_epochs + 1)
        return has_converged, (jnp.where(has_progressed, score, best), idle_epochs)


def tolerance_of(stopping: lm.Stopping) -> Array | float:
    """Returns the rise in log evidence, per row, that counts as progress beside this rule."""
    if isinstance(stopping, Plateau):
        return stopping.tolerance
    return _USUAL_TOLERANCE


class _Never(lm.Stopping):
    """The rule for a fit that ends only when its hyperparameters have settled."""

    def should_stop(self, state: None, info: lm.Info) -> tuple[Array, None]:
        return jnp.zeros((), bool), state


def until_settled(dtype: DTypeLike) -> lm.Method:
    """Returns the method for a linear mean beside kernels, which decide when the fit ends."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype), lm.Method(lm.Primal(), stopping=_Never())
    )
