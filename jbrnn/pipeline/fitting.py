"""From a design to the library's model."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jbrnn import brnn, compat
from jbrnn.brnn import Model
from jbrnn.core import padding
from jbrnn.core.checks import Named
from jbrnn.core.labels import Labels
from jbrnn.genetics import herds
from jbrnn.likelihoods import Gaussian, Likelihood, Ordinal
from jbrnn.likelihoods.classes import Classes
from jbrnn.pipeline import architecture, outliers
from jbrnn.pipeline.design import Design
from jbrnn.runtime import compiling
from jbrnn.runtime.progress import Progress
from jbrnn.tables.messages import setting


def fit(design: Design, seed: int, progress: Progress, devices: int, start: Model | None) -> Model:
    """Fits a design, afresh or from a model. Devices share any members, or else the rows."""
    data = design.data
    recipe = design.recipe
    encoder = design.encoder
    if recipe.as_in_r:
        return _as_in_r(design, seed, progress)
    members = recipe.members if start is None else np.size(start.status)
    if design.has_sparse_terms and members < devices:  # Sparse equations are not split.
        devices = 1
    x, weights = _padded(design, to_a_round_size=devices == 1)
    y = padding.padded(design.y, len(x))
    settings: dict[str, Any] = {
        "weights": weights,
        "prior": recipe.prior,
        "solver": recipe.solver,
        "members": recipe.members,
        "options": recipe.options,
        "progress": progress,
        "inducing": recipe.inducing,
    }
    if encoder.animals and recipe.inducing == "auto":
        settings["inducing"] = False
    if design.noise is not None:
        settings["noise"] = padding.padded(design.noise, len(x))
    if np.isnan(y).any():
        settings["observed"] = ~np.isnan(y)
    if start is None:
        settings["likelihood"] = _likelihood(design)
        settings |= architecture.arguments(
            recipe, encoder, data.herd, padding.rows_of(x, len(x)), design.has_sparse_terms
        )
    elif encoder.animals:
        effects = architecture.random_effects(encoder, data.herd)
        settings["start"] = herds.with_kernels(start, effects)
    else:
        settings["start"] = start
    run: Any = brnn.fit
    if devices > 1:
        from jbrnn import distributed

        over = "members" if members >= devices else "rows"
        run = functools.partial(distributed.fit, devices=devices, over=over)
    return run(compiling.key(seed), x, _outcome(design, y), **settings)


def _padded(design: Design, *, to_a_round_size: bool) -> tuple[Named, np.ndarray]:
    """Returns the features with their names, and the weights, after any rows of weight 0."""
    x = Named(design.x, design.encoder.features)
    weights = design.merged.weights
    if design.left_out is not None:
        x = dataclasses.replace(x, values=np.vstack([design.x, design.left_out]))
        weights = np.pad(weights, (0, len(design.left_out)))
    if to_a_round_size:
        return padding.table(x, weights, design.least_rows)
    size = max(len(x), design.least_rows)
    x = dataclasses.replace(x, values=padding.padded(x.values, size))
    return x, np.pad(weights, (0, size - len(weights)))


def _outcome(design: Design, y: np.ndarray) -> Named | np.ndarray:
    """Returns y as `jbrnn.fit` takes it: classes by their labels, and several targets by name."""
    likelihood = design.data.likelihood
    if isinstance(likelihood, Classes):
        return np.array(Labels.of(likelihood.labels or ()).values)[y[:, 0].astype(int)]
    if y.shape[1] == 1:
        return y if design.data.y_is_column else y[:, 0]
    if design.encoder.targets:
        return Named(y, tuple(design.encoder.targets))
    return y


def _likelihood(design: Design) -> Likelihood | None:
    likelihood = design.data.likelihood
    encoder = design.encoder
    if likelihood is not None and encoder.exposure:
        return likelihood.replace(exposure=encoder.positions[encoder.exposure][0])
    is_ours_to_choose = likelihood is None and design.noise is None and not encoder.is_mixed
    if is_ours_to_choose and design.recipe.is_automatic:
        return outliers.noise_for(design.x[:, : design.x.shape[1] - len(encoder.codes)], design.y)
    return likelihood


def _as_in_r(design: Design, seed: int, progress: Progress) -> Model:
    recipe = design.recipe
    likelihood = design.data.likelihood
    layers: Any = (2,) if recipe.neurons is None else recipe.neurons
    is_one_number = likelihood in (None, Gaussian()) and design.y.shape[1] == 1
    if len(layers) != 1 or not (is_one_number or isinstance(likelihood, Ordinal)):
        raise ValueError(
            f"{setting('preset', 'r')} fits one hidden layer to one number, or to ordered classes."
        )
    data = compiling.key(seed), Named(design.x, design.encoder.features), _outcome(design, design.y)
    settings: dict = {"neurons": layers[0], "epochs": recipe.options.epochs, "progress": progress}
    if isinstance(likelihood, Ordinal):
        return compat.brnn_ordinal(*data, likelihood=likelihood, **settings)
    return compat.brnn(*data, **settings)
