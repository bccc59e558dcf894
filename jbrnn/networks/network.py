"""Any differentiable network, with its Jacobian by automatic differentiation."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.core.jacobian import Jacobian
from jbrnn.core.trees import PyTree, varying_like


@dataclasses.dataclass(frozen=True)
class Network:
    """A function of a pytree of parameters, for `fit(..., network=...)`.

    Make it once and reuse it: a new pair of functions is compiled anew.

    Attributes:
        init: `init(key, x)` gives the starting parameters, all floating-point arrays. x has
            shape (1, p) and the fit's dtype.
        apply: `apply(params, x)` maps scaled rows (n, p) to scaled outputs, (n,) or (n, 1).
            A row's output must not depend on the other rows.

    >>> linear = Network(init=lambda key, x: jnp.zeros(x.shape[1]), apply=lambda w, x: x @ w)
    """

    init: Callable[[Array, Array], PyTree]
    apply: Callable[[PyTree, Array], Array]


class Architecture(Protocol):
    """What a fit asks of a network."""

    def init(self, key: Array, varying: Array) -> PyTree:
        """Starting parameters. `varying` (p,) is 1, or 0 for an input that is constant."""

    def apply(self, params: PyTree, x: Array) -> Array:
        """The outputs, (n,)."""

    def linearize(self, params: PyTree, x: Array) -> tuple[Array, Jacobian]:
        """The outputs, and their Jacobian with respect to the flat parameters."""

    def layers(self, params: PyTree) -> PyTree:
        """A prior group's name for each array of parameters, in a tree of the same order."""

    def occam(self, params: PyTree, effective: PyTree) -> PyTree:
        """A precision for each parameter that stands in for the pull of log|H| / 2 on it.

        `effective` is each parameter's share of gamma.
        """


@dataclasses.dataclass(frozen=True)
class General:
    """A user's `Network`. It assumes no structure, so it is the reference for every short cut."""

    network: Network

    @classmethod
    def of(cls, network: Network) -> "General":
        if not isinstance(network, Network):
            raise ValueError(f"network must be a jbrnn.Network(init, apply), not {network!r}.")
        return cls(network)

    def __str__(self) -> str:
        return "a custom network"

    def init(self, key: Array, varying: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(self.network.init(key, varying[None]))
        if not leaves or not all(jnp.issubdtype(jnp.result_type(a), jnp.floating) for a in leaves):
            raise ValueError(
                "network.init must return a pytree of floating-point arrays. Keep anything that "
                "is not fitted outside the parameters."
            )
        return jax.tree.unflatten(structure, [jnp.asarray(a, varying.dtype) for a in leaves])

    def apply(self, params: PyTree, x: Array) -> Array:
        outputs = self.network.apply(params, x)
        if outputs.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"network.apply must give one output for each row, (n,) or (n, 1), but for x of "
                f"shape {x.shape} it gave {outputs.shape}."
            )
        return outputs.reshape(len(x)).astype(x.dtype)

    def linearize(self, params: PyTree, x: Array) -> tuple[Array, Jacobian]:
        theta, unravel = ravel_pytree(varying_like(params, x))

        def output(theta: Array, row: Array) -> Array:
            return self.apply(unravel(theta), row[None])[0]

        # A row has one output and many parameters, which favours reverse mode.
        rest = jax.vmap(jax.jacrev(output), (None, 0))(theta, x)
        return self.apply(params, x), Jacobian(x[:, :0], x[:, :0], rest)

    def layers(self, params: PyTree) -> PyTree:
        def name(path: jax.tree_util.KeyPath, leaf: Array) -> str:
            own = jax.tree_util.keystr(path, simple=True, separator="/") or "weights"
            return own if leaf.ndim > 1 else "other"

        return jax.tree.map_with_path(name, params)

    def occam(self, params: PyTree, effective: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, params)
