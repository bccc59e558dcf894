"""The interface of a form of the latent term.

The outputs are f = m + u, for a mean function m and a Gaussian process u. Given the likelihood's
sites, their targets z are normal with the mean m and the covariance

    V = K + T^-1.

    K   The covariance of u between all rows' outputs.
    T   The sites' precision, which has a block for each row. R'R = T.

T may be singular, and V^-1 = R' (I + R K R')^-1 R is defined all the same. A `Latent` says how V is
factorized, and its `Factorization` solves with V. Values are (n, q, k): k columns, each with an
entry for all n rows and q outputs.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import numerics
from jbrnn.core.parts import TracedPart
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree
from jbrnn.kernels.terms import Terms
from jbrnn.latent.posterior import LatentPosterior
from jbrnn.latent.reduction import Reduction, SolvedReduction
from jbrnn.likelihoods.sites import Marginals
from jbrnn.linalg import block_diagonal
from jbrnn.linalg.jacobian import stacked
from jbrnn.linalg.low_rank import LowRank


class KernelProducts(NamedTuple):
    """K's derivatives times one vector, (n, q).

    Attributes:
        by_term: Each term's kernel matrix, without its variance, times the vector, (T, n, q).
        by_parameter: K's derivative in each parameter times the vector, (n, q, d).
    """

    by_term: Array
    by_parameter: Array


class KernelTraces(NamedTuple):
    """The traces tr(P dK) of a matrix P with K's derivatives.

    Attributes:
        by_term: For each term's variances, (T, c), or for its covariances, (T, q, q).
        by_parameter: For each parameter, (d,).
        by_bulk: For each number of the kernels' bulk.
    """

    by_term: Array
    by_parameter: Array
    by_bulk: Array


class Footprint(NamedTuple):
    """What a form costs, for choosing threads and for refusing what cannot fit.

    Attributes:
        width: That of its widest matrix.
        working, kept: About how many numbers it works with, and how many stay in the model.
        subject, remedy: What a refusal calls it, and what it advises.
    """

    width: int
    working: int
    kept: int
    subject: str
    remedy: str


class FinalPosterior(NamedTuple):
    """The end of a fit whose kernels were held.

    Attributes:
        fitted: The mean of f at the rows, (n, q).
        marginals: f's posterior at the rows, from which a row can be taken out.
        is_checked: The rows at which that is the posterior that predicts, (n,).
        log_evidence_gain: What that posterior's evidence has over the factorization's.
    """

    latent: LatentPosterior
    fitted: Array
    marginals: Marginals
    is_checked: Array
    log_evidence_gain: Array | float = 0.0


@pytree
class Derivatives:
    """K's derivatives in the terms' hyperparameters, by automatic differentiation of a form."""

    form: "Latent"
    terms: Terms
    data: Rows

    def times(self, vector: Array) -> KernelProducts:
        """Returns their products with a vector, (n, q)."""
        chex.assert_shape(vector, (len(self.data.x), None))

        def product(variances: Array, parameters: Array) -> Array:
            return self._product(self._terms_at(variances, parameters), vector)

        def of_term(is_chosen: Array) -> Array:
            return product(jnp.broadcast_to(is_chosen[:, None], variances.shape), parameters)

        variances = self.terms.variances
        parameters = self.terms.flat_parameters()
        by_term = jax.vmap(of_term)(jnp.eye(len(variances), dtype=vector.dtype))
        return KernelProducts(by_term, jax.jacfwd(product, 1)(variances, parameters))

    def along_bulk(self, vector: Array, directions: Array) -> Array:
        """Returns the products of those along some directions of the bulk, (n, q, directions)."""

        def product(bulk: Array) -> Array:
            return self._product(self.terms.with_parameters(bulk, bulk=True), vector)

        _, along = jax.linearize(product, self.terms.flat_parameters(bulk=True))
        return jnp.moveaxis(lax.map(along, directions), 0, 2)

    def gradient(self, function: Callable[[Terms], Array]) -> KernelTraces:
        """Returns the gradient of a function of the terms."""

        def of_hyperparameters(variances: Array, parameters: Array, bulk: Array) -> Array:
            return function(self._terms_at(variances, parameters).with_parameters(bulk, bulk=True))

        terms = self.terms
        point = terms.variances, terms.flat_parameters(), terms.flat_parameters(bulk=True)
        return KernelTraces(*jax.grad(of_hyperparameters, (0, 1, 2))(*point))

    def _product(self, terms: Terms, vector: Array) -> Array:
        return self.form.multiply(terms, vector[:, :, None], self.data)[:, :, 0]

    def _terms_at(self, variances: Array, parameters: Array) -> Terms:
        return dataclasses.replace(self.terms.with_parameters(parameters), variances=variances)


class Factorization(TracedPart):
    """A factorization of V. A subclass gives `solve`, `log_det` and `leverages`.

    Attributes:
        sites: Those that it was made with. `sites.precision` is the diagonal of T, (n, q).
    """

    sites: Any

    @abc.abstractmethod
    def solve(self, rhs: Array) -> Array:
        """Returns V^-1 rhs, for right-hand sides (n, q, k)."""

    @abc.abstractmethod
    def log_det(self) -> Array:
        """Returns log|I + T K|, which is log|V| + log|T|."""

    @abc.abstractmethod
    def leverages(self) -> Array:
        """Returns the diagonal of I - (I + R K R')^-1, with its blocks held as R's are.

        For independent outputs that is (n, q): each site's precision times u's posterior variance.
        """

    def gram(self, columns: Array) -> Array:
        """Returns columns' V^-1 columns, (k, k)."""
        return linalg.symmetrized(stacked(columns).T @ stacked(self.solve(columns)))

    def whiten(self, columns: Array) -> Array:
        """Returns any B with B'B = columns' V^-1 columns, as (rows, outputs, k).

        The default factorizes `gram`. A form with a square root of V^-1 multiplies by it, which is
        quicker and keeps more digits.
        """
        return square_root_of_gram(self.gram(columns))

    def trace_with(self, derivatives: Derivatives, correction: LowRank) -> KernelTraces:
        """Returns tr((V^-1 - correction) dK) for each of K's derivatives dK.

        The default differentiates the form, since tr(V^-1 dK) is the change of `log_det`.
        """
        form = derivatives.form
        data = derivatives.data

        def potential(terms: Terms) -> Array:
            corrected = jnp.vdot(correction.left, form.multiply(terms, correction.right, data))
            return form.factorize(terms, self.sites, data).log_det() - corrected

        return derivatives.gradient(potential)

    def posterior(self, terms: Terms, x: Array, weights: Array, coupling: Array) -> LatentPosterior:
        """Returns u's posterior, given the mean function's weights.

        Args:
            terms, x: Those that were factorized, and the scaled rows.
            weights: V^-1 times the residuals z - m, (n, q).
            coupling: V^-1 times the mean function's Jacobian, (n, q, m).
        """
        chex.assert_equal_shape_prefix([weights, coupling, self.sites.targets], 2)
        return LatentPosterior(
            terms=terms,
            x=x,
            weights=weights.T,
            coupling=coupling.swapaxes(0, 1),
            reduction=self.reduction(),
        )

    def final_posterior(
        self, terms: Terms, x: Array, columns: Array, marginals: Marginals, idle: int
    ) -> FinalPosterior:
        """Returns `posterior` with all that a form computes only once.

        Args:
            columns: The mean function's Jacobian and then the residuals z - m, (n, q, m + 1).
            marginals: f's at the rows, under this factorization.
            idle: So many of the first columns are 0, since their weights move nothing.
        """
        solved = self.solve(columns)
        latent = self.posterior(terms, x, solved[:, :, -1], solved[:, :, :-1])
        return FinalPosterior(latent, marginals.mean, marginals, jnp.ones_like(x[:, 0], bool))

    def reduction(self) -> Reduction:
        """Returns what a model keeps for its error bars. The default is this factorization."""
        return SolvedReduction(self)

    def fitted(self, weights: Array) -> Array:
        """Returns the posterior mean of f at the rows, z - T^-1 weights, for `posterior`'s."""
        covariance = block_diagonal.gram(block_diagonal.transposed(self.sites.sqrt_covariance))
        return self.sites.targets - block_diagonal.times(covariance, weights[:, :, None])[:, :, 0]


def square_root_of_gram(gram: Array) -> Array:
    """Returns B with B'B = gram, as (k, 1, k). The columns may differ vastly in size."""
    norms = numerics.safe_sqrt(jnp.maximum(jnp.diagonal(gram), 0))
    inverse_norms = numerics.safe_divide(1, norms)
    cosines = inverse_norms[:, None] * gram * inverse_norms[None]
    return (block_diagonal.square_root(cosines[None])[0] * norms[None])[:, None]


class Latent(TracedPart):
    """A form of the latent term. A subclass gives `factorize`, and usually `multiply`.

    Its methods get the `terms`, whose `kernels` and `variances`, (T, c), are the current ones, and
    the `data`, whose `x` is the scaled rows. A row of weight 0 holds zeros.
    """

    needs_all_rows: ClassVar[bool] = True  # On every shard, if the rows are split.

    @abc.abstractmethod
    def factorize(self, terms: Terms, sites: Any, data: Rows) -> Factorization:
        """Returns the factorization of V for these terms and sites."""

    def multiply(self, terms: Terms, values: Array, data: Rows) -> Array:
        """Returns K values, (n, q, k). The default evaluates the kernels for all pairs of rows."""
        return terms.weighted_sum(data.x, data.x, values.swapaxes(0, 1))

    def derivatives(self, terms: Terms, data: Rows) -> Derivatives:
        """Returns K's derivatives in the terms' hyperparameters."""
        return Derivatives(form=self, terms=terms, data=data)

    def completed(
        self, posterior: LatentPosterior, columns_of: Callable[[], Array]
    ) -> LatentPosterior:
        """Returns the posterior that a model keeps, from its factorization's `posterior`.

        `columns_of()` gives the mean function's Jacobian and then the residuals, (n, q, m + 1).
        """
        return posterior

    def prepared(self, terms: Terms, data: Rows, raw: Rows) -> "Latent":
        """Returns the form with all that the rounds of a fit share. `raw` is the unscaled data."""
        return self

    def with_independent_outputs(self) -> "Latent":
        """Returns the exact form for the same rows in which the outputs are not correlated."""
        return self

    def sample_size(self, n: int) -> int:
        """Returns how many of n rows the kernels are learned on."""
        return n

    def footprint(self, n: int, q: int, terms: int) -> Footprint:
        """Returns the cost for n rows, q outputs and so many terms, as far as it is known."""
        return Footprint(0, 0, 0, f"{type(self).__name__} on {n:,} rows", "Fit fewer rows.")
