"""Fixed effects: columns of x with a linear effect and a flat prior, beside any network."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, columns
from jbrnn.core.trees import PyTree
from jbrnn.linalg.jacobian import Block, Jacobian, identities, row_products
from jbrnn.networks.intercept import Intercept, Zero
from jbrnn.networks.network import Label, MeanFunction


class WithEffects(NamedTuple):
    """The network's parameters, and the fixed effects, (columns, q), in scaled units."""

    network: PyTree
    effects: PyTree


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A network or an intercept, plus a linear function of some columns."""

    network: MeanFunction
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
        design = columns.take(x, self.columns)
        *others, last = jacobian.blocks
        of_effects = row_products(design, identities(f, self.outputs))
        last = Block(sensitivities=jnp.concatenate([last.dense(), of_effects], axis=2))
        return f + design @ params.effects, Jacobian((*others, last))

    def labels(self, params: WithEffects, inputs: int | None) -> WithEffects:
        return WithEffects(self.network.labels(params.network, inputs), Label("other"))

    def occam(self, params: WithEffects, effective: WithEffects) -> WithEffects:
        of_network = self.network.occam(params.network, effective.network)
        return WithEffects(of_network, jnp.zeros_like(params.effects))


def bare(network: Any) -> Any:
    """Returns the function without any fixed effects."""
    if isinstance(network, Fixed):
        return network.network
    return network


def has_network(function: MeanFunction) -> bool:
    """Returns whether the function is more than an intercept and fixed effects."""
    return not isinstance(bare(function), Intercept)


def learns_intercept(function: MeanFunction) -> bool:
    """Returns whether it has an intercept with a flat prior."""
    intercept = bare(function)
    return isinstance(intercept, Intercept) and intercept.is_learned


def is_zero(function: MeanFunction) -> bool:
    """Returns whether it has no constant at all, and so is 0 where any fixed effects' x is."""
    return isinstance(bare(function), Zero)


def columns_of(network: MeanFunction) -> tuple[int, ...]:
    """Returns the columns of its fixed effects."""
    if isinstance(network, Fixed):
        return network.columns
    return ()


def dependent(design: np.ndarray, *, intercept: bool = True) -> dict[int, list[int]]:
    """Returns the columns that any intercept and earlier ones add up to, each with those columns.

    A column that the intercept alone explains is not among them, since a fit ignores it.
    """
    if intercept:
        varying = np.flatnonzero(np.ptp(design, axis=0) > 0)
        centred = design[:, varying] - design[:, varying].mean(axis=0)
    else:
        varying = np.flatnonzero(design.any(axis=0))
        centred = design[:, varying].astype(float)
    centred /= abs(centred).max(axis=0, initial=0)
    centred /= np.linalg.norm(centred, axis=0)
    _, dependencies = dependent_in(centred.T @ centred)
    return {int(varying[j]): varying[others].tolist() for j, others in dependencies.items()}


def dependent_in(gram: np.ndarray) -> tuple[np.ndarray, dict[int, list[int]]]:
    """Finds the same from the Gram matrix of columns whose length is at most 1.

    Returns:
        The inverse Cholesky factor among the independent columns, with zeros for the others, and
        each dependent column with those that it follows from.
    """
    inverse_factor = np.zeros_like(gram)
    dependencies = {}
    for j in range(len(gram)):
        whitened = inverse_factor[:j, :j] @ gram[:j, j]
        coefficients = whitened @ inverse_factor[:j, :j]
        residual = gram[j, j] - whitened @ whitened
        if residual > 1e-10:
            inverse_factor[j, : j + 1] = np.r_[-coefficients, 1] / np.sqrt(residual)
        else:
            dependencies[j] = np.flatnonzero(abs(coefficients) > 1e-6).tolist()
    return inverse_factor, dependencies


def require_estimable(design: np.ndarray, function: MeanFunction, names: checks.Names) -> None:
    """Refuses confounded effects. The design is their columns of the rows that count."""
    positions = columns_of(function)
    intercept = not is_zero(function)
    for j, others in dependent(design, intercept=intercept).items():
        named = [checks.column_name(positions[i], names) for i in (j, *others[:6])]
        raise ValueError(
            f"The fixed effects are confounded: {named[0]} follows from "
            f"{'the constant and ' * intercept}{', '.join(named[1:])}"
            f"{' and more' * (len(others) > 6)}. Leave one of them out."
        )


def without_network(function: MeanFunction) -> MeanFunction:
    """Returns the function of any fixed effects alone, beside which a fit's offset is final."""
    intercept = Intercept(function.outputs, is_learned=False)
    if isinstance(function, Fixed):
        return dataclasses.replace(function, network=intercept)
    return intercept
