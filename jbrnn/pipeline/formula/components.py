"""The covariances that a formula's fit has found, and the heritabilities that follow from them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jbrnn.brnn import Model
from jbrnn.genetics import Estimate
from jbrnn.latent.henderson import LEAST_SHARE
from jbrnn.pipeline.formula.design import Design
from jbrnn.pipeline.formula.random_part import Grouping
from jbrnn.tables.messages import listed


class Place(NamedTuple):
    """A grouping, with the position of its term and its own coefficients among the term's."""

    term: int
    grouping: Grouping
    coefficients: slice


def places_of(design: Design) -> dict[str, Place]:
    """Returns each grouping's, by name."""
    places = {}
    for t, term in enumerate(design.random):
        start = 0
        for grouping in term.groupings:
            places[grouping.name] = Place(t, grouping, slice(start, start + grouping.width))
            start += grouping.width
    return places


def place_of(design: Design, name: str) -> Place:
    places = places_of(design)
    if not isinstance(name, str) or name not in places:
        if places:
            known = f"Its random terms are {listed(places)}."
        else:
            known = "It has none."
        raise ValueError(f"The model has no random term {name!r}. {known}")
    return places[name]


def units_of(design: Design, model: Model) -> np.ndarray:
    """Returns what takes each of the engine's outputs to the trait's own units, (q,)."""
    if not design.response.is_normal:
        return np.ones(1)
    return np.ravel(jax.device_get(model.y_scaling.scale))


def require_resolved(design: Design, model: Model) -> None:
    """Refuses a fit whose fixed effects leave so little that the variances drown in rounding."""
    if not design.response.is_normal:
        return
    q = len(design.response.traits)
    kernels: tuple = model.terms.kernels
    diagonals = [np.diagonal(jax.device_get(each.covariance), 0, -2, -1) for each in kernels]
    shares = np.concatenate([each.reshape(-1, q) for each in diagonals]).max(axis=0)
    for name in np.array(design.response.traits)[shares < LEAST_SHARE]:
        raise ValueError(
            f"The fixed effects leave under {LEAST_SHARE:g} of the variance of {name}, which is "
            "too little to divide accurately. Subtract their rough values from it first, and keep "
            "them in the formula."
        )


class Components(NamedTuple):
    """The covariances in the traits' units. A last axis has the estimate, then its errors' factor.

    Attributes:
        by_term: Each random term's in its orthonormal basis, (k, q, k, q, 1 + d).
        residual: (sites, q, q, 1 + d). For classes it is the liability's, and for counts it is 0.
    """

    design: Design
    by_term: list[np.ndarray]
    residual: np.ndarray

    @classmethod
    def of(cls, design: Design, model: Model) -> "Components":
        kernels: tuple = model.terms.kernels
        matrices, errors = jax.device_get(
            ([kernel.covariance for kernel in kernels], model.variance_error_factor)
        )
        estimates = np.concatenate([matrix.ravel() for matrix in matrices])
        flat = np.column_stack([estimates, errors[:, 0, 0]])
        *of_terms, of_noise = np.split(flat, np.cumsum([each.size for each in matrices])[:-1])
        scale = units_of(design, model)
        q = len(scale)
        by_term = []
        for term, entries in zip(design.random, of_terms, strict=True):
            k = sum(term.blocks)
            units = scale[:, None, None, None] * scale[:, None]
            by_term.append(units * entries.reshape(k, q, k, q, -1))
        residual = np.outer(scale, scale)[:, :, None] * of_noise.reshape(-1, q, q, flat.shape[1])
        if not design.response.is_normal:
            residual[..., 0] = model.likelihood.noise_on_outputs(model.beta)
        return cls(design, by_term, residual)

    def of_coefficients(self, term: int, coefficients: slice = slice(None)) -> np.ndarray:
        """Returns the covariance of the formula's own coefficients, (k q, k q, 1 + d)."""
        basis = self.design.random[term].basis[coefficients]
        matrix = np.einsum("ij,jalbd,ml->iambd", basis, self.by_term[term], basis)
        return matrix.reshape(len(basis) * matrix.shape[1], -1, matrix.shape[4])

    def heritability(self, name: str, within: Collection[str]) -> Estimate:
        """Returns a grouping's share of a record's variance, without the groupings `within`."""
        if self.design.response.is_count:
            raise ValueError("Counts have no scale of noise, and so no heritability.")
        left_out = [place_of(self.design, each).grouping.name for each in within]
        if name in left_out:
            raise ValueError(f"The heritability of {name!r} cannot be within {name!r} itself.")
        counted = [place for each, place in places_of(self.design).items() if each not in left_out]
        counts = self.design.site_counts
        total = np.einsum("s,saad->ad", counts / counts.sum(), self.residual)
        for place in counted:
            total = total + self._in_a_record(place)
            for other in counted:
                # An animal and its dam are related by a half (Willham, 1972).
                if other.term == place.term and other is not place:
                    between = self.by_term[place.term][place.coefficients.start]
                    total += np.einsum("aad->ad", between[:, other.coefficients.start]) / 2
        part = self._in_a_record(place_of(self.design, name))
        share = part[:, 0] / total[:, 0]
        changes = (part[:, 1:] - share[:, None] * total[:, 1:]) / total[:, :1]
        return Estimate(_squeezed(share), _squeezed(np.linalg.norm(changes, axis=1)))

    def _in_a_record(self, place: Place) -> np.ndarray:
        """Returns a grouping's variance in each trait, averaged over the records, (q, 1 + d)."""
        covariance = self.by_term[place.term][place.coefficients, :, place.coefficients]
        return np.einsum("jajad->ad", covariance)


def _squeezed(by_trait: np.ndarray) -> Any:
    return float(by_trait[0]) if len(by_trait) == 1 else by_trait
