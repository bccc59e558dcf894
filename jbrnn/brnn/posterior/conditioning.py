"""More rows for a fitted model, with its kernels, its prior and its linearization as they are."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.brnn import data as inputs
from jbrnn.brnn.marginal import sites
from jbrnn.brnn.marginal.sites import Belief
from jbrnn.brnn.marginal.whitening import mixed, reciprocal
from jbrnn.brnn.model import Model, members
from jbrnn.brnn.posterior import prediction
from jbrnn.brnn.problem import scaled
from jbrnn.core import cells, compiling, device, rows, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.jacobian import stacked
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.kernels import covariances
from jbrnn.likelihoods.continuous import Continuous, Gaussian
from jbrnn.lm.iterative import SampledCovariance

_ROUNDS = 20  # Of Newton's method, for a likelihood that is not normal.


@device.of_data
def condition(
    model: Model,
    x: Data,
    y: Data,
    *,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
) -> Model:
    """The posterior after more rows, without a new fit.

    It is exact for normal noise, given the variances and lengths that the fit has learned and the
    network linearized about its weights. `gamma`, `rmse` and the evidence stay those of the fit.

    Args:
        model: One fit's result, or this function's.
        x, y: The new rows alone, of which there may be one: (n, p), and (n,) or (n, outputs).
        weights, observed, noise: Theirs, as in `fit`.

    Returns:
        A `Model`. Bad values in JAX arrays end in its `status`.

    >>> import jbrnn, jax, jax.numpy as jnp
    >>> x = jnp.linspace(0, 3, 10)
    >>> model = jbrnn.fit(jax.random.key(0), x, jnp.sin(x), kernel=jbrnn.kernels.Matern52())
    >>> print(jbrnn.predict(condition(model, [9.0], [0.5]), [9.0]).round(2))
    [0.5]
    """
    size = members(model)
    if isinstance(model._covariance, SampledCovariance):
        raise ValueError(
            "An iterative fit's posterior is too rough to add rows to. Pass the model to fit as "
            "`start`, with the old rows and the new."
        )
    prediction.checked_rows(model, x)
    table = inputs.cells_for(model, x, y, weights, observed, noise, fewest=0)[0]
    if observed is not None and table.outputs > 1 and not isinstance(model._likelihood, Continuous):
        raise ValueError(f"With {model._likelihood}, leave out whole rows by their weights.")
    inputs.require_positive(model, y, weights)
    n, q, held = len(table.x), model._network.outputs, prediction.row_width(model)
    square = (q * (n + model._process.x.shape[-2])) ** 2 // q if model._process else 0
    square *= q if model._noise_correlation is not None else 1
    needed = size * (4 * n * held + 4 * square) * model.beta.dtype.itemsize
    device.require_memory(needed, f"Adding {n:,} rows", "Add fewer at a time, or fit again.")
    return _conditioned(model, table, observed is not None)


@compiling.program("has_gaps")
def _conditioned(model: Model, table: Table, has_gaps: bool) -> Model:
    raw = trees.cast(table.rows(), model._dtype)
    has_gaps = has_gaps and table.outputs > 1
    if not model.status.ndim:
        return _of_member(model, raw, has_gaps)
    return device.batch(lambda member: _of_member(member, raw, has_gaps), model)


def _of_member(member: Model, raw: Rows, has_gaps: bool) -> Model:
    likelihood, process = member._likelihood, member._process
    fault = inputs.fault(raw, likelihood, has_gaps, fewest=0)
    count, x = member._count + raw.weights.sum(), rows.mask(raw.x, raw.weights)
    raw = raw._replace(weights=raw.weights * (process.share if process else 1))
    data = scaled(raw, member.x_scaling, member.y_scaling, likelihood, has_gaps)
    member = dataclasses.replace(member, _range=member._range and _widened(member._range, data))
    # The update is of variances before the automatic model's widening, so the noise is narrowed.
    noise = member._noise._replace(beta=member.beta * member._inflation)
    if data.noise is not None:
        data = data._replace(noise=data.noise / jnp.reshape(member._inflation, (1, -1)))

    def belief(model: Model) -> Belief:
        f = prediction.as_fitted(model, x)[0]
        return Belief(f.mean, jnp.maximum(jnp.diagonal(f.covariance, 0, 1, 2), 0))

    def given(at: Belief) -> Model:
        if (correlation := member._noise_correlation) is not None and data.noise is None:
            root = covariances.noise_roots(
                correlation, noise.beta, ~jnp.isnan(data.y), data.weights
            )
            residuals = (root @ cells.filled(data.y - prior.mean)[:, :, None])[:, :, 0]
            return _updated(member, data.x, root, residuals)
        own = sites.at(likelihood, at, data, noise)
        return _updated(member, data.x, own.root, own.whitened(prior.mean))

    def improved(_: Array, old: Belief) -> Belief:
        new = belief(given(old))
        if isinstance(likelihood, Continuous):
            return new
        mean = sites.trusted(likelihood, old.mean, new.mean, data, noise)
        return Belief(mean, (old.variance + new.variance) / 2)

    prior = belief(member)
    found = given(prior if likelihood == Gaussian() else lax.fori_loop(0, _ROUNDS, improved, prior))
    void = jnp.where(fault == Status.RUNNING, 0, jnp.nan).astype(count.dtype)
    return dataclasses.replace(
        found,
        status=jnp.where(fault == Status.RUNNING, member.status, fault),
        _shift=found._shift + void,  # type: ignore[operator]
        _count=count,
    )


def _updated(member: Model, x: Array, root: Array, residuals: Array) -> Model:
    """By scaled rows whose noise has this root of its precision, and their whitened residuals."""
    slopes, process = prediction.linearized_at(member, x).jacobian.dense(), member._process
    slopes += 0 if process is None else process.at(member.x_scaling, x).slopes
    both = jnp.dstack([mixed(root, slopes.swapaxes(0, 1)), residuals.T])
    if process is not None:
        process, both, gains = process.observed(member.x_scaling, x, root, reciprocal(root), both)
    whitened, residuals = stacked(both[:, :, :-1]), both[:, :, -1].ravel()
    covariance, change = member._covariance._given(whitened, residuals)
    if process is not None:
        moved = (gains @ both).reshape(*process.weights.shape, -1)
        coupling = process.coupling + moved[:, :, :-1]
        weights = process.weights + moved[:, :, -1] - coupling @ change
        process = dataclasses.replace(process, weights=weights, coupling=coupling)
    shift = change if member._shift is None else member._shift + change
    return dataclasses.replace(member, _covariance=covariance, _process=process, _shift=shift)


def _widened(old: Scaling, data: Rows) -> Scaling:
    low, high = rows.extremes(data.x, data.weights, None)
    low, high = jnp.minimum(low, old.center - old.scale), jnp.maximum(high, old.center + old.scale)
    return Scaling((low + high) / 2, (high - low) / 2)
