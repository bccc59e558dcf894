"""A network's squared error and its derivatives, added up over blocks of rows."""

import functools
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


def outputs(network: Dense | General, params: PyTree, slope: Array, x: Array) -> Array:
    """(n, q). The built-in network's hidden neurons give 1 / (1 + exp(-slope z))."""
    if isinstance(network, Dense):
        params = Layers(*((*(slope * a for a in part[:-1]), part[-1]) for part in params))
    return network.apply(params, x)


class SquaredError(NamedTuple):
    network: Dense | General
    slope: Array
    data: Rows  # Scaled, with y of shape (n, q).
    total_weight: Array  # The sum of the rows' weights.
    tolerance: Array  # For each output, in scaled units.
    constant: Array  # The outputs that the scaling alone predicts.
    block: int

    def evaluate(self, params: PyTree) -> tuple[History, PyTree]:
        """The loss, the rows missed and the gradient, from one pass forward and one back."""

        def term(part: Rows) -> tuple[History, PyTree]:
            predicted, vjp = jax.vjp(*self._forward(part, params))
            errors = jnp.where(self.constant[None], 0, predicted - part.y)
            weighted_errors = part.weights[:, None] * errors
            missed = ~(abs(errors) <= self.tolerance[None]).all(axis=1)
            entry = History(
                jnp.sum(weighted_errors * errors) / 2, jnp.where(missed, part.weights, 0).sum()
            )
            return entry, vjp(weighted_errors / self.total_weight)[0]

        entry, gradient = rows.total(term, self.data, chunk=self.block)
        return entry._replace(loss=entry.loss / self.total_weight), gradient

    def loss(self, params: PyTree) -> Array:
        """For line searches, whose own derivatives would not be added up across shards."""
        import optax

        @jax.custom_jvp
        def value(params: PyTree) -> Array:
            return self.evaluate(params)[0].loss

        @value.defjvp
        def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Array, Array]:
            entry, gradient = self.evaluate(*primals)
            return entry.loss, optax.tree.vdot(gradient, *tangents)

        return value(params)

    def max_curvature(self, params: PyTree) -> Array:
        """The largest eigenvalue of the Gauss-Newton matrix, by the power method."""
        import optax

        def matvec(vector: PyTree, part: Rows) -> PyTree:
            _, jvp = jax.linearize(*self._forward(part, params))
            vector = trees.varying_like(vector, part)
            return jax.linear_transpose(jvp, vector)(part.weights[:, None] * jvp(vector))[0]

        def power_step(_: Array, vector: PyTree) -> PyTree:
            unit = optax.tree.scale(1 / optax.tree.norm(vector) / self.total_weight, vector)
            return rows.total(functools.partial(matvec, unit), self.data, chunk=self.block)

        start = jax.tree.map(
            lambda a: jnp.cos(jnp.cumsum(jnp.ones_like(a))).reshape(a.shape), params
        )
        start = axes.varying_like(start, (start, self.data), self.data.axis)
        return optax.tree.norm(lax.fori_loop(0, 10, power_step, start))

    def _forward(self, part: Rows, params: PyTree) -> tuple[functools.partial, PyTree]:
        function = functools.partial(outputs, self.network, slope=self.slope, x=part.x)
        return function, trees.varying_like(params, part)
