"""Deep kernel learning (Wilson et al., 2016): a kernel on what a network makes of each row.

    k(a, b) = kernel([a, g(a)], [b, g(b)])

The built-in g has tanh neurons and linear outputs. Each layer's sums are divided by the root of its
number of inputs, so that one standard normal prior suits all weights.

The features have no lengths of their own. Those would shrink together with the weights, which
would leave the function as it is and the weights without their prior. So the features are measured
in the inputs' length, or in the geometric mean of the inputs' lengths. Without inputs it is held.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, columns, parts
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree, static
from jbrnn.kernels import fields
from jbrnn.kernels.base import Inputs, Kernel, Product, Sum
from jbrnn.kernels.fields import Declaration
from jbrnn.kernels.stationary import Matern52, Stationary
from jbrnn.networks import modules
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import General, Network

_NEURONS = 32
_FEATURES = 8


class Deep(Kernel):
    """A kernel on the inputs and on a network's features of them. A fit learns both.

    Attributes:
        kernel: A single kernel, without columns. With `ard`, each input has a length.
        neurons, features: The built-in network's hidden layer or layers, and its outputs. The
            defaults are 32 and 8.
        network: Any other `Network` or a Flax NNX module, with any number of outputs.
        params: The network's weights. By default a fit draws them from its key.
        keeps_inputs: With False, the kernel sees the features alone.
        prior_sd: That of the normal prior about 0 on each weight, or None for no prior. In a
            network of your own, it is divided by the root of all but an array's last length.

    >>> x = jnp.linspace(0, 1, 15).reshape(5, 3)
    >>> Deep(Matern52(), neurons=4, features=2).init(jax.random.key(0), x)(x, x).shape
    (5, 5)
    """

    kernel: Kernel = dataclasses.field(default_factory=Matern52)
    neurons: int | tuple[int, ...] | None = static(default=None, kw_only=True)
    features: int | None = static(default=None, kw_only=True)
    network: Network | None = static(default=None, kw_only=True)
    params: PyTree = dataclasses.field(default=None, kw_only=True, repr=False)
    keeps_inputs: bool = dataclasses.field(default=True, kw_only=True)
    prior_sd: float | None = static(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.neurons, list):
            object.__setattr__(self, "neurons", tuple(self.neurons))
        if modules.is_module(self.network):
            network, params = modules.split(self.network)
            object.__setattr__(self, "network", network)
            if self.params is None:
                object.__setattr__(self, "params", params)
        if isinstance(self.kernel, Kernel) and self.kernel.variance is not None:
            outer = 1 if self.variance is None else self.variance
            object.__setattr__(self, "variance", outer * self.kernel.variance)
            object.__setattr__(self, "kernel", self.kernel.replace(variance=None))

    def init(self, key: Array, x: Data) -> Self:
        """Returns the kernel with fresh weights for rows like x, (n, p), as a fit would."""
        names = checks.column_names(x)
        x = checks.as_numbers("x", x)
        row = jnp.asarray(x[:1], checks.working_dtype(x)).reshape(1, -1)
        chosen = self.with_column_positions(row.shape[1], names).columns
        return self.replace(params=self.first_params(checks.key(key), columns.take(row, chosen)))

    def first_params(self, key: Array, row: Array) -> PyTree:
        """Returns starting weights for one row of its columns, (1, d)."""
        if self.network is not None:
            return General(self.network).init(key, jnp.ones_like(row[0]))
        sizes = row.shape[1], *self._dense.neurons, self._dense.outputs
        shapes = list(itertools.pairwise(sizes))
        keys = jax.random.split(key, (len(shapes), 2))
        weights = [
            jax.random.normal(keys[i, 0], shape, row.dtype) for i, shape in enumerate(shapes)
        ]
        biases = [
            jax.random.normal(keys[i, 1], (size,), row.dtype) for i, size in enumerate(sizes[1:-1])
        ]
        return Layers(tuple(weights), tuple(biases))

    def encode(self, x: Array) -> Array:
        """Returns what the kernel sees of rows of its columns, (n, d): those and their features."""
        if self.params is None:
            raise ValueError("Deep has no weights yet. Get them by kernel.init(key, x).")
        if self.network is None:
            weights = tuple(layer / math.sqrt(len(layer)) for layer in self.params.weights)
            outputs = self._dense.apply(self.params._replace(weights=weights), x)
        else:
            outputs = self.network.apply(self.params, x)
            if getattr(outputs, "shape", ())[:1] != (len(x),):
                raise ValueError("Deep's network must give one array, with features for each row.")
        outputs = outputs.reshape(len(x), -1).astype(x.dtype)
        if self.keeps_inputs:
            return jnp.concatenate([x, outputs], axis=1)
        return outputs

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.covariance_matrix(a[None], b[None])[0, 0]

    def check_fields(self) -> None:
        parts.require("Deep's kernel", self.kernel, Kernel, "jbrnn.kernels.Matern52()")
        if isinstance(self.kernel, Sum | Product):
            raise ValueError("Deep takes a single kernel. Add two Deep kernels, or multiply them.")
        if self.kernel.columns is not None:
            raise ValueError("Deep's kernel reads all features. Give the columns to Deep itself.")
        if "params" in self.hold and self.params is None:
            raise ValueError('hold="params" keeps the weights that Deep is given. Pass params too.')
        checks.switch("keeps_inputs", self.keeps_inputs)
        if self.prior_sd is not None:
            fields.check_prior_sd(self.prior_sd)
        if self.network is None:
            for size in self._dense.neurons:
                checks.whole_number("neurons", size)
            checks.whole_number("features", self._dense.outputs)
        elif not isinstance(self.network, Network):
            raise ValueError(f"network must be a jbrnn.Network(init, apply), not {self.network!r}.")
        elif self.neurons is not None or self.features is not None:
            raise ValueError("Give Deep neurons and features, or a network, but not both.")
        super().check_fields()

    def inner_kernels(self) -> list[Kernel]:
        return []

    def declaration(self, name: str) -> Declaration:
        declaration = super().declaration(name)._replace(in_bulk=name == "params")
        if name == "params":
            return declaration._replace(is_positive=False, prior_sd=self.prior_sd)
        return declaration

    def map_field(self, name: str, change: Callable[[Any, Declaration], Any]) -> PyTree:
        """A user's network gets the built-in one's prior, as if each layer divided its sums."""
        prior_sd = self.prior_sd
        if name != "params" or self.network is None or prior_sd is None:
            return super().map_field(name, change)

        def of_weights(weights: Any, declaration: Declaration) -> Any:
            fan_in = math.prod(np.shape(weights)[:-1])
            return change(weights, declaration._replace(prior_sd=prior_sd / math.sqrt(fan_in)))

        return super().map_field(name, of_weights)

    @property
    def learned_lengths(self) -> Any:
        return self.kernel.learned_lengths

    @property
    def lacks_length(self) -> bool:
        return self.kernel.lacks_length

    @property
    def learns_more_once_started(self) -> bool:
        return True

    @property
    def has_bulk(self) -> bool:
        return "params" not in self.hold or super().has_bulk

    def with_length_times(self, factor: Array | float) -> Self:
        return self.replace(kernel=self.kernel.with_length_times(factor))

    def with_random_start(self, key: Array, x: Inputs) -> Self:
        if self.params is not None:
            return self
        return self.replace(params=self.first_params(key, self.features_of(x)[:1]))

    def started_on(self, x: Inputs, weights: Array) -> Self:
        inputs = self.features_of(x)
        encoded = Inputs.as_they_are(self.encode(inputs))
        kernel = self.kernel
        if not isinstance(kernel, Stationary):
            return self.replace(kernel=kernel.started_on(encoded, weights))
        if not self.keeps_inputs:
            if self.prior_sd is not None and "params" not in self.hold:
                kernel = kernel.replace(hold=(*kernel.hold, "length"))
            return self.replace(kernel=kernel.started_on(encoded, weights))
        started = self._with_all_lengths(inputs, encoded.scaled).started_on(encoded, weights)
        assert isinstance(started, Stationary)
        if jnp.ndim(started.length):
            started = started.replace(length=started.length[: inputs.shape[1]])
        return self.replace(kernel=started)

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        kernel, features = self._inner(a)
        if b is a:
            return kernel.covariance_matrix(features, features)
        return kernel.covariance_matrix(features, self._inner(b)[1])

    def covariance_diagonal(self, a: Array) -> Array:
        kernel, features = self._inner(a)
        return kernel.covariance_diagonal(features)

    def coordinates(self, a: Array) -> Array:
        kernel, features = self._inner(a)
        return kernel.coordinates(features)

    def derivative_products(
        self, a: Array, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        if not self.parameter_count():
            return super().derivative_products(a, pairs, mask, vectors)
        kernel, features = self._inner(a)
        products = kernel.derivative_products(features, None, mask, vectors)
        if not (self.keeps_inputs and np.ndim(self.learned_lengths)):
            return products
        d = a.shape[1]
        of_inputs, of_features, others = jnp.split(
            products, [d, len(kernel.learned_lengths)], axis=2
        )
        of_lengths = of_inputs + of_features.sum(axis=2, keepdims=True) / d
        return jnp.concatenate([of_lengths, others], axis=2)

    @property
    def draws_whole_functions(self) -> bool:
        return self.kernel.draws_whole_functions

    def draw_function(self, key: Array, a: Array, anchors: Array) -> Array:
        kernel, features = self._inner(a)
        return kernel.draw_function(key, features, self._inner(anchors)[1])

    @property
    def _dense(self) -> Dense:
        neurons = _NEURONS if self.neurons is None else self.neurons
        features = _FEATURES if self.features is None else self.features
        layers = neurons if isinstance(neurons, tuple) else (neurons,)
        return Dense(layers, features, output_bias=False)

    def _inner(self, x: Array) -> tuple[Kernel, PyTree]:
        """Returns the inner kernel, and its features of these rows."""
        encoded = self.encode(x)
        kernel = self._with_all_lengths(x, encoded)
        return kernel, kernel.features_of(Inputs.as_they_are(encoded))

    def _with_all_lengths(self, x: Array, encoded: Array) -> Kernel:
        """Returns the inner kernel with a length for each feature, if it has one for each input."""
        if not self.keeps_inputs:
            return self.kernel
        return with_lengths_for_features(self.kernel, x, encoded.shape[1] - x.shape[1])


def with_lengths_for_features(kernel: Kernel, x: Array, count: int) -> Kernel:
    """Returns a kernel of the inputs x, (n, d), for those inputs and so many features."""
    if not (isinstance(kernel, Stationary) and np.ndim(kernel.length)):
        return kernel
    checks.shaped("The length in a Deep kernel", kernel.length, (), x.shape[1:])
    lengths = jnp.asarray(kernel.length, x.dtype)
    of_features = jnp.full(count, jnp.exp(jnp.log(lengths).mean()))
    return kernel.replace(length=jnp.concatenate([lengths, of_features]))
