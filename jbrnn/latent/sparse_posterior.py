"""The posterior of the sparse form, as a table of effects for each grouping.

A prediction looks its levels up, and so costs the same for any number of training rows. A level
that the fit has not seen has its prior, or in a fixed factor the training rows' mean effect.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import numerics
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree, static
from jbrnn.kernels.base import normal_by_row
from jbrnn.latent import sparse_design
from jbrnn.latent.dense import Dense
from jbrnn.latent.henderson import Equations, FlatPrior, RandomPrior
from jbrnn.latent.interface import Latent
from jbrnn.latent.posterior import Conditional, LatentPosterior
from jbrnn.latent.reduction import SolvedReduction
from jbrnn.latent.repeated import Repeated
from jbrnn.latent.sparse_design import Design, Grouping
from jbrnn.latent.sparse_factorization import HendersonFactorization
from jbrnn.latent.traits import Traits
from jbrnn.likelihoods.sites import AnySites
from jbrnn.linalg import batches, block_diagonal


class LevelEffects(NamedTuple):
    """The posterior of one grouping's effects, given the mean function's weights.

    Attributes:
        mean, covariance: (L, k q) and (L, k q, k q).
        jacobian: That of the mean in those weights, (L, k q, m).
    """

    mean: Array
    covariance: Array
    jacobian: Array


@pytree
class SparsePosterior(LatentPosterior):
    """The posterior. Its centres are all training rows.

    Attributes:
        columns: The mean function's Jacobian at those rows, and then the residuals, (n, q, m + 1).
        solutions: The effects that fit those columns, (nodes, q, m + 1).
        shown: The groupings whose sum it describes, or None for all.
        distinct: At least the number of distinct rows, where the host has counted them.
        flat_precision: That of the fixed factors' effects.
    """

    columns: Array
    solutions: Array
    shown: tuple[Grouping, ...] | None = static(default=None)
    distinct: int | None = static(default=None)
    flat_precision: float = static()

    @property
    def factorization(self) -> HendersonFactorization:
        assert isinstance(self.reduction, SolvedReduction)
        return self.reduction.factorization

    @property
    def equations(self) -> Equations:
        return self.factorization.equations

    @property
    def center_count(self) -> int:
        return 32 * len(self.equations.layout.groupings)

    @property
    def monte_carlo_share(self) -> float:
        return self.factorization.share_of_error

    @property
    def rows_when_conditioned(self) -> int:
        return self.distinct or self.x.shape[-2]

    def describe(self) -> str:
        return self.factorization.describe()

    def mean(self, x: Array) -> Array:
        design, shift = self._design_at(x)
        return (design.times(self.solutions[:, :, -1:]) + shift[:, :, -1:])[:, :, 0]

    def at(self, x: Array) -> Conditional:
        design, shift = self._design_at(x)
        solved = design.times(self.solutions) + shift
        covariance = self.factorization.row_covariances(design)
        covariance += self._new_levels_by_row(x)
        mean = solved[:, :, -1]
        return Conditional(mean, covariance, jnp.zeros_like(mean), -solved[:, :, :-1])

    def of_grouping(self, grouping: Grouping) -> LevelEffects:
        """Returns the posterior of all levels of a grouping."""
        solved = grouping.of(self.solutions)
        covariance = self.factorization.level_covariances(grouping)
        return LevelEffects(solved[:, :, -1], covariance, -solved[:, :, :-1])

    def groupings_of(self, *names: str) -> tuple[Grouping, ...]:
        """Returns those of the terms that have these names."""
        random = [grouping for grouping in self._shown if grouping.term is not None]
        named = zip(random, self.terms.names, strict=False)
        return tuple(grouping for grouping, name in named if name in names)

    def only(self, *names: str) -> Self:
        shown = self.groupings_of(*names)
        return dataclasses.replace(self, terms=self.terms.only(*names), shown=shown)

    def between(self, x: Array) -> Array:
        design, _ = self._design_at(x)
        return self.factorization.between_rows(design) + self._new_levels_between(x)

    def sampler(self, x: Array) -> Callable[[Array, Array], Array]:
        """The solution for a right-hand side of the covariance C has the covariance C^-1."""
        design, shift = self._design_at(x)
        coupling = (design.times(self.solutions) + shift)[:, :, :-1]
        equations = self.equations
        sites = self.factorization.sites

        def draw(key: Array, change: Array) -> Array:
            noise_key, new_key, *keys = jax.random.split(key, 2 + len(equations.priors))
            by_grouping = map(_normal_draw, keys, equations.priors)
            effects = sparse_design.joined(list(by_grouping), equations.outputs)
            normals = jax.random.normal(noise_key, (*sites.targets.shape, 1), x.dtype)
            noise = block_diagonal.times(sites.sqrt_covariance, normals)
            rhs = equations.prior_times(effects) - equations.right_hand_sides(noise)
            errors = design.times(self.factorization.solve_equations(rhs))[:, :, 0]
            return errors + self._draw_of_new_levels(new_key, x) - coupling @ change

        return draw

    def with_rows(  # type: ignore[override]
        self, x: Array, sites: AnySites, columns: Array
    ) -> tuple[LatentPosterior, Array]:
        return self._dense().with_rows(x, sites, columns)

    def with_empty_centers(self, count: int) -> LatentPosterior:  # type: ignore[override]
        return self._dense().with_empty_centers(count)

    @property
    def _shown(self) -> tuple[Grouping, ...]:
        return self.shown or self.equations.layout.groupings

    def _design_at(self, x: Array) -> tuple[Design, Array]:
        """Returns W for scaled rows, and what their new fixed levels add to W solutions."""
        design = self.equations.layout.design(x)
        shift = jnp.zeros_like(self.solutions, shape=(len(x), *self.solutions.shape[1:]))
        for grouping, prior in self.equations.with_priors():
            if not isinstance(prior, FlatPrior) or grouping not in self._shown:
                continue
            slot = grouping.first_slot
            has_record = prior.totals.any(axis=1)[design.nodes[slot] - grouping.first_node]
            known = jnp.where(has_record, design.values[slot], 0)
            unknown = design.of_new_levels[slot] + design.values[slot] - known
            design = design._replace(values=design.values.at[slot].set(known))
            shift += unknown[:, None, None] * self._mean_effect(grouping, prior)[None]
        return design.only(list(self._shown)), shift

    def _mean_effect(self, grouping: Grouping, prior: FlatPrior) -> Array:
        """Returns that of a fixed factor, among the training rows of all levels, (q, m + 1)."""
        total = block_diagonal.diagonal(self.equations.precision).sum(axis=0)
        weighted = jnp.sum(prior.totals[:, :, None] * grouping.of(self.solutions), axis=0)
        return numerics.safe_divide(weighted, total[:, None])

    def _new_levels(self, x: Array) -> list[tuple[RandomPrior, Array, Array]]:
        """Returns each term's prior, with the values and the codes of its new levels, (k, n)."""
        design = self.equations.layout.design(x)
        return [
            (
                prior,
                design.only([grouping]).of_new_levels,
                jnp.stack([x[:, slot.level] for slot in grouping.slots]),
            )
            for grouping, prior in self.equations.random()
            if grouping in self._shown
        ]

    def _new_levels_by_row(self, x: Array) -> Array:
        """Returns the prior covariance that each row has from its new levels, (n, q, q)."""
        q = self.equations.outputs
        total = jnp.zeros((len(x), q, q), x.dtype)
        for prior, values, codes in self._new_levels(x):
            covariance = prior.covariance.reshape(len(values), q, len(values), q)
            products = jnp.where(codes[:, None] == codes[None], values[:, None] * values[None], 0)
            total += jnp.einsum("jln,jalb->nab", products, covariance)
        return total

    def _new_levels_between(self, x: Array) -> Array:
        """Returns the same between all rows, (n, q, n, q)."""
        q = self.equations.outputs
        total = jnp.zeros((len(x), q, len(x), q), x.dtype)
        for prior, values, codes in self._new_levels(x):
            covariance = prior.covariance.reshape(len(values), q, len(values), q)
            is_same = codes[:, :, None, None] == codes[None, None]
            products = jnp.where(is_same, values[:, :, None, None] * values[None, None], 0)
            total += jnp.einsum("jnlm,jalb->namb", products, covariance)
        return total

    def _draw_of_new_levels(self, key: Array, x: Array) -> Array:
        """Returns effects from the prior, (n, q), for terms with one coefficient."""
        q = self.equations.outputs
        total = jnp.zeros((len(x), q), x.dtype)
        for i, (prior, values, codes) in enumerate(self._new_levels(x)):
            keys = jax.random.split(jax.random.fold_in(key, i), q)
            normals = jax.vmap(normal_by_row, (0, None))(keys, codes.T)
            total += values.T * (batches.cholesky_each(prior.covariance[None])[0] @ normals).T
        return total

    def _dense(self) -> LatentPosterior:
        """Returns the same posterior with a matrix between its distinct rows, which can grow."""
        if self.terms.absorbed:
            raise ValueError(
                "A model with a fixed effect of many levels takes no more rows. Fit it again."
            )
        sites = self.factorization.sites
        has_record = block_diagonal.diagonal(self.equations.precision).any(axis=1)
        data = Rows(self.x, sites.targets, has_record.astype(self.x.dtype))
        form: Latent = Dense() if self.terms.rank is None else Traits(None)
        form = Repeated(form, self.rows_when_conditioned).prepared(self.terms, data, data)
        factorization = form.factorize(self.terms, sites, data)
        coupling = self.coupling.swapaxes(0, 1)
        return factorization.posterior(self.terms, self.x, self.weights.T, coupling)


def _normal_draw(key: Array, prior: RandomPrior | FlatPrior) -> Array:
    """Returns a grouping's effects from its normal prior, (L, k q, 1)."""
    if isinstance(prior, FlatPrior):
        return prior.draws(key, 1)
    between_levels = prior.structure.normal_draws(key, len(prior.covariance), prior.inverse.dtype)
    factor = batches.cholesky_each(prior.covariance[None])[0]
    return (between_levels @ factor.T)[:, :, None]
