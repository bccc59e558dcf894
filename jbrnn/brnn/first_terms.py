"""Where a latent term starts: its sample of the rows, its kernels' fields and their variances."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.auto.counting import Counting
from jbrnn.auto.policy import Policy
from jbrnn.brnn import within_effects
from jbrnn.brnn.request import Arguments, Spec, WarmStart
from jbrnn.core import cells, numerics, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.inference.pilot import Pilot
from jbrnn.inference.training import Training
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.groupings import Residuals
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods.noise import Noise
from jbrnn.networks import fixed

_WILD = 20.0  # In standard deviations.


class Start(NamedTuple):
    """Where the latent term starts.

    Attributes:
        sample: The problem of the rows that the kernels are learned on, with the first noise.
        variance: What the terms and any noise share, (c,).
        model: The first member of any model that the fit goes on from.
    """

    sample: Training
    raw: Rows
    terms: Terms
    variance: Array
    model: WarmStart | None
    policy: Policy


def start_of(
    arguments: Arguments, training: Training, raw: Rows, counting: Counting | None
) -> Start:
    """Returns the start, afresh or from the model that the fit goes on from."""
    assert arguments.terms is not None
    spec = arguments.spec
    size = arguments.form.sample_size(arguments.table.length)
    data = rows.sample(training.rows, size)
    if counting is not None:
        data = data._replace(weights=counting.merged_weights(rows.sample(raw, size)))
    offset, variance = training.likelihood.latent_start(
        training.outputs, data, training.noise, training.y_moments
    )
    if fixed.is_zero(spec.mean_function):
        offset, variance = _about_zero(spec, offset, variance)
    terms = arguments.terms.in_dtype(data.x.dtype).for_rows_in(training.x_scaling)
    variance = _within_fixed_effects(spec, terms, data, variance)
    model = trees.take(arguments.start, 0) if spec.members > 1 else arguments.start
    if model is None:
        terms = _with_random_starts(arguments.key, terms, data)
        terms, noise = _with_first_values(spec, terms, data, variance, training.noise)
    else:
        noise = model.noise
    if arguments.beta is not None:
        noise = noise._replace(beta=jnp.zeros_like(noise.beta) + arguments.beta)
    if data.noise is not None:
        noise = training.noise
    mean = dataclasses.replace(training.mean, offset=offset)
    sample = dataclasses.replace(training.on_rows(data), mean=mean, noise=noise)
    return Start(sample, raw, terms, variance, model, spec.policy)


def _about_zero(spec: Spec, constant: Array, variance: Array) -> tuple[Array, Array]:
    """Returns the offset and the variance of terms that have to explain the constant too."""
    if spec.likelihood.has_additive_noise and not fixed.columns_of(spec.mean_function):
        variance += constant**2
    return jnp.zeros_like(constant), variance


def _within_fixed_effects(spec: Spec, terms: Terms, data: Rows, variance: Array) -> Array:
    """Returns the variance that any fixed effects leave.

    A formula and absorbed effects cannot resolve a tiny one, and are refused where they have it.
    """
    effects = fixed.columns_of(spec.mean_function)
    is_checked = terms.absorbed or isinstance(terms.kernels[-1], Residuals)
    if is_checked or not effects or not spec.likelihood.has_additive_noise:
        return variance
    return within_effects.capped(variance, data, effects)


def _with_random_starts(key: Array, terms: Terms, data: Rows) -> Terms:
    """Returns the terms with whatever they draw, for which each kernel has a key of its own."""
    inputs = terms.inputs(data.x)
    numbers = itertools.count(1)
    return terms.map_multiplicands(
        lambda kernel: kernel.with_random_start(jax.random.fold_in(key, next(numbers)), inputs)
    )


def _with_first_values(
    spec: Spec, terms: Terms, data: Rows, variance: Array, noise: Noise
) -> tuple[Terms, Noise]:
    """Returns the terms with starting values wherever the user gave none, and the noise."""
    likelihood = spec.likelihood
    if spec.has_gaps:
        data = cells.with_means(data)
    if spec.standardize is True and terms.are_of_distances:
        data = _without_wild_rows(terms, data)
    pilot = Pilot.of(*lax.stop_gradient((terms, data))) if likelihood.has_additive_noise else None
    stretch = 1.0 if pilot is None else jnp.exp(jnp.log(pilot.best().stretch).mean())
    inputs = terms.inputs(data.x)

    def started(kernel: Kernel) -> Kernel:
        if kernel.lacks_length:
            return kernel.started_on(inputs, data.weights).with_length_times(stretch)
        return kernel.started_on(inputs, data.weights)

    terms = terms.map_multiplicands(started)
    noise_variance, defaults = spec.policy.first_variances(likelihood, terms, data, variance)
    variances = []
    diagonals = terms.diagonals(terms.features(data.x))
    for kernel, default, diagonal in zip(terms.kernels, defaults, diagonals, strict=True):
        if kernel.variance is None:
            mean_diagonal = rows.mean(lambda part: part, diagonal, data.weights, None)
            variances.append(default / numerics.positive_or_one(mean_diagonal))
        else:
            variances.append(jnp.broadcast_to(kernel.variance, default.shape))
    kernels = tuple(kernel.replace(variance=None) for kernel in terms.kernels)
    terms = dataclasses.replace(terms, kernels=kernels, variances=jnp.stack(variances))

    # The thresholds keep the classes' frequencies under the terms' variance.
    noise = noise._replace(thresholds=noise.thresholds * jnp.sqrt(1 + variance[0]))
    if likelihood.has_additive_noise:
        noise = noise._replace(beta=(1 / (2 * noise_variance)).reshape(noise.beta.shape))
    return terms, noise


def _without_wild_rows(terms: Terms, data: Rows) -> Rows:
    """Returns the scaled rows without any few that would set the starting lengths by themselves."""
    is_number = ~np.isin(np.arange(data.x.shape[1]), terms.codes)
    is_wild = jnp.any(is_number[None] & (abs(data.x) > _WILD), axis=1)
    weights = jnp.where(is_wild, 0, data.weights)
    are_few = 2 * weights.sum() > data.weights.sum()
    return data._replace(weights=jnp.where(are_few, weights, data.weights))
