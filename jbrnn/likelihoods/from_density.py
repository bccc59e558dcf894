"""The standard deviation and the distribution function of a likelihood that gives only a density.

Which method is right depends on the density, so that is tried out once, at a few fixed outputs.

    std   The Cramer-Rao bound, where y less its mean is linear in the score, as in an exponential
          family. The bound is then attained, even if the density lacks its constant.
    cdf   A normal's, where the log density is quadratic in y.
    both  Otherwise from a `tabulation.Table`, on the first support where the density adds up to 1.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
from jax.tree_util import Partial

from jbrnn.likelihoods import tabulation
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.tabulation import Support, Table

_TRIALS = 6
_DISTANCES = np.array([-6, -3, -1, -0.4, 0.3, 1, 3, 6])  # Of the targets that are tried.
_ROUNDING = 1e-6
_MASS_IN_TRIALS = 2e-3  # How far from 1 the probabilities may add up.
_MASS_IN_USE = 2e-2
_VARIANCE_AT_THE_ENDS = 2e-3


class Density(Protocol):
    """What is needed of a likelihood. Each method takes one row."""

    learns_beta: ClassVar[bool]

    def __hash__(self) -> int: ...

    def outputs(self, columns: int) -> int: ...

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array: ...

    def total_log_prob(self, y: Array, f: Array, noise: Noise) -> Array: ...

    def mean_vector(self, f: Array, noise: Noise) -> Array: ...

    def std(self, f: Array, noise: Noise) -> Array: ...

    def least_std(self, f: Array, noise: Noise) -> Array: ...

    def regression_on_score(self, f: Array, noise: Noise) -> Array: ...


class _Tabulated(NamedTuple):
    """The support on which a density adds up to 1, and whether its tables hold all its variance."""

    support: Support
    has_variance: bool


def has_std(density: Density, columns: int) -> bool:
    """Returns whether `std` can be computed, for a y of so many columns."""
    if _attains_bound(density, columns):
        return True
    tabulated = _tabulated(density, columns)
    return tabulated is not None and tabulated.has_variance


def require_std(density: Density, columns: int) -> None:
    """Refuses a density whose standard deviation cannot be computed."""
    if has_std(density, columns):
        return
    if _tabulated(density, columns) is None:
        raise _refusal(density, "standard deviation", "std(self, f, noise)")
    raise ValueError(
        f"{density} has tails too long to give y's standard deviation. Give it the method "
        "std(self, f, noise), which may return infinity."
    )


def std(density: Density, f: Array, noise: Noise) -> Array:
    """Returns y's standard deviation, (c,). It is NaN where the bins miss the density."""
    mean = density.mean_vector(f, noise)
    require_std(density, len(mean))
    if _attains_bound(density, len(mean)):
        return density.least_std(f, noise)
    tabulated = _tabulated(density, len(mean))
    assert tabulated is not None
    table = _table(density, tabulated.support, f, noise)
    return jnp.where(table.adds_up(_MASS_IN_USE), table.std(mean), jnp.nan)


def tails(density: Density, f: Array, noise: Noise) -> Partial:
    """Returns the function of y and a side, as `Likelihood.tails` does."""
    mean = density.mean_vector(f, noise)
    if _is_normal(density, len(mean)):
        return Partial(_normal_tail, mean, density.std(f, noise))
    tabulated = _tabulated(density, len(mean))
    if tabulated is None:
        raise _refusal(density, "intervals", "cdf(self, y, f, noise)")
    table = _table(density, tabulated.support, f, noise)
    cumulative = jnp.where(table.adds_up(_MASS_IN_USE)[None], table.cumulative(), jnp.nan)
    return Partial(functools.partial(_tabulated_tail, tabulated.support), table.edges, cumulative)


def _normal_tail(mean: Array, std: Array, y: Array, side: int) -> Array:
    return special.ndtr(side * (mean - y) / std)


def _tabulated_tail(
    support: Support, edges: Array, cumulative: Array, y: Array, side: int
) -> Array:
    below = jax.vmap(jnp.interp, (0, 1, 1))(support.position(y), edges, cumulative)
    if side > 0:
        return 1 - below
    return below


def _table(density: Density, support: Support, f: Array, noise: Noise) -> Table:
    def log_density(y: Array) -> Array:
        return jnp.atleast_1d(density.log_prob(y, f, noise))

    return Table.of(support, log_density, density.mean_vector(f, noise))


def _refusal(density: Density, wanted: str, method: str) -> ValueError:
    return ValueError(
        f"y's {wanted} cannot be computed from {density}.log_prob. That takes a density for each "
        "column, which adds up to 1 over all numbers, the positive ones, those from 0 to 1, or "
        f"the counts. Include any constant that it lacks, or give {density} the method {method}."
    )


