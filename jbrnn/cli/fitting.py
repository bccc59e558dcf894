"""From the flags for a model to a fit."""

import functools
from typing import Any

import jax
import numpy as np

import jbrnn
from jbrnn.cli.flags import KERNELS, Settings
from jbrnn.cli.training import Training
from jbrnn.core import compiling, padding
from jbrnn.core.checks import Named
from jbrnn.core.progress import Progress
from jbrnn.genetics import herds
from jbrnn.kernels import Factor, Kernel
from jbrnn.kernels.automatic import LINEAR, SMOOTH, STEPS
from jbrnn.kernels.terms import RESERVED
from jbrnn.likelihoods import Gaussian, Likelihood
from jbrnn.tables import distinct, grouping, learning, outliers
from jbrnn.tables.encoder import Encoder

_TAKEN = {*herds.TERMS, *KERNELS, *RESERVED, LINEAR, SMOOTH, STEPS}  # As the names of terms.


def fit(
    data: Training,
    encoder: Encoder,
    x: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    seed: int,
    progress: Progress,
    start: jbrnn.Model | None = None,
    devices: int = 1,
    hidden: np.ndarray | bool = False,
) -> jbrnn.Model:
    """Fits x, which holds these rows' features. Devices share any members, or else the rows.

    `hidden` marks cells of the targets to leave out.
    """
    likelihood = data.likelihood
    if start is None and settings.term_names == "auto" and not encoder.codes:
        x, rows, weights = _without_copies(data, x, rows, weights)
        if settings.likelihood == "auto" and likelihood == Gaussian() and data.noise is None:
            likelihood = outliers.noise_for(x, data.y[rows], "--likelihood gaussian") or likelihood
    key, named, count = compiling.key(seed), Named(x, encoder.features), len(rows)
    empty = np.isnan(data.y[rows]) | hidden
    if not (settings.preset or encoder.animals or devices > 1):
        named, weights = padding.table(named, weights)
        rows, empty = (padding.padded(a, len(weights)) for a in (rows, empty))
    y = data.y[rows]
    outcome: Named | np.ndarray = (
        y[:, 0] if y.shape[1] == 1 else Named(y, tuple(data.targets.names))
    )
    if data.targets.classes:
        labels = np.array(start.classes) if start else data.targets.labels
        outcome = labels[y[:, 0].astype(int)]
    if settings.preset:
        return _as_in_r(key, named, outcome, data.likelihood, settings, progress)
    if likelihood and encoder.exposure:
        likelihood = likelihood.replace(exposure=encoder.positions[encoder.exposure][0])
    patience = settings.patience or jbrnn.Options.patience
    members = settings.members if start is None else np.size(start.status)
    over = "members" if members >= devices else "rows"
    run = (
        functools.partial(jbrnn.distributed.fit, devices=devices, over=over)
        if devices > 1
        else jbrnn.fit
    )
    network = {} if start else _architecture(data, encoder, settings, count)
    network["inducing"] = (
        False if encoder.animals and not settings.inducing else settings.inducing_rows
    )
    if settings.rank is not None:
        network["rank"] = settings.rank
    if start and encoder.animals:
        start = herds.with_kernels(start, _random_effects(data, encoder))
    if empty.any():
        network["observed"] = ~empty
    return run(
        key,
        named,
        outcome,
        activation=settings.activation,
        likelihood=likelihood,
        noise=None if data.noise is None else data.noise[rows],
        prior=settings.prior and settings.prior.value,
        weights=weights,
        members=settings.members,
        start=start,
        options=jbrnn.Options(epochs=settings.epochs, patience=patience),
        progress=progress,
        **network,
    )


def _without_copies(
    data: Training, x: np.ndarray, rows: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct rows, as the estimators fit them, so that copies change no form."""
    y = data.y[rows] if data.noise is None else np.hstack([data.y[rows], data.noise[rows]])
    firsts, totals = distinct.merged(x, y, weights)
    if not 2 <= len(firsts) < np.count_nonzero(weights):
        return x, rows, weights
    return x[firsts], rows[firsts], totals


def _as_in_r(
    key: jax.Array,
    x: Named,
    y: Named | np.ndarray,
    likelihood: Likelihood | None,
    settings: Settings,
    progress: Progress,
) -> jbrnn.Model:
    sizes = settings.sizes if settings.neurons else (2,)
    ordered = isinstance(likelihood, jbrnn.likelihoods.Ordinal)
    plain = likelihood == jbrnn.likelihoods.Gaussian() and not isinstance(y, Named)
    if sizes is None or len(sizes) != 1 or not (plain or ordered):
        raise ValueError("--preset r fits one hidden layer to one number, or to ordered classes.")
    shared: dict = {"neurons": sizes[0], "epochs": settings.epochs, "progress": progress}
    if isinstance(likelihood, jbrnn.likelihoods.Ordinal):
        return jbrnn.compat.brnn_ordinal(key, x, y, likelihood=likelihood, **shared)
    return jbrnn.compat.brnn(key, x, y, **shared)


def _architecture(
    data: Training, encoder: Encoder, settings: Settings, rows: int
) -> dict[str, Any]:
    """The arguments that say what the model is made of."""
    kernel, sizes, terms = settings.terms, settings.sizes, _random_effects(data, encoder)
    found: dict[str, Any] = {"neurons": sizes, "fixed": learning.fixed_features(encoder)}
    if not encoder.free:
        if sizes is not None:
            raise ValueError("No input is left for --neurons, beside the fixed and random effects.")
        return found | {"kernel": terms or None}
    if kernel == "auto" and not terms:
        return found | grouping.automatic_model(encoder)
    if kernel == "auto":
        found["standardize"], kernel = "robust", grouping.automatic_terms(encoder, rows)
    elif kernel is None and (sizes is not None or not terms):
        found |= grouping.automatic(encoder, sizes, rows)
    return found | {"kernel": {**(kernel or {}), **terms} or None}  # type: ignore[dict-item]


def _random_effects(data: Training, encoder: Encoder) -> dict[str, Kernel]:
    terms = {}
    if herd := data.herd:
        column = len(encoder.sources) - 1
        terms = herds.given(herd.matrices, column, is_single_step=herd.is_single_step)
    for name in encoder.levels:
        own = f"random {name}" if name in _TAKEN else name
        terms[own] = Factor(column=encoder.positions[name][-1])
    return terms
