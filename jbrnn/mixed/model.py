"""What `jbrnn.mixed.fit` returns."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jbrnn import storage
from jbrnn.brnn import Model
from jbrnn.core import checks
from jbrnn.core.status import Status
from jbrnn.genetics import Estimate, level_effects
from jbrnn.latent.sparse_iteration import Iterated
from jbrnn.mixed import frames, summary
from jbrnn.pipeline.formula import components, effects, records, variables
from jbrnn.pipeline.formula.components import Components
from jbrnn.pipeline.formula.design import Design
from jbrnn.pipeline.formula.predictions import Fitted
from jbrnn.pipeline.formula.random_part import RESIDUAL, Key
from jbrnn.pipeline.formula.response import BINOMIAL, ORDINAL
from jbrnn.runtime import cache, compiling
from jbrnn.storage.formulas import FormulaRecord, SavedAsFormula


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Within it, programs run in float64 and use the cache."""
    with jax.enable_x64(), cache.enabled():
        yield


class MixedModel(SavedAsFormula):
    """A fitted mixed model. All results are in the traits' own units, or a liability's or log's.

    After a Monte Carlo fit, the first result that needs the effects' errors runs more draws.
    `variances`, `values` and `predict` need none. With several traits or coefficients, a column of
    a frame has their names in front.
    """

    def __init__(
        self, design: Design, model: Model, markers: Mapping[str, Mapping[str, Any]], seed: int
    ) -> None:
        self.design = design
        self._model = model
        self._markers = markers
        self._seed = seed

    @property
    def formula(self) -> str:
        return self.design.formula.text

    @property
    def exact(self) -> bool:
        """Whether the equations were factorized. Otherwise the traces are Monte Carlo estimates."""
        return effects.posterior_of(self._model).factorization.is_exact

    @property
    def status(self) -> Status:
        """Why the fit stopped. Random terms that explain nothing are a result like any other."""
        status = Status(int(self._model.status))
        return Status.CONVERGED if status == Status.NO_SIGNAL else status

    @property
    def epochs(self) -> int:
        return int(self._model.epochs)

    @property
    def dropped(self) -> list[str]:
        """The fixed effects that follow from others, and so have no estimate."""
        return list(self.design.fixed.dropped)

    @property
    def coefficients(self) -> dict[str, list[str]]:
        """Each grouping's random coefficients, in the order of its matrix in `variances`."""
        places = components.places_of(self.design).items()
        return {name: place.grouping.coefficients(self.design.variables) for name, place in places}

    @property
    def variances(self) -> dict[Key, Any]:
        """Each grouping's variance or covariance matrix, and the "residual" one, by any sites."""
        return self._by_component(lambda values: values[..., 0])

    @property
    def variance_errors(self) -> dict[Key, Any]:
        """The standard errors of `variances`, with any Monte Carlo error. Held ones have 0."""
        return self._by_component(lambda values: np.linalg.norm(values[..., 1:], axis=-1))

    @property
    def monte_carlo_errors(self) -> dict[Key, Any] | None:
        """At most how far the draws scatter `variances` about exact REML's, or None if exact."""
        if self.exact:
            return None
        share = effects.posterior_of(self._model).monte_carlo_share
        return {key: share * error for key, error in self.variance_errors.items()}

    @functools.cached_property
    def fixed(self) -> pd.DataFrame:
        """The `estimate` and `error` of each coefficient. Ordered classes have `thresholds`."""
        model = self._with_errors() if self.design.fixed.absorbed else self._model
        with running():
            table = effects.fixed(self.design, model)
        first = self.design.response.family == ORDINAL and self.design.fixed.has_intercept
        columns = {"estimate": table.estimates, "error": table.errors}
        index = pd.Index(table.names, name="coefficient")
        return frames.of(columns, self.design.response.traits, index).iloc[int(first) :]

    @property
    def thresholds(self) -> np.ndarray:
        """Those between ordered classes, on a liability without an intercept."""
        thresholds = np.asarray(self._model.thresholds)
        if not (thresholds.size and self.design.fixed.has_intercept):
            return thresholds
        with running():
            return thresholds - effects.narrow_coefficients(self.design, self._model)[0][0, 0]

    @functools.cached_property
    def random(self) -> dict[str, pd.DataFrame]:
        """For each grouping, each level's `value`, `error`, `reliability` and `rank`."""
        model = self._with_errors()
        by_grouping = {}
        for name, place in components.places_of(self.design).items():
            index = self._labels(name)
            with running():
                levels = effects.levels(self.design, model, place, len(index))
            by_grouping[name] = frames.of_levels(levels, self._prefixes(name), index)
        return by_grouping

    @property
    def markers(self) -> dict[str, pd.DataFrame]:
        """For each grouping with genotypes, each marker's `effect`, `sd`, `z` and `p`."""
        return {
            name: frames.of(
                {title: np.array(table[title], float) for title in ("effect", "sd", "z", "p")},
                self.design.response.traits,
                pd.Index(table["marker"], name="marker"),
            )
            for name, table in self._markers.items()
        }

    @property
    def log_likelihood(self) -> float:
        """REML's log-likelihood, or with `reml=False` the full one."""
        model = self._with_errors()
        with running():
            return effects.log_likelihood(self.design, model)

    @property
    def log_likelihood_error(self) -> float:
        """Its Monte Carlo error, which is 0 for an exact fit."""
        factorization = effects.posterior_of(self._with_errors()).factorization
        if not isinstance(factorization, Iterated) or factorization.errors is None:
            return 0.0
        return float(factorization.errors.log_det_error) / 2

    def values(self, grouping: str) -> pd.DataFrame:
        """Returns the columns of `random` that hold the levels' values, without their errors."""
        place = components.place_of(self.design, grouping)
        index = self._labels(grouping)
        values = effects.values(self.design, self._model, place, len(index))
        return frames.of({"value": values}, self._prefixes(grouping), index)

    def ranking(self, grouping: str, *, lowest_first: bool = False, by: str = "") -> pd.DataFrame:
        """Returns a grouping's frame of `random` from the best level, which has the rank 1.

        Args:
            lowest_first: Whether a low value is best, as for a disease's score.
            by: The column of values to rank by. The default is the first.
        """
        components.place_of(self.design, grouping)
        checks.switch("lowest_first", lowest_first)
        return frames.ranked(self.random[grouping], by, lowest_first=lowest_first)

    def heritability(self, grouping: str, *, within: str | Sequence[str] = ()) -> Estimate:
        """Returns the `value` and `error` of a grouping's share in the variance of one record.

        That is within the fixed effects. `within` names random groupings to leave out too, such as
        the herd. Slopes count with their mean over the records.
        """
        components.place_of(self.design, grouping)
        return self._components.heritability(
            grouping, [within] if isinstance(within, str) else within
        )

    def heritability_of_means(self, grouping: str) -> Any:
        """Returns the generalized heritability of a trial's entries (Cullis et al., 2006).

        It is 1 less the mean variance of the error in a difference between two levels' values,
        over twice their variance.
        """
        if not self.has_heritability_of_means(grouping):
            raise ValueError(
                f"This needs (1 | {grouping}) without a pedigree, beside an intercept. For related "
                "levels, see their reliabilities."
            )
        frame = self.random[grouping]
        mean = frame.filter(regex="reliability$").mean().to_numpy() * len(frame) / (len(frame) - 1)
        return float(mean[0]) if len(mean) == 1 else mean

    def predict(
        self, data: Any, *, pedigree: Mapping[Key, Any] | None = None, random: bool = True
    ) -> pd.Series | pd.DataFrame:
        """Returns each row's mean, for two classes the second's probability, or else each class's.

        Args:
            data: A frame with the right side's columns. A new level of a grouping has the effect 0,
                and a gap in a fixed effect gives NaN.
            pedigree: As in `fit`, with the parents of animals that the model lacks.
            random: False leaves out the random effects, and so needs no groupings.
        """
        frame = variables.as_frame(data, "The data")
        response = self.design.response
        with running():
            fitted = self.fitted(pedigree, needs_errors=not response.is_normal)
            mean = fitted.mean(fitted.design.rows(frame, has_levels=random))
        if response.family == BINOMIAL or mean.shape[1] == 1:
            return pd.Series(mean[:, -1], frame.index, name=response.traits[0])
        return pd.DataFrame(mean, frame.index, list(response.classes or response.traits))

    def predictive(
        self, data: Any, *, level: float = 0.95, pedigree: Mapping[Key, Any] | None = None
    ) -> pd.DataFrame:
        """Returns a new record's `predicted` value, `sd`, `lower` and `upper`, as in `predict`.

        Classes have the probability of each in place of `sd`.
        """
        checks.within("level", level, 0, 1, ends=False)
        frame = variables.as_frame(data, "The data")
        with running():
            fitted = self.fitted(pedigree)
            predictions = fitted.predictions(fitted.design.rows(frame), level)
        return frames.of_predictions(predictions, self.design.response, frame.index)

    def summary(self) -> str:
        """Returns the fit in words and tables."""
        return summary.of(self)

    def __repr__(self) -> str:
        return f"MixedModel({self.formula!r}, {self.design.records:,} records)"

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        """A pickle holds the model's file, since JAX's own would lose float64."""
        file = io.BytesIO()
        storage.save(file, self)
        return _unpickled, (file.getvalue(),)

    # The rest is the package's own, and may change in any release.

    def has_heritability_of_means(self, grouping: str) -> bool:
        place = components.place_of(self.design, grouping)
        is_plain = not place.grouping.has_covariates and self.design.fixed.has_intercept
        return is_plain and self.design.random[place.term].kinship is None

    def fitted(self, pedigree: Any = None, *, needs_errors: bool = True) -> Fitted:
        """Returns the design and the engine's model, with any more animals."""
        fitted = Fitted(self.design, self._with_errors() if needs_errors else self._model)
        return fitted if pedigree is None else fitted.with_more_animals(pedigree)

    def with_more_animals(self, pedigree: Any) -> "MixedModel":
        fitted = self.fitted(pedigree)
        return MixedModel(fitted.design, fitted.model, self._markers, self._seed)

    def as_record(self) -> FormulaRecord:
        markers = json.dumps(self._markers, default=lambda values: values.tolist())
        return FormulaRecord(self._with_errors(), records.text_of(self.design), markers)

    @classmethod
    def of_record(cls, record: FormulaRecord) -> "MixedModel":
        design = records.design_of(record.design, record.model)
        return cls(design, record.model, json.loads(record.markers), seed=0)

    @functools.cached_property
    def _components(self) -> Components:
        with running():
            return Components.of(self.design, self._model)

    def _with_errors(self) -> Model:
        with running():
            self._model = level_effects.with_errors(self._model, compiling.key(self._seed))
        return self._model

    def _labels(self, grouping: str) -> pd.Index:
        term = self.design.random[components.place_of(self.design, grouping).term]
        return term.labels(self.design.variables).rename(grouping)

    def _prefixes(self, grouping: str) -> list[str]:
        return frames.prefixes(self.coefficients[grouping], self.design.response.traits)

    def _by_component(self, part: Callable[[np.ndarray], np.ndarray]) -> dict[Key, Any]:
        """Returns a part of each covariance with its errors. A matrix of one entry is a number."""

        def finished(values: np.ndarray) -> Any:
            matrix = part(values)
            return float(matrix[0, 0]) if matrix.size == 1 else matrix

        design = self.design
        results: dict[Key, Any] = {}
        for name, place in components.places_of(design).items():
            results[name] = finished(
                self._components.of_coefficients(place.term, place.coefficients)
            )
        for t, term in enumerate(design.random):
            if len(term.groupings) > 1:
                results[term.key] = finished(self._components.of_coefficients(t))
        if design.response.is_normal:
            by_site = list(map(finished, self._components.residual))
            results[RESIDUAL] = by_site[0]
            if design.site is not None:
                results[RESIDUAL] = pd.Series(by_site, design.site_levels.rename(design.site))
        return results


def _unpickled(content: bytes) -> MixedModel:
    return storage.load(io.BytesIO(content))
