"""From a plain problem to one with kernel terms, at their starting values."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbrnn.brnn.arguments import Arguments
from jbrnn.brnn.marginal import automatic, levels, pilot, repeats, sites
from jbrnn.brnn.marginal.base import Revision, by_output, fields
from jbrnn.brnn.marginal.counting import Counting
from jbrnn.brnn.marginal.coupled import Coupled
from jbrnn.brnn.marginal.exact import Exact
from jbrnn.brnn.marginal.inducing import Inducing
from jbrnn.brnn.marginal.repeats import Repeats
from jbrnn.brnn.problem import Hyperparameters, Problem, least_noise
from jbrnn.brnn.process import Process, inputs
from jbrnn.core import cells, device, linalg, rows, scaling, trees, warping
from jbrnn.core.rows import Rows
from jbrnn.core.warping import Logged, Units
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.stationary import Stationary
from jbrnn.kernels.terms import Terms
from jbrnn.likelihoods import Gaussian, Ordinal
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous

_LOGITS = 100.0  # The starting variance of a class's output. It falls faster than it rises.
_WILD = 20.0  # In standard deviations.


def with_terms(
    plain: Problem, arguments: Arguments, raw: Rows, counting: Counting
) -> Exact | Inducing:
    config, terms, start = plain.config, arguments.kernel, arguments.start
    assert terms is not None
    start = trees.take(start, 0) if config.members > 1 else start
    sample = rows.sample(plain.rows, config.sample)
    if terms.are_calibrated:
        sample = sample._replace(weights=counting.merged_weights(rows.sample(raw, config.sample)))
    offset, variance = _spread(plain, sample)
    terms, noise = trees.cast(terms, sample.x.dtype), plain.noise
    if start is None:
        whole = cells.with_means(sample) if config.has_gaps else sample
        if config.standardize is True and terms.are_of_distances:
            whole = _without_wild_rows(terms, whole)
        terms, beta = _started(plain, terms, whole, variance)
        noise = noise._replace(beta=beta, thresholds=noise.thresholds * jnp.sqrt(1 + variance[0]))
    else:
        noise = start.noise
    if arguments.beta is not None:
        noise = noise._replace(beta=jnp.zeros_like(noise.beta) + arguments.beta)
    if plain.rows.noise is not None:
        noise = plain.noise
    slopes = [_log_slope(plain.y_scaling, own) for own in (plain.rows, plain.validation)]
    shared: dict[str, Any] = fields(plain.replace(noise=noise)) | {
        "counting": counting,
        "offset": offset,
        "log_slope": jnp.stack(slopes),
        "is_warm": start is not None,
        "factor": None,
    }
    columns = terms.columns(raw.x.shape[1]) if config.units else ()
    units = repeats.find(raw, columns, config.units) if 0 < config.units < len(raw.x) else None
    exact = _exact(shared, terms, sample, variance, units)
    if terms.rank and start is None and any(kernel._size() for kernel in terms.kernels):
        # Lengths can take many rounds, and independent outputs make each of them cheaper.
        learned = _learned(exact.replace(is_sample=True, waits=True), None)[0]
        logs = jnp.r_[learned.terms.logs(), -jnp.log(2 * learned.noise.beta)]
        exact = exact.replace(terms=learned.terms, noise=learned.noise, start=logs)
    if terms.rank:
        return Coupled.of(exact, variance, start.correlation if start else None)
    return _inducing(exact, shared, start) if config.inducing else exact


def _exact(
    shared: dict[str, Any], terms: Terms, data: Rows, variance: Array, units: Repeats | None
) -> Exact:
    logs, size = terms.logs(), terms.scales.size
    rounding = least_noise(logs.dtype)
    level = jnp.log(jnp.broadcast_to(variance[None], terms.scales.shape)).ravel()
    least = jnp.log(automatic.least_variances(terms, data) * variance[None]).ravel()
    low = [jnp.maximum(jnp.minimum(level, logs[:size]) - 20, least), logs[size:] - 10]
    high = [jnp.maximum(level, logs[:size]) - jnp.log(rounding) / 2, logs[size:] + 10]
    if isinstance(shared["config"].likelihood, Continuous):
        logs = jnp.concatenate([logs, -jnp.log(2 * shared["noise"].beta).ravel()])
        usual = shared["spread"].scale.ravel() ** 2  # Which leaves out any outliers.
        low.append(jnp.log(rounding * jnp.clip(usual, rounding * variance, variance)))
        high.append(jnp.log(automatic.most_noise(terms, data) * variance))
        if data.noise is not None:  # It stays as it is.
            low[-1] = high[-1] = logs[-usual.size :]
    x, count = data.x if units is None else data.x[units.firsts], data.weights.sum()
    features, shared = terms.features(inputs(shared["x_scaling"], x)), shared.copy()
    counts = cells.counts(data) if shared["config"].has_gaps else count
    shared.update(rows=data, count=count, counts=counts)
    problem = Exact(
        **shared,
        terms=terms,
        start=logs,
        bounds=jnp.stack([jnp.concatenate(low), jnp.concatenate(high)]),
        inputs=features,
        pairs=terms.pairs(features),
        repeats=units,
        is_sample=bool(shared["config"].inducing),
    )
    return problem.replace(waits=(problem.has_network or problem.is_sample) and not problem.is_warm)


def _learned(sample: Exact, start: Any) -> tuple[Exact, Array]:
    """The problem once its kernel has settled without a network, and the parameters."""
    partition, m = sample.partition, sample.unravel.size
    params = jnp.pad(sample.noise.thresholds, (m, 0))
    alpha = sample.with_flat(jnp.ones_like(partition.totals(params[:m])))
    if start is not None:
        params = ravel_pytree((start.params, start.noise.thresholds))[0]
        alpha = partition.flat(start.alpha) if start.partition == partition else alpha
        sample = sample.replace(evidence=sample.evidence.replace(hold=jnp.ones_like(sample.count)))
    beta = sample.noise.beta
    hyper = Hyperparameters(alpha, beta, jnp.zeros_like(params[:m]), sample.first(params, beta))
    params, hyper, _ = lax.while_loop(
        lambda last: ~last.settled,
        lambda last: sample.conditioned(last.hyper).revision(last.params, last.hyper),
        trees.varying_like(Revision(params, hyper, jnp.zeros((), bool)), sample.inputs),
    )
    return sample.conditioned(hyper).at(hyper), params


def _inducing(sample: Exact, shared: dict[str, Any], start: Any) -> Inducing:
    """Learns the kernel on the sample, whose fit is then the first state of all rows'."""
    (sample, params), config = _learned(sample, start), sample.config
    terms = sample.terms
    z = levels.with_levels(terms, rows.sample(shared["rows"], config.inducing).x)
    features = terms.features(own := inputs(sample.x_scaling, z))

    def whitener(matrix: Array) -> Array:
        least = 4 * linalg.jitter(jnp.diagonal(matrix)) + 1e-11 * jnp.diagonal(matrix).mean()
        return linalg.invert(matrix, least, least).root

    root = by_output(whitener, terms.matrix(features, features))
    weights = sample.kernel_mean(params, alone=sample.waits)[1]
    values = Process.mean_of(terms, inputs(sample.x_scaling, sample.rows.x), weights)(own)
    shared |= {"noise": sample.noise_at(params)}
    problem = Inducing(
        **shared, terms=terms, z=z, whitener=root, v=by_output(jnp.matmul, root, values.T)
    )
    size = len(problem.rows.x) * root[:, 0].size * root.dtype.itemsize
    return problem.prepared(keep=problem.rows.axis is None and size <= (device.memory() or 0) / 6)