@functools.lru_cache(maxsize=64)
def _attains_bound(density: Density, columns: int) -> bool:
    """Returns whether y less its mean is the same linear function of the score for every y."""

    def trial(f: Array, noise: Noise) -> tuple[Array, Array]:
        mean = density.mean_vector(f, noise)
        coefficients = density.regression_on_score(f, noise)

        def at(y: Array) -> tuple[Array, Array]:
            log_prob, score = jax.value_and_grad(density.total_log_prob, 1)(y, f, noise)
            is_linear = abs(coefficients @ score - (y - mean)) <= _ROUNDING * abs(y - mean).max()
            return jnp.isfinite(log_prob) & ~jnp.allclose(y, mean, _ROUNDING, 0), is_linear.all()

        near = _targets_about(mean, density.least_std(f, noise))
        return jax.vmap(at)(jnp.vstack([near, near.round(), jnp.zeros_like(mean)]))

    is_possible, is_linear = _tried_out(trial, density, columns)
    return bool(is_possible.any() and is_linear[is_possible].all())


@functools.lru_cache(maxsize=64)
def _is_normal(density: Density, columns: int) -> bool:
    """Returns whether the log density falls from the mean as a quadratic form does."""

    def trial(f: Array, noise: Noise) -> tuple[Array, Array]:
        mean = density.mean_vector(f, noise)
        peak = density.total_log_prob(mean, f, noise)
        precision = -jax.hessian(density.total_log_prob)(mean, f, noise)

        def is_quadratic_at(y: Array) -> Array:
            fall = (y - mean) @ precision @ (y - mean) / 2
            return abs(peak - density.total_log_prob(y, f, noise) - fall) < _ROUNDING * fall

        near = _targets_about(mean, jnp.diagonal(precision) ** -0.5)
        return jnp.isfinite(peak), jax.vmap(is_quadratic_at)(near).all()

    is_possible, is_quadratic = _tried_out(trial, density, columns)
    return bool(is_possible.any() and is_quadratic[is_possible].all())


@functools.lru_cache(maxsize=64)
def _tabulated(density: Density, columns: int) -> _Tabulated | None:
    """Returns None if the density is one for all columns, or adds up to 1 on no support."""

    def log_probs(f: Array, noise: Noise) -> Array:
        mean = density.mean_vector(f, noise)
        targets = jnp.stack([mean, mean.round(), 0 * mean - 0.5, 0 * mean + 1.5])
        return jax.vmap(density.log_prob, (0, None, None))(targets, f, noise).reshape(4, -1)

    is_finite = np.isfinite(_tried_out(log_probs, density, columns))
    is_possible = is_finite[:, :2].all(axis=2).any(axis=1)
    if is_finite.shape[2] != columns or not is_possible.any():
        return None
    for support in _supports(below_0=is_finite[:, 2].any(), above_1=is_finite[:, 3].any()):
        trial = functools.partial(_try_support, density, support)
        adds_up, at_the_ends = _tried_out(trial, density, columns)
        if adds_up[is_possible].all():
            has_variance = np.all(at_the_ends[is_possible] < _VARIANCE_AT_THE_ENDS)
            return _Tabulated(support, bool(has_variance))
    return None


def _supports(*, below_0: np.bool_, above_1: np.bool_) -> list[Support]:
    """Returns the supports to try, for a formula that has values below 0 or above 1, or not.

    Several may hold nearly all of its mass, so the one in which it has values comes first.
    """
    continuous = [tabulation.Fractions(), tabulation.Positives(), tabulation.Reals()]
    if below_0:
        continuous.reverse()
    elif above_1:
        continuous.append(continuous.pop(0))
    return [*continuous, tabulation.WholeNumbers(), tabulation.WholeNumbers(largest=1)]


def _try_support(density: Density, support: Support, f: Array, noise: Noise) -> tuple[Array, Array]:
    table = _table(density, support, f, noise)
    return table.adds_up(_MASS_IN_TRIALS), table.variance_at_the_ends(density.mean_vector(f, noise))


def _targets_about(mean: Array, scale: Array) -> Array:
    """Returns some y, (k, c), at distances that differ from column to column."""
    distances = np.column_stack([np.roll(_DISTANCES, 3 * j) for j in range(len(mean))])
    return mean[None] + scale[None] * distances


def _tried_out(trial: Callable[[Array, Noise], Any], density: Density, columns: int) -> Any:
    """Returns the trial's results at some fixed outputs, as NumPy arrays with a leading axis.

    The caller may be tracing a program, in any precision. A new thread is free of all that.
    """
    outputs = 1.5 * np.sin(np.arange(1, _TRIALS * density.outputs(columns) + 1))
    betas = np.linspace(2.5, 5.5, _TRIALS) if density.learns_beta else np.ones(_TRIALS)

    def at(f: Array, beta: Array) -> Any:
        return trial(f, Noise(beta, thresholds=f[:0]))

    def evaluate() -> Any:
        with jax.enable_x64(True), jax.debug_nans(False), jax.transfer_guard("allow"):
            return jax.device_get(jax.jit(jax.vmap(at))(outputs.reshape(_TRIALS, -1), betas))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(evaluate).result()
