"""More rows for a fitted model, with its kernels, its prior and its linearization as they are.

Given their sites, the new rows are a linear and normal observation of the weights and of the latent
term. For noise that is not normal, the sites and the posterior are improved in turn.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jbrnn import lm
from jbrnn.core import checks, rows, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.rows import Rows
from jbrnn.core.scaling import Scaling
from jbrnn.core.status import Status
from jbrnn.inference.observations import Observations
from jbrnn.latent.absent import Absent
from jbrnn.likelihoods.sites import AnySites, Marginals
from jbrnn.linalg.jacobian import stacked
from jbrnn.lm.iterative import SampledCovariance
from jbrnn.posterior import capacity as capacities
from jbrnn.posterior import members, more_rows, outputs
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device

_ROUNDS = 20  # For a likelihood that is not normal.


@device.of_data
def condition(
    model: Model,
    x: Data | None = None,
    y: Data | None = None,
    *,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
    capacity: int | None = None,
) -> Model:
    """Returns the posterior after more rows, without a new fit.

    It is exact for normal noise, given the variances and lengths that the fit has learned and the
    network linearized about its weights. `gamma`, `rmse` and the evidence stay those of the fit.

    Args:
        model: One fit's result, or this function's.
        x, y: The new rows alone, of which there may be one: (n, p), and (n,) or (n, outputs).
        weights, observed, noise: Theirs, as in `fit`.
        capacity: How many rows can be added in all, these included. Later calls then keep the
            model's shapes, as a `scan`'s carry must. Without x and y, this only makes the room.

    Returns:
        A `Model`. Bad values in JAX arrays end in its `status`.

    >>> import jbrnn, jax, jax.numpy as jnp
    >>> x = jnp.linspace(0, 3, 10)
    >>> model = jbrnn.fit(jax.random.key(0), x, jnp.sin(x), kernel=jbrnn.kernels.Matern52())
    >>> print(jbrnn.predict(condition(model, [9.0], [0.5]), [9.0]).round(2))
    [0.5]
    """
    size = members.count(model)
    if isinstance(model.covariance, SampledCovariance):
        raise ValueError(
            "An iterative fit's posterior is too rough to add rows to. Pass the model to fit as "
            "`start`, with the old rows and the new."
        )
    if capacity is None:
        capacity = model.capacity
    else:
        capacity = checks.whole_number("capacity", capacity, least=0)
    table = None
    has_gaps = False
    if x is not None and y is not None:
        table, has_gaps = _checked_rows(model, x, y, weights, observed, noise)
    elif capacity is None or any(given is not None for given in (x, y, weights, observed, noise)):
        raise ValueError("condition takes the new rows' x and y, or a capacity alone.")
    n = 0 if table is None else len(table.x)
    capacities.require_room(model, capacity, n)
    added = n + (capacity or 0) - (model.capacity or 0)
    needed = size * 4 * (n * outputs.numbers_per_row(model) + _size_of_factor(model, added))
    remedy = "Add fewer at a time, or fit again."
    device.require_memory(needed * model.beta.dtype.itemsize, f"Adding {added:,} rows", remedy)
    return _conditioned(model, table, has_gaps, capacity)


def _checked_rows(
    model: Model, x: Data, y: Data, weights: Data | None, observed: Data | None, noise: Data | None
) -> tuple[Table, bool]:
    """Returns the rows on the device, and whether they may have empty cells."""
    if weights is None and observed is None:  # A row that does not count may hold anything.
        more_rows.checked_inputs(model, x)
    table, weights = more_rows.with_cells(model, x, y, weights, observed, noise, fewest=0)
    if model.terms.codes:
        model.terms.check_rows(checks.in_order("x", x, model.columns, model.inputs), weights)
    has_gaps = observed is not None and table.outputs > 1
    if has_gaps and not model.likelihood.has_additive_noise:
        raise ValueError(f"With {model.likelihood}, leave out whole rows by their weights.")
    more_rows.require_positive(model, y, weights)
    return table, has_gaps


def _size_of_factor(model: Model, n: int) -> int:
    """Returns how many numbers the largest factor has after n more rows."""
    if model.latent is None:
        return model.covariance.grows_with_rows * (n * model.outputs) ** 2
    blocks = model.outputs if model.terms.rank is None else model.outputs**2
    return blocks * (n + model.latent.rows_when_conditioned) ** 2


@compiling.program("has_gaps", "capacity")
def _conditioned(model: Model, table: Table | None, has_gaps: bool, capacity: int | None) -> Model:
    def of_member(member: Model) -> Model:
        second = member.second
        if second is not None:
            second = dataclasses.replace(second, model=of_member(second.model))
        return dataclasses.replace(of_one(dataclasses.replace(member, second=None)), second=second)

    def of_one(member: Model) -> Model:
        if capacity != member.capacity:
            assert capacity is not None
            member = capacities.enlarged(member, capacity)
        if table is None:
            return member
        raw = trees.cast(table.rows(), model.dtype)
        conditioned = _in_both_models(member, Observations(model.likelihood, has_gaps), raw)
        return capacities.after_rows(conditioned, len(raw.x))

    if model.status.ndim:
        return device.batch(of_member, model)
    return of_member(model)


def _in_both_models(member: Model, observations: Observations, raw: Rows) -> Model:
    """Adds the rows to a member, and to any ridge regression that has won in it."""
    conditioned = _with_rows(member.without_ridge_regression(), observations, raw)
    if member.ridge is None:
        return conditioned

    def of_ridge_regression() -> tuple[Array | None, lm.Covariance]:
        linear = _with_rows(member.as_ridge_regression(), observations, raw)
        return linear.shift, linear.covariance

    shift, covariance = trees.zeros_unless(member.ridge.is_chosen, of_ridge_regression)
    ridge = dataclasses.replace(member.ridge, shift=shift, covariance=covariance)
    return dataclasses.replace(conditioned, ridge=ridge)


def _with_rows(member: Model, observations: Observations, raw: Rows) -> Model:
    fault = observations.fault(raw, fewest=0)
    count = member.count + raw.weights.sum()
    x = rows.mask(raw.x, raw.weights)
    raw = raw._replace(weights=raw.weights * member.weight_scale)
    data = observations.scaled(raw, member.x_scaling, member.y_scaling)
    if member.input_range is not None:
        member = dataclasses.replace(member, input_range=_widened(member.input_range, data))
    # The update is of the variances before their calibration, so the noise is narrowed to match.
    noise = member.noise._replace(beta=member.beta * member.inflation)
    if data.noise is not None:
        data = data._replace(noise=data.noise / jnp.reshape(member.inflation, (1, -1)))

    def marginals_under(model: Model) -> Marginals:
        f = outputs.as_fitted(model, x).outputs
        return Marginals(f.mean, f.variance)

    def with_sites_at(model: Model, marginals: Marginals) -> Model:
        return _with_sites(model, data, outputs.sites_of(model, data, marginals, noise))

    def improve(_: Array, old: Marginals) -> Marginals:
        without_exact_mean = member.latent and member.latent.in_one_form()
        cheaper = dataclasses.replace(member, latent=without_exact_mean)
        new = marginals_under(with_sites_at(cheaper, old))
        return member.likelihood.next_marginals(old, new, data, noise)

    marginals = marginals_under(member)
    if not member.likelihood.has_normal_noise:
        marginals = lax.fori_loop(0, _ROUNDS, improve, marginals)
    conditioned = with_sites_at(member, marginals)
    is_sound = fault == Status.RUNNING
    assert conditioned.shift is not None
    return dataclasses.replace(
        conditioned,
        status=jnp.where(is_sound, member.status, fault),
        shift=jnp.where(is_sound, conditioned.shift, jnp.nan),
        count=count,
    )


def _with_sites(member: Model, data: Rows, sites: AnySites) -> Model:
    """Returns the posterior after scaled rows with these sites."""
    prior = outputs.linearized_at(member, data.x)
    residuals = sites.targets - prior.mean
    columns = jnp.concatenate([prior.jacobian.dense(), residuals[:, :, None]], axis=2)
    latent = member.latent
    if latent is None:
        whitened = stacked(Absent().factorize(member.terms, sites, data).whiten(columns))
    else:
        latent, whitened = latent.with_rows(data.x, sites, columns)
    covariance, step = member.covariance.with_rows(whitened[:, :-1], whitened[:, -1])
    if latent is not None:
        latent = latent.after_step(step)
    if member.shift is not None:
        step += member.shift
    return dataclasses.replace(member, covariance=covariance, latent=latent, shift=step)


def _widened(input_range: Scaling, data: Rows) -> Scaling:
    low, high = rows.extremes(data.x, data.weights, None)
    low = jnp.minimum(low, input_range.center - input_range.scale)
    high = jnp.maximum(high, input_range.center + input_range.scale)
    return Scaling((low + high) / 2, (high - low) / 2)
