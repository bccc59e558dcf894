"""Choosing a network's size from the training rows alone."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.brnn import arguments, driver
from jbrnn.brnn.data import cells_for
from jbrnn.brnn.marginal import sites
from jbrnn.brnn.model import Model, by_member, members
from jbrnn.brnn.posterior import centering, prediction
from jbrnn.brnn.posterior.distributions import Predictive
from jbrnn.brnn.posterior.prediction import Outputs
from jbrnn.brnn.problem import cell_weights, scaled
from jbrnn.brnn.selection.scores import scores
from jbrnn.core import cells, checks, compiling, device, linalg, trees
from jbrnn.core.checks import Data, Table
from jbrnn.core.progress import Progress
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status
from jbrnn.kernels import covariances
from jbrnn.likelihoods import Gaussian
from jbrnn.likelihoods.classes import Classes
from jbrnn.likelihoods.continuous import Continuous
from jbrnn.networks.building import Sizes
from jbrnn.networks.network import Network


class Selection(NamedTuple):
    """The best candidate's model, and every candidate's score in the order given."""

    model: Model
    scores: np.ndarray


@device.of_data
def select(
    key: Array,
    x: Data,
    y: Data,
    *,
    candidates: Iterable[Sizes | Network | Mapping[str, Any]],
    by: str = "evidence",
    progress: Progress = False,
    **settings: Any,
) -> Selection:
    """Fits each candidate and keeps the best. Their shapes differ, so it cannot be traced.

    Args:
        key, x, y: As in `fit`: x is (n, p), and y (n,) or (n, outputs).
        candidates: Values for `neurons`, `Network`s, or dicts of any of `fit`'s arguments.
        by: "evidence" takes the highest log evidence, averaged over any members. "loo" takes the
            lowest `leave_one_out` error: the RMSE for one Gaussian output, and else the log loss.
        progress: As in `fit`. After an interrupted fit, the other candidates score NaN.
        **settings: Arguments of `fit` that the candidates share.

    Returns:
        A `Selection`, with `scores` of shape (candidates,).
    """
    checks.choice("by", by, ("evidence", "loo"))
    if not isinstance(candidates, Iterable) or not (candidates := list(candidates)):
        raise ValueError("candidates must list at least one size, as in [2, 4, (8, 8)].")
    changes = [_as_settings(candidate) for candidate in candidates]
    if twice := set(settings) & set().union(*changes):
        raise ValueError(f"The candidates set {min(twice)} themselves. Leave it out.")
    if any("weights" in change for change in changes):
        raise ValueError("Scores compare only on the same rows. Pass weights to select itself.")
    kinds = set()
    for change in changes:  # All are checked before any is fitted.
        parsed, _ = arguments.parse(key, x, y, **settings, **change)
        kinds.add((parsed.config.likelihood, parsed.table.outputs))
    if compiling.traced(parsed):
        raise ValueError("select chooses among shapes, so it cannot run under jit, vmap or grad.")
    measure = "rmse" if kinds == {(Gaussian(), 1)} else "log_loss"
    best, least, found = None, np.inf, []
    for change in changes:
        parsed, layout = arguments.parse(key, x, y, **settings, **change)
        model = driver.run(parsed, layout, progress)
        score = _evidence(model) if by == "evidence" else _error(model, parsed.table, measure)
        found.append(float(jax.device_get(score)))
        badness = np.nan_to_num(-found[-1] if by == "evidence" else found[-1], nan=np.inf)
        if best is None or badness < least:
            best, least = model, badness
        if Status.INTERRUPTED in jax.device_get(model.status):
            break
    assert best is not None
    return Selection(best, np.array(found + [np.nan] * (len(changes) - len(found))))


@device.of_data
def leave_one_out(
    model: Model,
    x: Data,
    y: Data,
    *,
    weights: Data | None = None,
    observed: Data | None = None,
    noise: Data | None = None,
) -> Predictive:
    """What the model would predict for each of its training rows if that row were left out.

    It undoes each row's part in the last Gauss-Newton step, without fitting again: for one
    Gaussian output the residual becomes r / (1 - h). That is exact for a linear model.

    Args:
        model: One fit's result.
        x, y, weights: Its training rows: (n, p), (n,) or (n, outputs), and (n,).
        observed, noise: As the fit had them.

    Returns:
        A `Predictive` for those n rows.
    """
    members(model)
    table, weights = cells_for(model, x, y, weights, observed, noise)
    if not isinstance(weights, Array) and not isinstance(model._count, jax.core.Tracer):
        count = len(table.x) if weights is None else np.sum(np.asarray(weights, float))
        if not np.isclose(count, fitted := np.max(jax.device_get(model._count)), rtol=1e-4):
            raise ValueError(
                f"The model was fitted on rows that count as {fitted:g}, and these count as "
                f"{count:g}. Pass the fit's own x, y, weights and observed."
            )
    return dataclasses.replace(_left_out(model, table), _layout=model._layout)


def _as_settings(candidate: Any) -> dict[str, Any]:
    if isinstance(candidate, Mapping):
        return dict(candidate)
    return {"network" if isinstance(candidate, Network) else "neurons": candidate}


@compiling.program()
def _left_out(model: Model, table: Table) -> Predictive:
    raw = trees.cast(table.rows(), model._dtype)

    def outputs(member: Model, part: Rows) -> Outputs:
        return prediction.for_rows(member, part.x, _without(member, part))

    return prediction.marked(prediction.combine(model, outputs, raw, raw.noise), model, raw.x)


def _without(member: Model, raw: Rows) -> Outputs:
    """V grows to (V^-1 - R'R)^-1, and f moves back by V times the row's score."""
    if member._process is not None:
        return _without_site(member, raw._replace(weights=raw.weights * member._process.share))
    (f, v, _), likelihood = prediction.as_fitted(member, raw.x)[0], member._likelihood
    x, y, *_ = data = _scaled(member, raw)
    weights = cell_weights(data, member.beta)
    empty = jnp.isnan(y) if isinstance(likelihood, Continuous) else jnp.zeros(f.shape, bool)
    y = cells.filled(y, f) if isinstance(likelihood, Continuous) else y

    def loss(f: Array) -> Array:
        if member._shift is None or not isinstance(likelihood, Classes):
            return likelihood._loss(f, y, weights, member._noise)[0]
        return centering.mean_loss(likelihood, f, linalg.square_root(v), y, weights, member._noise)

    mode = member._network.apply(member.params, x)
    whiten = likelihood._quadratic(mode, y, weights, member._noise).whiten

    def seen(values: Array) -> Array:
        return whiten(jnp.where(empty[:, :, None], 0, values))

    return _downdated(Outputs(f, v), seen, jax.grad(loss)(f))


def _without_site(member: Model, raw: Rows) -> Outputs:
    """With kernel terms, what the fit saw of a row is its site."""
    (f, missed), likelihood = prediction.as_fitted(member, raw.x), member._likelihood
    assert missed is not None
    data = _scaled(member, raw)
    if (correlation := member._noise_correlation) is not None:
        root = covariances.noise_roots(correlation, member.beta, ~jnp.isnan(data.y), data.weights)
        slope = root.mT @ (root @ cells.filled(f.mean - data.y)[:, :, None])
        return _downdated(f, root.__matmul__, slope[:, :, 0])
    belief = sites.Belief(f.mean, jnp.diagonal(f.covariance, axis1=1, axis2=2))
    noise = member._noise._replace(beta=member._fitted_beta)
    if isinstance(likelihood, Classes) and member._process and member._process.spread is None:
        own = sites.behind(likelihood, belief, data, noise)
    else:
        own = sites.at(likelihood, belief._replace(variance=belief.variance + missed), data, noise)
    slope = own.precision * f.mean - own.shift
    return prediction.calibrated(member, _downdated(f, own.root[:, :, None].__mul__, slope), missed)


def _scaled(member: Model, raw: Rows) -> Rows:
    has_gaps = isinstance(member._likelihood, Continuous) and raw.y.ndim > 1
    return scaled(raw, member.x_scaling, member.y_scaling, member._likelihood, has_gaps)


def _downdated(outputs: Outputs, whiten: Callable[[Array], Array], slope: Array) -> Outputs:
    f, v, _ = outputs
    rv = whiten(v)
    leverage = whiten(rv.mT)
    left = (1 + 100 * jnp.finfo(f.dtype).eps) * jnp.eye(f.shape[1], dtype=f.dtype)[None] - leverage
    grown = v + rv.mT @ linalg.solve_each(left, rv)
    return Outputs(f + jnp.einsum("nab,nb->na", grown, slope), grown)


@compiling.program()
def _evidence(model: Model) -> Array:
    return by_member(model).log_evidence.mean()


@compiling.program("measure")
def _error(model: Model, table: Table, measure: str) -> Array:
    p, (_, y, weights, *_) = _left_out(model, table), table.rows()
    return scores(p, y if model.classes else y.reshape(p.mean.shape), weights)[measure].sum()
