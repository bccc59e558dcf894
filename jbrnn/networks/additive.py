"""A sum of dense networks, each over its own group of the inputs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees
from jbrnn.core.columns import take
from jbrnn.core.trees import PyTree
from jbrnn.linalg.jacobian import Block, Jacobian, identities
from jbrnn.networks.dense import Dense
from jbrnn.networks.network import Label


class Parts(NamedTuple):
    """An additive network's parameters: each group's `Layers`, and the one output bias, (q,)."""

    groups: dict[str, PyTree]
    bias: PyTree


class Part(NamedTuple):
    name: str
    columns: tuple[int, ...]
    network: Dense  # Without an output bias.

    def of(self, x: Array) -> Array:
        """Returns this part's columns."""
        return take(x, self.columns)


@dataclasses.dataclass(frozen=True)
class Additive:
    parts: tuple[Part, ...]  # Sorted by name, as a dict's leaves are.
    output_bias: bool = True

    @property
    def outputs(self) -> int:
        return self.parts[0].network.outputs

    def __str__(self) -> str:
        return " + ".join(f"{part.network} on {part.name!r}" for part in self.parts)

    def init(self, key: Array, varying: Array, order: Array | None = None) -> Parts:
        keys = jax.random.split(key, len(self.parts))
        groups = {
            part.name: part.network.init(key, part.of(varying), order)
            for part, key in zip(self.parts, keys, strict=True)
        }
        return Parts(groups, jnp.zeros(self.outputs, varying.dtype) if self.output_bias else None)

    def apply(self, params: Parts, x: Array) -> Array:
        terms = [part.network.apply(params.groups[part.name], part.of(x)) for part in self.parts]
        return _sum(terms, params.bias)

    def linearize(self, params: Parts, x: Array) -> tuple[Array, Jacobian]:
        each = [part.network.linearize(params.groups[part.name], part.of(x)) for part in self.parts]
        blocks = [block for _, jacobian in each for block in jacobian.blocks]
        if self.output_bias:
            blocks.append(Block(sensitivities=identities(x, self.outputs)))
        return _sum([term for term, _ in each], params.bias), Jacobian(tuple(blocks))

    def labels(self, params: Parts, inputs: int | None) -> Parts:
        def within(part: Part) -> PyTree:
            labels = part.network.labels(params.groups[part.name], inputs)
            return jax.tree.map(
                lambda label: Label(f"{part.name}/{label.name}", label.axis), labels
            )

        groups = {part.name: within(part) for part in self.parts}
        return Parts(groups, Label("other") if self.output_bias else None)

    def occam(self, params: Parts, effective: Parts) -> Parts:
        groups = {
            name: network.occam(params.groups[name], effective.groups[name])
            for name, _, network in self.parts
        }
        return Parts(groups, jax.tree.map(jnp.zeros_like, params.bias))


def _sum(terms: list[Array], bias: Array | None) -> Array:
    if bias is None:
        return trees.total(terms)
    return trees.total(terms) + bias[None]
