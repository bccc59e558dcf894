"""What is read off a mixed model: each animal's values, and each marker's or input's effect."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jbrnn import brnn, genetics, kernels
from jbrnn.brnn import Model
from jbrnn.core import padding
from jbrnn.genetics import estimates, herds, level_effects, marker_tests
from jbrnn.latent.henderson import FlatPrior
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.likelihoods.counts import Counts
from jbrnn.pipeline import architecture
from jbrnn.pipeline.table_model import TableModel
from jbrnn.posterior import members, outputs
from jbrnn.tables.encoding import alleles
from jbrnn.tables.genotypes import Marker
from jbrnn.tables.messages import listed, note, setting


class Effects(NamedTuple):
    """Columns that say what each effect is of, and then arrays (effects, traits).

    Markers also have each one's test, z and p.
    """

    names: dict[str, np.ndarray]
    mean: np.ndarray
    std: np.ndarray
    z: np.ndarray | None = None
    p: np.ndarray | None = None


class _Ranked(NamedTuple):
    """The sum of some terms, (levels, traits). The best value has the rank 1."""

    value: np.ndarray
    error: np.ndarray
    reliability: np.ndarray
    rank: np.ndarray


def genetic_terms(model: Model) -> list[str]:
    return list(herds.matrices_of(model))


def has_values(model: Model) -> bool:
    """Returns whether each trait has one output, of which more or less is better."""
    return estimates.has_liability(model) or isinstance(model.likelihood, Counts)


def of_animals(
    fitted: TableModel, numbers: np.ndarray, *, lowest_first: bool
) -> dict[str, np.ndarray]:
    """Returns arrays by name, with a row for each of these animals and a column for each trait.

    `reliability` and `rank` are of the breeding value, which is what an animal passes on.
    """
    terms = genetic_terms(fitted.model)
    if not terms or not has_values(fitted.model):
        return {}
    total = _ranked(fitted.model, terms, -1, numbers, lowest_first)
    additive = fitted.additive or fitted.model
    passed_on = [name for name in genetic_terms(additive) if name != herds.GAUSSIAN]
    if herds.GAUSSIAN not in terms or not passed_on:
        return {"genetic_value": total.value, "reliability": total.reliability, "rank": total.rank}
    breeding = _ranked(additive, passed_on, -1, numbers, lowest_first)
    return {
        "genetic_value": total.value,
        "reliability": breeding.reliability,
        "rank": breeding.rank,
        "additive_value": breeding.value,
        "total_reliability": total.reliability,
        "total_rank": total.rank,
    }


def of_random_term(
    fitted: TableModel, column: str | None, *, lowest_first: bool
) -> tuple[Sequence[str], dict[str, np.ndarray]]:
    """Returns the levels of a random effect, or for None the animals, with their values by name."""
    encoder = fitted.encoder
    if not has_values(fitted.model):
        raise ValueError(f"Classes without an order have no best. See {setting('order')}.")
    if column is None:
        model = fitted.additive or fitted.model
        terms = [name for name in genetic_terms(model) if name != herds.GAUSSIAN]
        levels = encoder.animals
        ranked = _ranked(
            model, terms or genetic_terms(model), -1, np.arange(len(levels)), lowest_first
        )
    else:
        levels = encoder.levels[column]
        terms = [architecture.term_of(column)]
        position = encoder.positions[column][-1]
        ranked = _ranked(fitted.model, terms, position, np.arange(len(levels)), lowest_first)
    return levels, ranked._asdict()


def heritability_of_means(fitted: TableModel, column: str) -> np.ndarray:
    """Returns that of Cullis et al. (2006) for each trait, from the levels' mean reliability."""
    levels, values = of_random_term(fitted, column, lowest_first=False)
    return values["reliability"].mean(axis=0) * len(levels) / (len(levels) - 1)


def of_fixed_effects(fitted: TableModel) -> Effects:
    """Returns those of the fixed effects' features, and then of any absorbed effect's levels."""
    features = fitted.encoder.fixed_features
    return _with_absorbed(fitted, of_features(fitted, features))


def effects(fitted: TableModel) -> Effects:
    """Returns those of the markers if they are terms, and else those of the inputs."""
    herd = fitted.herd
    if herd is None or herd.reference is None:
        return _of_inputs(fitted)
    tests = marker_tests.in_herd(fitted.additive or fitted.model, herd.reference)
    note_any_lack_of_tests(tests.sd)
    scale = herd.reference.scale
    return Effects(
        marker_columns(herd.markers), tests.effect / scale, tests.sd / scale, tests.z, tests.p
    )


def marker_columns(markers: Sequence[Marker]) -> dict[str, np.ndarray]:
    """Returns the markers' names, with their places and their counted alleles where known."""
    names, pairs, chromosomes, positions = zip(*markers, strict=True)
    columns = {"marker": np.array([*map(alleles.stem, names, pairs)], object)}
    if any(chromosomes):
        columns["chromosome"] = np.array(chromosomes, object)
        columns["position"] = np.array(
            ["" if np.isnan(at) else int(at) for at in positions], object
        )
    if any(pairs):
        columns["allele"] = np.array([pair.partition("/")[0] for pair in pairs], object)
    return columns


def note_any_lack_of_tests(sd: np.ndarray) -> None:
    if np.isnan(sd).all():
        note("The markers have no sd, z or p, since those need equations that were solved exactly.")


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
    return _with_absorbed(fitted, Effects(linear.names, mean, std))


def _with_absorbed(fitted: TableModel, others: Effects) -> Effects:
    """Adds each level of an absorbed effect but the first, against which they are measured."""
    for name, known in fitted.encoder.absorbed.items():
        member = members.first(fitted.model)
        assert isinstance(member.latent, SparsePosterior)
        grouping, prior = member.latent.equations.with_priors()[-1]
        assert isinstance(prior, FlatPrior)
        mean, covariances, totals, scale = jax.device_get(
            (*level_effects.of(member, grouping), prior.totals, member.y_scaling.scale)
        )
        scale = scale if member.likelihood.has_additive_noise else 1
        units = np.where(totals > 0, scale, np.nan)[: len(known) - 1]
        names = np.array([f"{name}={level}" for level in known[1:]], object)
        std = np.sqrt(np.diagonal(covariances, 0, 1, 2))
        others = Effects(
            {"input": np.concatenate([others.names["input"], names])},
            np.vstack([others.mean, units * mean[: len(names)]]),
            np.vstack([others.std, units * std[: len(names)]]),
        )
    return others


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
    if not len(chosen) and fitted.encoder.absorbed:
        nothing = np.zeros((0, fitted.model.outputs))
        return Effects({"input": names[chosen]}, nothing, nothing)
    mean, std = (np.array(each).reshape(len(names), -1) for each in brnn.effects(fitted.model))
    return Effects({"input": names[chosen]}, mean[chosen], std[chosen])


def _ranked(
    model: Model, terms: Sequence[str], position: int, codes: np.ndarray, lowest_first: bool
) -> _Ranked:
    """Returns the terms' sum for the levels that have these codes in one feature."""
    x = np.zeros((len(codes), model.inputs))
    x[:, position] = codes
    values = padding.in_blocks(
        lambda block: genetics.values(model, block, terms), x, outputs.numbers_per_row(model)
    )
    value, pev, reliability = (np.reshape(each, (len(codes), -1)) for each in values)
    order = np.argsort(value if lowest_first else -value, axis=0, kind="stable")
    return _Ranked(value, np.sqrt(pev), reliability, 1 + np.argsort(order, axis=0))
