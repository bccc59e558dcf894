"""What is read off a mixed model: each animal's values, and each marker's or input's effect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbrnn import brnn, genetics, kernels
from jbrnn.brnn import Model
from jbrnn.genetics import estimates, herds
from jbrnn.pipeline.table_model import TableModel
from jbrnn.tables.encoding import alleles
from jbrnn.tables.messages import listed, note, setting


class Effects(NamedTuple):
    """Columns that say what each effect is of, and then arrays (effects, traits)."""

    names: dict[str, np.ndarray]
    mean: np.ndarray
    std: np.ndarray


class _Ranked(NamedTuple):
    """The sum of some terms, (animals, traits). The highest value has the rank 1."""

    value: np.ndarray
    reliability: np.ndarray
    rank: np.ndarray


def genetic_terms(model: Model) -> list[str]:
    return list(herds.matrices_of(model))


def of_animals(fitted: TableModel, count: int) -> dict[str, np.ndarray]:
    """Returns arrays by name, with a row for each of that many animals and a column for each trait.

    `reliability` and `rank` are of the breeding value, which is what an animal passes on.
    """
    terms = genetic_terms(fitted.model)
    if not terms or not estimates.has_liability(fitted.model):
        return {}
    total = _ranked(fitted.model, terms, count)
    additive = fitted.additive or fitted.model
    passed_on = [name for name in genetic_terms(additive) if name != herds.GAUSSIAN]
    if herds.GAUSSIAN not in terms or not passed_on:
        return {"genetic_value": total.value, "reliability": total.reliability, "rank": total.rank}
    breeding = _ranked(additive, passed_on, count)
    return {
        "genetic_value": total.value,
        "reliability": breeding.reliability,
        "rank": breeding.rank,
        "additive_value": breeding.value,
        "total_reliability": total.reliability,
        "total_rank": total.rank,
    }


def effects(fitted: TableModel) -> Effects:
    """Returns those of the markers if they are terms, and else those of the inputs."""
    herd = fitted.herd
    if herd is None or herd.reference is None:
        return _of_inputs(fitted)
    names, pairs, chromosomes, positions = zip(*herd.markers, strict=True)
    columns = {"marker": np.array([*map(alleles.stem, names, pairs)], object)}
    if any(chromosomes):
        columns["chromosome"] = np.array(chromosomes, object)
        columns["position"] = np.array(
            ["" if np.isnan(at) else int(at) for at in positions], object
        )
    if any(pairs):
        columns["allele"] = np.array([pair.partition("/")[0] for pair in pairs], object)
    mean, std = herds.marker_effects(fitted.additive or fitted.model, herd.reference)
    return Effects(columns, mean / herd.reference.scale, std / herd.reference.scale)


def _of_inputs(fitted: TableModel) -> Effects:
    """An input that also acts through a nonlinear part has no one effect, and gets NaN."""
    encoder = fitted.encoder
    sources = encoder.sources[: len(encoder.sources) - len(encoder.codes)]
    features = [j for j, source in enumerate(sources) if not source.is_spare]
    linear = of_features(fitted, features)
    is_whole = np.isin(features, encoder.fixed_features) | _is_linear(fitted)
    if not is_whole.all():
        note(
            f"The effects of {listed(linear.names['input'][~is_whole], 4)} are left empty, since a "
            f"slope is only the linear part of them. For slopes, pass {setting('kernel', 'linear')}"
            f" or {setting('fixed')}."
        )
    mean = np.where(is_whole[:, None], linear.mean, np.nan)
    std = np.where(is_whole[:, None], linear.std, np.nan)
    return Effects(linear.names, mean, std)


def _is_linear(fitted: TableModel) -> bool:
    """Returns whether the inputs' `effects` are all that the model does with them."""
    model = fitted.model
    terms = model.terms.kernels
    linear = kernels.Linear, kernels.Factor, kernels.Given
    layers = model.neurons.values() if isinstance(model.neurons, dict) else [model.neurons]
    return not any(layers) and all(isinstance(term, linear) for term in terms)


def of_features(fitted: TableModel, features: Sequence[int]) -> Effects:
    chosen = np.array(features, int)
    names = np.array(fitted.encoder.features, object)
    mean, std = (np.array(each).reshape(len(names), -1) for each in brnn.effects(fitted.model))
    return Effects({"input": names[chosen]}, mean[chosen], std[chosen])


def _ranked(model: Model, terms: Sequence[str], count: int) -> _Ranked:
    x = np.zeros((count, model.x_scaling.scale.shape[-1]))
    x[:, -1] = np.arange(count)
    values = genetics.values(model, x, terms)
    value = np.array(values.value).reshape(count, -1)
    rank = 1 + np.argsort(np.argsort(-value, axis=0, kind="stable"), axis=0)
    return _Ranked(value, np.array(values.reliability).reshape(count, -1), rank)
