"""The interface of a prior, and the built-in ones."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jbrnn.core import checks, parts
from jbrnn.core.parts import Part
from jbrnn.core.trees import PyTree

SHARED = "shared"


@dataclasses.dataclass(frozen=True)
class Group:
    """Arrays of one `name` share an alpha. It has an entry for each index along the `axes`."""

    name: str
    axes: tuple[int, ...] = ()


class Prior(Part):
    """Each weight is normal, with mean 0 and variance 1 / (2 alpha). This one is "layer".

    A subclass replaces `groups`, `update` or both. Its fields are compiled in.
    """

    def groups(self, params: PyTree, layers: PyTree) -> PyTree:
        """Returns a `Group` or a name for each array of `params`, or for a whole branch of them.

        Only the shapes of `params` are known. `layers` has each array's `Group` by layer.
        """
        return layers

    def update(self, name: str, alpha: Array, gamma: Array, squares: Array) -> Array:
        """Returns a group's next alpha, from its gamma and its weights' sum of squares.

        All have alpha's shape. A result that is no positive number leaves alpha as it is.
        """
        return gamma / (2 * squares)


class ByInput(Prior):
    """The prior "input": by layer, but the first layer has an alpha for each input."""


class Shared(Prior):
    """The prior "shared": one alpha for all weights."""

    def groups(self, params: PyTree, layers: PyTree) -> PyTree:
        return SHARED


class ByGroup(Prior):
    """The prior "group": one alpha for the network of each group of inputs."""

    def groups(self, params: PyTree, layers: PyTree) -> PyTree:
        return jax.tree.map(lambda group: group.name.rsplit("/", 1)[0], layers)


class Flat(Shared):
    """The prior "none": alpha is 0, so the fit is by maximum likelihood."""

    def update(self, name: str, alpha: Array, gamma: Array, squares: Array) -> Array:
        return alpha


class Broad(Prior):
    """The prior of a constant beside kernel terms, which is all but flat and stays so."""

    def update(self, name: str, alpha: Array, gamma: Array, squares: Array) -> Array:
        return alpha


class Named(Prior):
    """A user's pytree of names, taken apart so that it can be hashed."""

    names: tuple[str, ...]
    structure: Any

    def groups(self, params: PyTree, layers: PyTree) -> PyTree:
        return jax.tree.unflatten(self.structure, self.names)


BY_NAME = {
    "layer": Prior(),
    SHARED: Shared(),
    "input": ByInput(),
    "group": ByGroup(),
    "none": Flat(),
}


def checked(prior: Prior | str | PyTree) -> Prior:
    """Returns the `prior` argument as a `Prior`."""
    names, structure = jax.tree.flatten(prior)
    if isinstance(prior, Part | type):
        parts.require("prior", prior, Prior, "jbrnn.priors.Shared()")
        return prior  # type: ignore[return-value]
    if jax.tree_util.treedef_is_leaf(structure):
        checks.choice("prior", prior, BY_NAME)
        return BY_NAME[prior]
    bad = [name for name in names if not isinstance(name, str)]
    if bad:
        raise ValueError(f"A pytree given as prior must hold the groups' names, not {bad[0]!r}.")
    return Named(tuple(names), structure)
