"""The sparse form, for terms of levels: factors, random slopes and pedigrees.

It solves Henderson's equations for the levels' effects, and so never forms a matrix between the
rows or between the animals. `sparse_analysis.py` sets it up on the host.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from jax import Array

from jbrnn.core.rows import Rows
from jbrnn.core.trees import static
from jbrnn.kernels.terms import Terms
from jbrnn.latent import henderson, sparse_terms
from jbrnn.latent.henderson import Equations
from jbrnn.latent.interface import Footprint, Latent
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.latent.reduction import SolvedReduction
from jbrnn.latent.sparse_factorization import Eliminated, HendersonFactorization
from jbrnn.latent.sparse_iteration import Iterated
from jbrnn.latent.sparse_posterior import SparsePosterior
from jbrnn.latent.sparse_terms import SparseDerivatives
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import block_diagonal

DRAWS = 15


class Sparse(Latent):
    """Henderson's sparse equations, for terms that are all `Factor` or `Related`.

    Attributes:
        exact: True for block elimination, and False for conjugate gradients with Monte Carlo
            traces. With None, it is exact where that is quick on the device.
        draws: How many simulated data sets give those traces.
        has_errors: Whether a Monte Carlo fit ends with more draws, for the effects' errors.
    """

    exact: bool | None = static(default=None)
    draws: int = DRAWS
    has_errors: bool = True

    # What the host has found, and then what a fit's rounds share.
    layout: Any = dataclasses.field(default=None, kw_only=True, repr=False)
    pattern: Any = dataclasses.field(default=None, kw_only=True, repr=False)
    distinct: int | None = static(default=None, kw_only=True, repr=False)
    flat_precision: float = static(default=1e-8, kw_only=True, repr=False)
    design: Any = dataclasses.field(default=None, kw_only=True, repr=False)
    places: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> Self:
        return self.for_rows(terms, data.x)

    def for_rows(self, terms: Terms, x: Array) -> Self:
        """Returns the form with the design of scaled rows, and with their blocks' places."""
        design = self.layout.design(x)
        if self.pattern is None:
            return self.replace(design=design)
        structures = [sparse_terms.structure_of(terms, each) for each in self.layout.groupings]
        pairs = henderson.pairs(self.layout, design, structures)
        return self.replace(design=design, places=tuple(self.pattern.places(*p) for p in pairs))

    def equations(self, terms: Terms, sites: AnySites) -> Equations:
        precision = block_diagonal.gram(sites.sqrt_precision)
        flat = self.flat_precision
        return sparse_terms.equations(terms, self.layout, self.design, precision, flat)

    def factorize(self, terms: Terms, sites: AnySites, data: Rows | None) -> HendersonFactorization:
        equations = self.equations(terms, sites)
        if self.pattern is None:
            return Iterated.of(sites, equations, self.draws)
        return Eliminated.of(sites, equations, self.pattern, self.places)

    def multiply(self, terms: Terms, values: Array, data: Rows) -> Array:
        return self.derivatives(terms, data).covariance_times(values)

    def derivatives(self, terms: Terms, data: Rows) -> SparseDerivatives:
        return SparseDerivatives(
            form=self, terms=terms, data=data, layout=self.layout, design=self.design
        )

    def completed(
        self, posterior: LatentPosterior, columns_of: Callable[[], Array]
    ) -> LatentPosterior:
        assert isinstance(posterior.reduction, SolvedReduction)
        factorization = posterior.reduction.factorization
        columns = columns_of()
        solutions = factorization.effects_for(columns)
        return self.posterior(posterior.terms, posterior.x, factorization, columns, solutions)

    def posterior(
        self,
        terms: Terms,
        x: Array,
        factorization: HendersonFactorization,
        columns: Array,
        solutions: Array,
    ) -> SparsePosterior:
        """Returns the posterior from the solutions for the mean's Jacobian and the residuals."""
        weights = factorization.equations.weights(columns, solutions).swapaxes(0, 1)
        return SparsePosterior(
            terms=terms,
            x=x,
            weights=weights[:, :, -1],
            coupling=weights[:, :, :-1],
            reduction=SolvedReduction(factorization),
            columns=columns,
            solutions=solutions,
            distinct=self.distinct,
            flat_precision=self.flat_precision,
        )

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        nodes = self.layout.nodes
        subject = f"Henderson's equations for {nodes * q:,} effects"
        if self.pattern is None:
            working = 8 * (nodes + n) * q * (self.draws + 32 * self.has_errors)
            return Footprint(1, working, 12 * (nodes + n) * q, subject, "Fit fewer records.")
        kept = 3 * self.pattern.size * q**2
        working = 2 * kept + 2 * len(self.pattern.targets) + 8 * n * (q * terms) ** 2
        return Footprint(self.pattern.rest * q, working, kept, subject, "Fit fewer levels.")