def _spread(problem: Problem, data: Rows) -> tuple[Array, Array]:
    """The best constant outputs, (q,), and the variance to share out among the terms, (c,)."""
    likelihood, q = problem.config.likelihood, problem.config.network.outputs
    if isinstance(likelihood, Continuous):
        center, scale = cells.by_column(lambda own: scaling.standard(own.y, own.weights), data)
        variance = jnp.where(scale > 0, scale, 1) ** 2
        if likelihood == Gaussian():
            return center, variance
        center, scale = (jnp.zeros_like(center) + a for a in problem.spread)
        return center, jnp.minimum(variance, (30 * jnp.where(scale > 0, scale, 1)) ** 2)
    offset = sites.best_constant(likelihood, q, data, problem.noise)
    if isinstance(likelihood, Classes):
        return offset, jnp.full_like(offset[:1], 2 if isinstance(likelihood, Ordinal) else _LOGITS)
    f = jnp.zeros_like(data.weights)[:, None] + offset[None]
    own = sites.at(likelihood, sites.Belief(f, 0 * f), data, problem.noise)
    variance = jnp.sum(own.whitened(f) ** 2, axis=0) / own.precision.sum(axis=0)
    return offset, jnp.where(variance > 0, variance, 1)


def _started(problem: Problem, terms: Terms, data: Rows, variance: Array) -> tuple[Terms, Array]:
    """The terms with starting values wherever the user gave none, and beta."""
    own, stretch = inputs(problem.x_scaling, data.x), jnp.ones_like(variance[0])
    is_continuous = isinstance(problem.config.likelihood, Continuous)
    if is_continuous and (first := pilot.without_length(terms)) is not None:
        stretch = jnp.exp(jnp.log(pilot.fit(first, problem.x_scaling, data).stretch).mean())

    def started(factor: Kernel) -> Kernel:
        found: Any = factor._started(own, data.weights)
        stretches = isinstance(factor, Stationary) and factor.length is None
        return found.replace(length=stretch * found.length) if stretches else found

    kernels = [kernel._each(started) for kernel in terms.kernels]
    has_lengths = any(kernel._size() for kernel in kernels)
    noise = variance * (0.1 if has_lengths else 0.5)
    variances = [variance / len(kernels) / (1 if has_lengths else 2)] * len(kernels)
    if terms.automatic:
        noise, variances = automatic.variances(
            problem, terms, data._replace(x=own.affine), variance
        )
    for i, kernel in enumerate(kernels):
        size = rows.mean(lambda a: a, kernel._diagonal(kernel._features(own)), data.weights, None)
        default = variances[i] / jnp.where(size > 0, size, 1)
        variances[i] = default if kernel.variance is None else kernel.variance + 0 * default
    kernels = [kernel.replace(variance=None) for kernel in kernels]
    terms = dataclasses.replace(terms, kernels=tuple(kernels), variances=jnp.stack(variances))
    beta = problem.noise.beta
    return terms, (1 / (2 * noise)).reshape(beta.shape) if is_continuous else beta


def _without_wild_rows(terms: Terms, data: Rows) -> Rows:
    """Returns the scaled rows without any few that would set the starting lengths by themselves."""
    is_number = ~np.isin(np.arange(data.x.shape[1]), terms.codes)
    is_wild = jnp.any(is_number[None] & (abs(data.x) > _WILD), axis=1)
    weights = jnp.where(is_wild, 0, data.weights)
    are_few = 2 * weights.sum() > data.weights.sum()
    return data._replace(weights=jnp.where(are_few, weights, data.weights))


def _log_slope(units: Units, data: Rows | None) -> Array:
    if data is None or not isinstance(units, Logged):
        return jnp.zeros_like(units.scale, shape=())

    def slope(y: Array) -> Array:
        return warping.log_slope(scaling.Scaling(*units).invert(y), units.ceiling)

    return rows.mean(slope, data.y, data.weights, data.axis).sum()
