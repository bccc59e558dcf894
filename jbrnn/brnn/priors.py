"""Gaussian priors on groups of parameters.

A group has one alpha, or one for each input. All of them lie in one flat vector, group by group.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import checks
from jbrnn.core.trees import PyTree
from jbrnn.networks.additive import Additive
from jbrnn.networks.network import Architecture, Label

SHARED = "shared"
KINDS = ("layer", SHARED, "input", "group")


class Tree(NamedTuple):
    """A user's pytree of labels, taken apart so that it can be hashed."""

    names: tuple[str, ...]
    structure: jax.tree_util.PyTreeDef


Choice: TypeAlias = "str | Tree | Prior"


def choice(prior: str | PyTree) -> Choice:
    """Checks the `prior` argument."""
    names, structure = jax.tree.flatten(prior)
    if jax.tree_util.treedef_is_leaf(structure):
        checks.choice("prior", prior, KINDS)
        return prior
    if bad := [name for name in names if not isinstance(name, str)]:
        raise ValueError(f"A pytree given as prior must hold the groups' names, not {bad[0]!r}.")
    return Tree(tuple(names), structure)


class Run(NamedTuple):
    """Neighbours among the flat parameters that are in one group."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # The axis of the inputs, if each has its own alpha.


@dataclasses.dataclass(frozen=True)
class Prior:
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, choice: Choice, network: Architecture, params: PyTree, inputs: int) -> "Prior":
        if isinstance(choice, Prior):
            return choice
        runs: list[Run] = []
        labels = _labels(choice, network, params, inputs)
        for label, leaf in zip(labels, jax.tree.leaves(params), strict=True):
            if label.axis is not None:
                runs.append(Run(label.name, leaf.shape, (label.axis,)))
            elif runs and runs[-1].name == label.name:
                runs[-1] = Run(label.name, (runs[-1].shape[0] + leaf.size,), ())
            else:
                runs.append(Run(label.name, (leaf.size,), ()))
        return cls(tuple(runs))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each group's alpha."""
        return {run.name: tuple(run.shape[axis] for axis in run.axes) for run in self.runs}

    @property
    def by_input(self) -> bool:
        return any(self.shapes.values())

    def precision(self, alpha: Array) -> Array:
        """The diagonal of A: each parameter's 2 alpha."""
        named = self.by_name(2 * alpha)
        return jnp.concatenate(
            [
                lax.broadcast_in_dim(named[name], shape, axes).ravel()
                for name, shape, axes in self.runs
            ]
        )

    def totals(self, values: Array) -> Array:
        """Adds up one value for each parameter into one for each alpha."""
        sums: dict[str, Array] = {}
        parts = _split(values, [run.shape for run in self.runs])
        for (name, shape, axes), part in zip(self.runs, parts, strict=True):
            total = part.sum(tuple(axis for axis in range(len(shape)) if axis not in axes))
            sums[name] = sums[name] + total if name in sums else total
        return self.flat(sums)

    def pooled(self, values: Array) -> Array:
        """Given one value for each alpha, gives each input the total of its whole group."""
        named = self.by_name(values)
        return self.flat({name: jnp.full_like(a, a.sum()) for name, a in named.items()})

    def penalty(self, theta: Array, alpha: Array) -> Array:
        """The prior's term in F: the sum of alpha_g E_g."""
        return self.precision(alpha) @ theta**2 / 2

    def by_name(self, values: Array) -> dict[str, Array]:
        """Splits one value for each alpha into the groups."""
        return dict(zip(self.shapes, _split(values, list(self.shapes.values())), strict=True))

    def flat(self, named: Mapping[str, Array]) -> Array:
        return jnp.concatenate([named[name].ravel() for name in self.shapes])


def _split(values: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    spans = zip(itertools.pairwise(ends), shapes, strict=True)
    return [values[start:end].reshape(shape) for (start, end), shape in spans]


def _labels(choice: str | Tree, network: Architecture, params: PyTree, inputs: int) -> list[Label]:
    """One for each array of parameters."""
    if isinstance(choice, Tree):
        try:
            parts = choice.structure.flatten_up_to(params)
        except (TypeError, ValueError) as error:
            example = jax.tree.map(lambda _: "name", params)
            raise ValueError(
                f"prior must have the parameters' structure, or its upper part: {example}."
            ) from error
        pairs = zip(choice.names, parts, strict=True)
        return [Label(name) for name, part in pairs for _ in jax.tree.leaves(part)]
    labels = jax.tree.leaves(network.labels(params, inputs if choice == "input" else None))
    if choice == "input" and all(label.axis is None for label in labels):
        raise ValueError(
            'prior="input" needs an array with an axis for the inputs. Let network.init take '
            "that axis's length from x.shape[1]."
        )
    if choice == "group":
        if not isinstance(network, Additive):
            raise ValueError('prior="group" needs `groups` of inputs.')
        return [Label(label.name.rsplit("/", 1)[0]) for label in labels]
    return [Label(SHARED)] * len(labels) if choice == SHARED else labels
