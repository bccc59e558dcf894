"""A network that was trained elsewhere, of whose arrays only some may be uncertain."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.core.trees import PyTree, Unravel
from jbrnn.networks.network import General, MeanFunction


@dataclasses.dataclass(frozen=True)
class Zeros:
    """Stands in for a network's `init`, where only the parameters' shapes are needed."""

    unravel: Unravel

    def __call__(self, key: Array, x: PyTree) -> PyTree:
        return self.unravel(jnp.zeros(self.unravel.size))


@dataclasses.dataclass(frozen=True)
class Subset(General):
    """Its Jacobian has the columns of the `chosen` arrays alone."""

    chosen: tuple[bool, ...] = ()

    def __str__(self) -> str:
        return f"{sum(self.chosen)} of the {len(self.chosen)} arrays of a custom network"

    def flat(self, params: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
        leaves, structure = jax.tree.flatten(params)
        theta, unravel = ravel_pytree(jax.tree.leaves(uncertain(self, params)))

        def merged(theta: Array) -> PyTree:
            changed = list(leaves)
            for position, array in zip(np.flatnonzero(self.chosen), unravel(theta), strict=True):
                changed[position] = array
            return jax.tree.unflatten(structure, changed)

        return theta, merged


def uncertain(network: MeanFunction, params: PyTree) -> PyTree:
    """Returns the parameters that a posterior is over, with None in the others' places."""
    if not isinstance(network, Subset):
        return params
    chosen = iter(network.chosen)
    return jax.tree.map(lambda leaf: leaf if next(chosen) else None, params)


def flat(network: MeanFunction, params: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Returns those parameters as a vector, and the way from such a vector back to all."""
    if isinstance(network, General):
        return network.flat(params)
    return ravel_pytree(params)


def chosen(params: PyTree, subset: Any) -> tuple[bool, ...]:
    """Returns which arrays are uncertain, from booleans like `params` or from names."""
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    wanted = [subset] if isinstance(subset, str) else subset
    if isinstance(wanted, list | tuple) and all(isinstance(name, str) for name in wanted):
        matches = np.array([[f"/{part}/" in f"/{name}/" for name in names] for part in wanted])
        if not len(matches) or not matches.any(axis=1).all():
            raise ValueError(f"subset is {subset!r}, but the arrays of params are {names}.")
        return tuple(map(any, matches.T))
    try:
        marks = jax.tree.leaves(jax.tree.broadcast(subset, params))
    except (TypeError, ValueError):
        marks = []
    if not all(isinstance(mark, bool | np.bool_) for mark in marks) or not any(marks):
        raise ValueError(
            "subset must be True or False for each array of params or for a branch of them, with "
            f"at least one True. Or it names some of {names}, or a part of such a path."
        )
    return tuple(map(bool, marks))
