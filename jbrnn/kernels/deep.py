"""Deep kernel learning (Wilson et al., 2016): a kernel on what a network makes of each row.

    k(a, b) = kernel([a, g(a)], [b, g(b)])

The built-in g has tanh neurons and linear outputs. Each layer's sums are divided by the root of its
number of inputs, so that one standard normal prior suits all weights.
"""

import dataclasses
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import checks, columns, parts
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree, static
from jbrnn.kernels import fields
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.effects import Indexed
from jbrnn.kernels.fields import Declaration
from jbrnn.kernels.stationary import Matern52
from jbrnn.networks import modules
from jbrnn.networks.dense import Dense, Layers
from jbrnn.networks.network import General, Network

_NEURONS = 32
_FEATURES = 8


class Deep(Kernel):
    """A kernel on the inputs and on a network's features of them. A fit learns both.

    Attributes:
        kernel: One kernel, or a product. Its `columns` count the inputs and then the features.
        neurons, features: The built-in network's hidden layer or layers, and its outputs. The
            defaults are 32 and 8.
        network: Any other `Network` or a Flax NNX module, with any number of outputs.
        params: The network's weights. By default a fit draws them from its key.
        keeps_inputs: With False, the kernel sees the features alone.
        prior_sd: That of the normal prior about 0 on each weight, or None for no prior.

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
        if len(self.kernel.summands()) > 1:
            raise ValueError("Deep takes one kernel or a product. For a sum, add two Deep kernels.")
        if any(isinstance(kernel, Indexed) for kernel in self.kernel.multiplicands()):
            raise ValueError("A Factor or Given reads codes, so multiply the Deep kernel by it.")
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

    def declaration(self, name: str) -> Declaration:
        declaration = super().declaration(name)._replace(in_bulk=name == "params")
        if name == "params":
            return declaration._replace(is_positive=False, prior_sd=self.prior_sd)
        return declaration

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
        encoded = Inputs.as_they_are(self.encode(self.features_of(x)))
        kernel = self.kernel.with_column_positions(encoded.scaled.shape[1], None)
        started = kernel.map_multiplicands(lambda part: part.started_on(encoded, weights))
        return self.replace(kernel=started)

    def covariance_matrix(self, a: Array, b: Array, pairs: PyTree = None) -> Array:
        kernel, features = self._inner(a)
        if b is a:
            return kernel.covariance_matrix(features, features)
        return kernel.covariance_matrix(features, self._inner(b)[1])

    def covariance_diagonal(self, a: Array) -> Array:
        kernel, features = self._inner(a)
        return kernel.covariance_diagonal(features)

    def derivative_products(
        self, a: Array, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        if not self.parameter_count():
            return super().derivative_products(a, pairs, mask, vectors)
        kernel, features = self._inner(a)
        return kernel.derivative_products(features, kernel.reusable_pairs(features), mask, vectors)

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
        kernel = self.kernel.with_column_positions(encoded.shape[1], None)
        return kernel, kernel.features_of(Inputs.as_they_are(encoded))
