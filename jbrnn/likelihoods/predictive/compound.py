"""A compound distribution: any likelihood, averaged over the outputs' posterior by quadrature."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special
from jax.tree_util import Partial

from jbrnn.core import numerics, quadrature, rows
from jbrnn.core.trees import pytree, static
from jbrnn.likelihoods import tabulation
from jbrnn.likelihoods.noise import Noise
from jbrnn.likelihoods.predictive import bisection
from jbrnn.likelihoods.predictive.base import Predictive
from jbrnn.runtime import device

T = TypeVar("T")

NODES = 1024  # For a mean over several outputs' posterior.
_NEGLIGIBLE = 1e-4  # The weight of the nodes at which a likelihood may have no value.


class RowDistribution(Protocol):
    """What is needed of a likelihood. Each method takes one row."""

    def log_prob(self, y: Array, f: Array, noise: Noise) -> Array: ...

    def mean(self, f: Array, noise: Noise) -> Array: ...

    def std(self, f: Array, noise: Noise) -> Array: ...

    def has_std(self, columns: int) -> bool: ...

    def tails(self, f: Array, noise: Noise) -> Partial: ...


class _Nodes(NamedTuple):
    """The quadrature over one row's outputs, for all members."""

    f: Array
    noise: Noise
    weights: Array

    def map(self, method: Callable[..., Array], *y: Array) -> Array:
        """Returns a method of the likelihood at each node, (nodes, c)."""
        values = jax.vmap(functools.partial(method, *y))(self.f, self.noise)
        return values.reshape(len(values), -1)

    def average(self, values: Array) -> Array:
        """Returns the mean of values, (nodes, c). A few NaN far out in the tails do not count."""
        is_unknown = jnp.isnan(values)
        is_known_enough = self.weights @ is_unknown.astype(values.dtype) < _NEGLIGIBLE
        return jnp.where(is_known_enough, self.weights @ jnp.where(is_unknown, 0, values), jnp.nan)


@pytree
class Compound(Predictive):
    """The compound distribution. Its own arrays have a last axis for the members.

    Attributes:
        output_means: (n, q, members).
        output_factors: The Cholesky factors of the outputs' covariances, (n, q, q, members).
        betas: (n, members).
        targets: How many columns y has.
    """

    output_means: Array
    output_factors: Array
    betas: Array
    likelihood: RowDistribution = static()
    targets: int = static()

    @classmethod
    def of(
        cls, likelihood: RowDistribution, targets: int, means: Array, factors: Array, betas: Array
    ) -> "Compound":
        n, q, members = means.shape
        chex.assert_shape([factors], (n, q, q, members))
        chex.assert_shape([betas], (n, members))

        def moments(nodes: _Nodes) -> tuple[Array, Array]:
            node_means = nodes.map(likelihood.mean)
            mean = nodes.weights @ node_means
            if not likelihood.has_std(targets):  # A caller that wants more than the mean refuses.
                return mean, jnp.full_like(mean, jnp.nan)
            squares = (node_means - mean[None]) ** 2 + nodes.map(likelihood.std) ** 2
            return mean, numerics.safe_sqrt(nodes.average(squares))

        mean, std = _by_row(moments, means, factors, betas)
        return cls(
            mean=mean,
            std=std,
            output_means=means,
            output_factors=factors,
            betas=betas,
            likelihood=likelihood,
            targets=targets,
        )

    def central_quantiles(self, tail: Array) -> tuple[Array, Array]:
        def of_row(nodes: _Nodes, mean: Array, std: Array) -> Array:
            tails = jax.vmap(self.likelihood.tails)(nodes.f, nodes.noise)

            def beyond(y: Array, side: int) -> Array:
                return nodes.average(jax.vmap(lambda of_node: of_node(y, side))(tails))

            scale = jnp.where(jnp.isinf(std), 1, std)
            ends = jnp.stack(bisection.central_quantiles(beyond, tail, mean, scale))
            # A count's distribution jumps at whole numbers, which bisection just misses.
            rounding = 256 * jnp.finfo(std.dtype).eps * (abs(mean) + scale)[None]
            return jnp.where(abs(ends - ends.round()) < rounding, ends.round(), ends)

        ends = self._for_each_row(of_row, self.mean, self.std)
        return ends[:, 0].reshape(self.mean.shape), ends[:, 1].reshape(self.mean.shape)

    def log_density(self, y: Array) -> Array:
        def of_row(nodes: _Nodes, y: Array) -> Array:
            by_node = nodes.map(self.likelihood.log_prob, y)
            return special.logsumexp(by_node, axis=0, b=nodes.weights[:, None])

        densities = self._for_each_row(of_row, y)
        if densities.size < y.size:  # The likelihood gives one for all columns.
            return densities[:, 0]
        return densities.reshape(y.shape)

    def _for_each_row(self, function: Callable[..., T], *like_y: Array) -> T:
        return _by_row(function, self.output_means, self.output_factors, self.betas, *like_y)


def _by_row(
    function: Callable[..., T], means: Array, factors: Array, betas: Array, *like_y: Array
) -> T:
    """Maps `function(nodes, ...)` over the rows of a `Compound`'s arrays, and of any like y."""
    q, members = means.shape[-2:]

    def of_row(means: Array, factors: Array, betas: Array, *like_y: Array) -> T:
        factors = jnp.moveaxis(factors.reshape(q, q, members), -1, 0)
        points, weights = quadrature.about(means.reshape(q, members).T, factors, NODES)
        betas = jnp.tile(betas.ravel(), len(points))
        noise = Noise(betas, thresholds=betas[:, None][:, :0])
        nodes = _Nodes(points.reshape(-1, q), noise, jnp.repeat(weights, members) / members)
        return function(nodes, *map(jnp.ravel, like_y))

    node_count = members * len(quadrature.standard(q, NODES)[1])
    chunk = device.chunk_rows(8 * q * (q + 4 * tabulation.BINS) * node_count)
    arrays = means, factors, betas, *like_y
    return rows.each(lambda part: jax.vmap(of_row)(*part), arrays, chunk=chunk)
