"""Fixed effects: columns of x with a linear effect and a flat prior, beside any network."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, columns
from jbrnn.core.jacobian import Block, Jacobian, row_products
from jbrnn.core.trees import PyTree
from jbrnn.networks.network import Architecture, Label


class WithEffects(NamedTuple):
    """The network's parameters, and the fixed effects, (columns, q), in scaled units."""

    network: PyTree
    effects: PyTree


@dataclasses.dataclass(frozen=True)
class Fixed:
    network: Architecture
    columns: tuple[int, ...]

    @property
    def outputs(self) -> int:
        return self.network.outputs

    def __str__(self) -> str:
        return f"{self.network} + {len(self.columns):,} fixed effect{'s' * (len(self.columns) > 1)}"

    def init(self, key: Array, varying: Array) -> WithEffects:
        zeros = jnp.zeros_like(varying, shape=(len(self.columns), self.outputs))
        return WithEffects(self.network.init(key, varying), zeros)

    def apply(self, params: WithEffects, x: Array) -> Array:
        return (
            self.network.apply(params.network, x) + columns.take(x, self.columns) @ params.effects
        )

    def linearize(self, params: WithEffects, x: Array) -> tuple[Array, Jacobian]:
        f, jacobian = self.network.linearize(params.network, x)
        own, (*others, last) = columns.take(x, self.columns), jacobian.blocks
        unit = jnp.zeros_like(f)[:, :, None] + jnp.eye(self.outputs, dtype=x.dtype)[None]
        last = Block(slopes=jnp.concatenate([last.dense(), row_products(own, unit)], axis=2))
        return f + own @ params.effects, Jacobian((*others, last))

    def labels(self, params: WithEffects, inputs: int | None) -> WithEffects:
        return WithEffects(self.network.labels(params.network, inputs), Label("other"))

    def occam(self, params: WithEffects, effective: WithEffects) -> WithEffects:
        own = self.network.occam(params.network, effective.network)
        return WithEffects(own, jnp.zeros_like(params.effects))


def bare(network: Any) -> Any:
    """Without any fixed effects."""
    return network.network if isinstance(network, Fixed) else network


def columns_of(network: Architecture) -> tuple[int, ...]:
    return network.columns if isinstance(network, Fixed) else ()


def dependent(design: np.ndarray) -> dict[int, list[int]]:
    """The columns that a constant and earlier columns add up to, each with those columns.

    A column that is constant by itself is not among them, since a fit ignores it.
    """
    varying = np.flatnonzero(np.ptp(design, axis=0) > 0)
    centred = design[:, varying] - design[:, varying].mean(axis=0)
    centred /= abs(centred).max(axis=0, initial=0)
    centred /= np.linalg.norm(centred, axis=0)
    gram, found = centred.T @ centred, {}
    root = np.zeros_like(gram)  # Of the inverse of its part for the independent columns.
    for j in range(len(gram)):
        half = root[:j, :j] @ gram[:j, j]
        shares, left = half @ root[:j, :j], 1 - half @ half
        if left > 1e-10:
            root[j, : j + 1] = np.r_[-shares, 1] / np.sqrt(left)
        else:
            found[int(varying[j])] = varying[:j][abs(shares) > 1e-6].tolist()
    return found


def require_estimable(design: np.ndarray, own: tuple[int, ...], names: checks.Names) -> None:
    """Checks the rows that count, in the columns `own`."""
    for j, others in dependent(design).items():
        named = [checks.column_name(own[i], names) for i in (j, *others[:6])]
        raise ValueError(
            f"The fixed effects are confounded: {named[0]} follows from the constant and "
            f"{', '.join(named[1:])}{' and more' * (len(others) > 6)}. Leave one of them out."
        )
