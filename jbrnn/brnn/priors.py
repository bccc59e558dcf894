"""Gaussian priors on groups of parameters, with one alpha for each group."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Architecture

SHARED = "shared"
KINDS = ("layer", SHARED)


@dataclasses.dataclass(frozen=True)
class Prior:
    """Which group each run of the flat parameters belongs to."""

    names: tuple[str, ...]
    runs: tuple[tuple[int, int], ...]  # (group, length)

    @classmethod
    def of(cls, kind: str, network: Architecture, params: PyTree) -> "Prior":
        leaves = jax.tree.leaves(params)
        shared = [SHARED] * len(leaves)
        labels = shared if kind == SHARED else jax.tree.leaves(network.layers(params))
        names = tuple(dict.fromkeys(labels))
        runs = ((names.index(label), leaf.size) for label, leaf in zip(labels, leaves, strict=True))
        return cls(names, tuple(runs))

    def precision(self, alpha: Array) -> Array:
        """The diagonal of A: each parameter's 2 alpha."""
        return jnp.concatenate([jnp.full(size, 2 * alpha[group]) for group, size in self.runs])

    def totals(self, values: Array) -> Array:
        """Adds up one value for each parameter into one for each group."""
        groups = jnp.concatenate([jnp.full(size, group) for group, size in self.runs])
        return jax.nn.one_hot(groups, len(self.names), dtype=values.dtype, axis=0) @ values

    def penalty(self, theta: Array, alpha: Array) -> Array:
        """The prior's term in F: the sum of alpha_g E_g."""
        return alpha @ self.totals(theta**2)

    def by_name(self, values: Array) -> dict[str, Array]:
        """Splits the last axis into the groups."""
        return {name: values[..., group] for group, name in enumerate(self.names)}
