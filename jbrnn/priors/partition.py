"""A prior's groups among the flat parameters. The alphas lie in one flat vector, group by group."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn.core import checks, trees
from jbrnn.core.trees import PyTree
from jbrnn.networks.fixed import Fixed
from jbrnn.networks.network import MeanFunction
from jbrnn.priors.base import BY_NAME, ByInput, Flat, Group, Named, Prior

FIXED = "fixed effects"  # The group whose prior is flat, whatever the others' is.


class Run(NamedTuple):
    """Neighbours among the flat parameters that are in one group."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Partition:
    """The groups, as runs in the order of the flat parameters."""

    runs: tuple[Run, ...]
    prior: Prior = BY_NAME["layer"]  # Which stands for any that differs from it only in its runs.

    @classmethod
    def of(cls, prior: Prior, params: PyTree, layers: PyTree) -> "Partition":
        structure: Any
        groups, structure = jax.tree.flatten(prior.groups(params, layers))
        try:
            branches = structure.flatten_up_to(params)
        except (TypeError, ValueError) as error:
            example = jax.tree.map(lambda _: "name", params)
            raise ValueError(
                f"prior must have the parameters' structure, or its upper part: {example}."
            ) from error
        runs: list[Run] = []
        for group, branch in zip(groups, branches, strict=True):
            for leaf in jax.tree.leaves(branch):
                run = _run(group, leaf.shape)
                runs.append(run)
                if len(runs) > 1 and runs[-2].name == run.name and not runs[-2].axes + run.axes:
                    runs[-2:] = [Run(run.name, (runs[-2].shape[0] + leaf.size,), ())]
        plain = type(prior) is Named or (prior in BY_NAME.values() and prior != Flat())
        partition = cls(tuple(runs)) if plain else cls(tuple(runs), prior)
        for name, shape, axes in runs:
            if tuple(shape[axis] for axis in axes) != partition.shapes[name]:
                raise ValueError(f"The arrays of the group {name!r} need alphas of other shapes.")
        return partition

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each group's alpha."""
        return {run.name: tuple(run.shape[axis] for axis in run.axes) for run in self.runs}

    @property
    def has_axes(self) -> bool:
        return any(self.shapes.values())

    @property
    def by_layer_or_input(self) -> bool:
        """Whether each array has one alpha, apart from a first layer's along its inputs."""
        return not self.has_axes or type(self.prior).groups is Prior.groups

    @property
    def improper(self) -> bool:
        return isinstance(self.prior, Flat)

    def precision(self, alpha: Array) -> Array:
        """Returns the diagonal of A, which is each parameter's 2 alpha."""
        named = self.by_name(2 * alpha)
        each = (lax.broadcast_in_dim(named[name], shape, axes) for name, shape, axes in self.runs)
        return jnp.concatenate([a.ravel() for a in each])

    def totals(self, values: Array) -> Array:
        """Adds up one value for each parameter into one for each alpha."""
        sums: dict[str, Array] = {}
        parts = trees.split(values, [run.shape for run in self.runs])
        for (name, shape, axes), part in zip(self.runs, parts, strict=True):
            total = part.sum(tuple(axis for axis in range(len(shape)) if axis not in axes))
            sums[name] = sums[name] + total if name in sums else total
        return self.flat(sums)

    def pooled(self, values: Array) -> Array:
        """Given one value for each alpha, gives each the total of its whole group."""
        named = self.by_name(values)
        return self.flat({name: jnp.full_like(a, a.sum()) for name, a in named.items()})

    def update(self, *flat: Array) -> Array:
        """Returns the prior's `update`, for all groups."""
        named = [self.by_name(values) for values in flat]
        learned = (name for name in self.shapes if name != FIXED)
        updated = {name: self.prior.update(name, *(a[name] for a in named)) for name in learned}
        return self.replaced(flat[0], updated, f"{type(self.prior).__name__}.update's alpha")

    def replaced(
        self, old: Array, alpha: Array | Mapping[str, Array], what: str = "alpha"
    ) -> Array:
        """Returns the alphas with one value for all groups, or with some groups' by name."""
        named = self.by_name(old)
        changes = alpha if isinstance(alpha, Mapping) else dict.fromkeys(named, alpha)
        for name, value in changes.items():
            if name not in named:
                raise ValueError(f"{what} must name the groups {tuple(named)}, not {name!r}.")
            checks.shaped(f"{what}[{name!r}]", value, named[name].shape, ())
            named[name] = jnp.zeros_like(named[name]) + jnp.asarray(value, old.dtype)
        return self.flat(named)

    def by_name(self, values: Array) -> dict[str, Array]:
        """Splits one value for each alpha into the groups."""
        return dict(zip(self.shapes, trees.split(values, [*self.shapes.values()]), strict=True))

    def flat(self, named: Mapping[str, Array]) -> Array:
        def flattened(a: Array, shape: tuple[int, ...]) -> Array:
            return a.reshape(*a.shape[: a.ndim - len(shape)], math.prod(shape))

        return jnp.concatenate([flattened(named[name], s) for name, s in self.shapes.items()], -1)


def of_function(function: MeanFunction, prior: Prior, params: PyTree, inputs: int) -> Partition:
    """Returns a prior's groups among a mean function's parameters, of which it needs the shapes."""
    if isinstance(function, Fixed):
        of_network = of_function(function.network, prior, params.network, inputs)
        effects = Run(FIXED, (params.effects.size,), ())
        return dataclasses.replace(of_network, runs=(*of_network.runs, effects))
    by_input = isinstance(prior, ByInput)
    labels = jax.tree.leaves(function.labels(params, inputs if by_input else None))
    layers = [Group(label.name, () if label.axis is None else (label.axis,)) for label in labels]
    if by_input and not any(group.axes for group in layers):
        raise ValueError(
            'prior="input" needs an array with an axis for the inputs. Let network.init take '
            "that axis's length from x.shape[1]."
        )
    return Partition.of(prior, params, jax.tree.unflatten(jax.tree.structure(params), layers))


def _run(group: Group | str, shape: tuple[int, ...]) -> Run:
    group = Group(group) if isinstance(group, str) else group
    axes = np.ravel(group.axes).tolist() if isinstance(group, Group) else [None]
    if not set(axes) <= set(range(len(shape))):
        raise ValueError(
            f"A prior's groups must give an array of shape {shape} a name, or a Group with some "
            f"of its axes, not {group!r}."
        )
    return Run(group.name, shape if axes else (math.prod(shape),), tuple(sorted(set(axes))))
