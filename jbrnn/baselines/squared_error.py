"""A network's squared error and its derivatives, added up over blocks of rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.baselines.results import History
from jbrnn.core import axes, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import General

_POWER_STEPS = 10


def outputs(network: Dense | General, params: PyTree, slope: Array, x: Array) -> Array:
    """Computes the network's outputs, (n, q), for scaled inputs, (n, p).

    The built-in network's hidden neurons give 1 / (1 + exp(-slope z)). That is the plain sigmoid
    of a layer whose weights and biases are multiplied by the slope.
    """

    def with_slope(layers: tuple[Array, ...]) -> tuple[Array, ...]:
        *hidden, last = layers
        return (*(slope * layer for layer in hidden), last)

    if isinstance(network, Dense):
        params = Layers(with_slope(params.weights), with_slope(params.biases))
    return network.apply(params, x)


def total_width(params: PyTree) -> int:
    """Estimates how many numbers a row needs on its way through a network of any kind.

    Each array of parameters is taken for a layer that is as wide as its longest side.
    """
    return sum(max(leaf.shape, default=1) for leaf in jax.tree.leaves(params))


class SquaredError(NamedTuple):
    """The loss sum w |f(x) - y|^2 / (2 sum w), where w is a row's weight.

    Attributes:
        network, slope: What computes f, with the parameters.
        data: The scaled rows, with y of shape (n, q).
        total_weight: The sum of the rows' weights.
        tolerance: The largest error of a row that is not missed, in scaled units, () or (q,).
        is_constant: The outputs that the scaling alone predicts, and that have no error, (q,).
        block: How many rows pass through the network at once.
    """

    network: Dense | General
    slope: Array
    data: Rows
    total_weight: Array
    tolerance: Array
    is_constant: Array
    block: int

    def evaluate(self, params: PyTree) -> tuple[History, PyTree]:
        """Computes the loss with the rows missed, and the gradient, by backpropagation."""

        def of_block(block: Rows) -> tuple[History, PyTree]:
            predicted, backward = jax.vjp(self._forward(block), trees.varying_like(params, block))
            errors = jnp.where(self.is_constant[None], 0, predicted - block.y)
            weighted_errors = block.weights[:, None] * errors
            is_missed = ~(abs(errors) <= self.tolerance[None]).all(axis=1)
            sums = History(
                loss=jnp.sum(weighted_errors * errors) / 2,
                missed=jnp.where(is_missed, block.weights, 0).sum(),
            )
            (gradient,) = backward(weighted_errors / self.total_weight)
            return sums, gradient

        sums, gradient = rows.total(of_block, self.data, chunk=self.block)
        return sums._replace(loss=sums.loss / self.total_weight), gradient

    def loss(self, params: PyTree) -> Array:
        """Computes the loss alone, for an optimizer's line search.

        A line search differentiates it, and JAX's own derivative would not be added up across
        shards. So it is given the gradient of `evaluate`.
        """
        import optax

        @jax.custom_jvp
        def value(params: PyTree) -> Array:
            entry, _ = self.evaluate(params)
            return entry.loss

        @value.defjvp
        def value_and_tangent(
            primals: tuple[PyTree], tangents: tuple[PyTree]
        ) -> tuple[Array, Array]:
            entry, gradient = self.evaluate(*primals)
            return entry.loss, optax.tree.vdot(gradient, *tangents)

        return value(params)

    def max_curvature(self, params: PyTree) -> Array:
        """Computes the largest eigenvalue of the Gauss-Newton matrix, by the power method.

        That matrix is J' W J / sum w, for the Jacobian J and the diagonal W of the rows' weights.
        """
        import optax

        def gauss_newton_product(vector: PyTree, block: Rows) -> PyTree:
            _, jvp = jax.linearize(self._forward(block), trees.varying_like(params, block))
            vector = trees.varying_like(vector, block)
            vjp = jax.linear_transpose(jvp, vector)
            (product,) = vjp(block.weights[:, None] * jvp(vector))
            return product

        def power_step(_: Array, vector: PyTree) -> PyTree:
            scaled = optax.tree.scale(1 / optax.tree.norm(vector) / self.total_weight, vector)
            of_block = functools.partial(gauss_newton_product, scaled)
            return rows.total(of_block, self.data, chunk=self.block)

        def irregular_like(leaf: Array) -> Array:
            """Returns cos(1), cos(2) and so on, which need no key and favour no direction."""
            return jnp.cos(jnp.cumsum(jnp.ones_like(leaf))).reshape(leaf.shape)

        start = jax.tree.map(irregular_like, params)
        start = axes.varying_like(start, (start, self.data), self.data.axis)
        return optax.tree.norm(lax.fori_loop(0, _POWER_STEPS, power_step, start))

    def _forward(self, block: Rows) -> Callable[[PyTree], Array]:
        """Returns the block's outputs as a function of the parameters."""
        return functools.partial(outputs, self.network, slope=self.slope, x=block.x)
