"""A mean function of flat parameters, as a fit sees it.

    m(x) = offset + network(x) + X b

The flat parameters are the network's weights and then the fixed effects b of the columns X. Any
parameters of the likelihood follow those, and are ignored here.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jbrnn.core.trees import PyTree, Unravel, pytree, static
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.networks import fixed, subset
from jbrnn.networks.intercept import Intercept
from jbrnn.networks.network import MeanFunction


@pytree
class Mean:
    """A mean function with all that is needed to evaluate it.

    Attributes:
        unravel: From the flat weights to the function's parameters.
        offset: A constant that is added to the outputs, (q,).
        trained: All of a network's parameters, if they were trained elsewhere.
        background: A function of scaled rows that is added too, and that has no weights.
    """

    function: MeanFunction = static()
    unravel: Unravel = static()
    offset: Array | None = None
    trained: PyTree = None
    background: Partial | None = None

    @property
    def size(self) -> int:
        """The number of weights, m."""
        return self.unravel.size

    @property
    def has_network(self) -> bool:
        return fixed.has_network(self.function)

    @property
    def effects(self) -> int:
        """The number of fixed effects, which are the last weights."""
        return len(fixed.columns_of(self.function)) * self.function.outputs

    def weights(self, params: Array) -> PyTree:
        """Returns all of the function's parameters."""
        if self.trained is None:
            return self.unravel(params)
        _, unravel = subset.flat(self.function, self.trained)
        return unravel(params)

    def outputs(self, params: Array, x: Array) -> Array:
        """Returns m at scaled rows, (n, q)."""
        return self._completed(self.function.apply(self.weights(params), x), x)

    def linearize(self, params: Array, x: Array) -> tuple[Array, Jacobian]:
        """Returns m at scaled rows, and its Jacobian in the weights."""
        outputs, jacobian = self.function.linearize(self.weights(params), x)
        return self._completed(outputs, x), jacobian

    def linear_part(self, held: Array | None) -> "Mean":
        """Returns the mean whose weights are an intercept and the fixed effects.

        The network is held at these parameters, or with None it is left out. The intercept is
        learned only if it stands beside fixed effects already.
        """
        columns = fixed.columns_of(self.function)
        if columns and not self.has_network:
            return self
        function: MeanFunction = Intercept(self.function.outputs, is_learned=False)
        if columns:
            function = fixed.Fixed(function, columns)
        shapes = jax.eval_shape(function.init, None, jax.ShapeDtypeStruct((1,), jnp.float32))
        linear = Mean(function=function, unravel=Unravel.of(shapes), offset=self.offset)
        if held is None:
            return linear
        network = dataclasses.replace(self, offset=None)
        without_effects = held.at[self.size - self.effects : self.size].set(0)
        background = Partial(Mean.outputs, network, without_effects)
        return dataclasses.replace(linear, background=background)

    def linear_params(self, params: Array) -> Array:
        """Returns the flat parameters of `linear_part` from those of this mean."""
        if self.effects and not self.has_network:
            return params
        return jnp.pad(params[self.size - self.effects :], (self.function.outputs, 0))

    def with_linear_params(self, params: Array, linear: Array) -> Array:
        """Returns this mean's flat parameters, with the values that `linear_part` has found."""
        return params.at[self.size - self.effects :].set(linear[self.function.outputs :])

    def _completed(self, outputs: Array, x: Array) -> Array:
        if self.offset is not None:
            outputs += self.offset[None]
        if self.background is not None:
            outputs += self.background(x)
        return outputs
