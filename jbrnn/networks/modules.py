"""A Flax NNX module as a `Network`. Flax is imported only by a user who has such a module."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Network


@dataclasses.dataclass(frozen=True)
class _Arrays:
    """A pytree that is compiled in. Two are equal if they hold the very same arrays."""

    tree: PyTree = dataclasses.field(compare=False, repr=False)
    identities: tuple[int, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "_Arrays":
        return cls(tree, tuple(map(id, jax.tree.leaves(tree))))


@dataclasses.dataclass(frozen=True)
class _Init:
    """A module has its weights already, so they are where a fit starts."""

    params: _Arrays

    def __call__(self, key: Array, x: PyTree) -> PyTree:
        return self.params.tree


@dataclasses.dataclass(frozen=True)
class _Apply:
    """The module's graph, with the state that is not fitted, such as batch statistics."""

    graph: Any
    rest: _Arrays
    call: Callable[[Any, PyTree], Array] | None

    def __call__(self, params: PyTree, x: PyTree) -> Array:
        module = sys.modules["flax.nnx"].merge(self.graph, params, self.rest.tree, copy=True)
        if self.call is None:
            return module(x)
        return self.call(module, x)


def is_module(given: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(given, nnx.Module)


def split(
    module: Any, call: Callable[[Any, PyTree], Array] | None = None
) -> tuple[Network, PyTree]:
    """Returns a copy of the module in evaluation mode as a network, and its `nnx.Param`s.

    Args:
        call: From the module and x to the outputs. The default calls the module.
    """
    nnx = sys.modules["flax.nnx"]
    module = nnx.clone(module)
    module.eval()
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    return Network(_Init(_Arrays.of(params)), _Apply(graph, _Arrays.of(rest), call)), params


def as_network(given: Any) -> Any:
    """Returns a module's network, and anything else as it is."""
    if is_module(given):
        return split(given)[0]
    return given
