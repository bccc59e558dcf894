"""Any differentiable network, with its Jacobian by automatic differentiation."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.core.row_format import RowFormat
from jbrnn.core.trees import PyTree, varying_like
from jbrnn.linalg.jacobian import Jacobian


@dataclasses.dataclass(frozen=True)
class Network:
    """A function of a pytree of parameters, for `fit(..., network=...)`.

    Make it once and reuse it: a new pair of functions is compiled anew.

    Attributes:
        init: `init(key, x)` gives the starting parameters, all floating-point arrays. x has
            shape (1, p) and the fit's dtype.
        apply: `apply(params, x)` maps scaled rows (n, p) to scaled outputs, (n, q) or (n,).
            A row's outputs must not depend on the other rows.

    An x that is no table reaches both unscaled, in its own structure and shapes. That is an array
    of more axes, integers that the network looks up by, or any pytree of arrays by row.

    >>> linear = Network(init=lambda key, x: jnp.zeros(x.shape[1]), apply=lambda w, x: x @ w)
    """

    init: Callable[[Array, Array], PyTree]
    apply: Callable[[PyTree, Array], Array]


@dataclasses.dataclass(frozen=True)
class Label:
    """An array's layer, by name, and the `axis` along which it meets the inputs."""

    name: str
    axis: int | None = None


class MeanFunction(Protocol):
    """What a fit asks of a network, of fixed effects or of an intercept."""

    @property
    def outputs(self) -> int: ...

    def init(self, key: Array, varying: Array) -> PyTree:
        """Returns starting parameters. `varying` (p,) is 1, or 0 for an input that is constant."""

    def apply(self, params: PyTree, x: Array) -> Array:
        """Returns the outputs, (n, q)."""

    def linearize(self, params: PyTree, x: Array) -> tuple[Array, Jacobian]:
        """Returns the outputs, and their Jacobian with respect to the flat parameters."""

    def labels(self, params: PyTree, inputs: int | None) -> PyTree:
        """Returns a `Label` for each array, by layer, or given the number of inputs by input."""

    def occam(self, params: PyTree, effective: PyTree) -> PyTree:
        """Returns a precision for each parameter that stands in for the gradient of log|H| / 2.

        `effective` is each parameter's part of gamma.
        """


@dataclasses.dataclass(frozen=True)
class General:
    """A user's `Network`. It assumes no structure, so it is the reference for every short cut.

    Attributes:
        row_format: That of the rows which the network takes, if they are no table.
    """

    network: Network
    outputs: int = 1
    row_format: RowFormat | None = dataclasses.field(default=None, kw_only=True)

    def __str__(self) -> str:
        return "a custom network"

    def init(self, key: Array, varying: Array) -> PyTree:
        row = varying[None]
        if self.row_format is not None:
            row = self.row_format.unpacked(jnp.zeros_like(row))
        leaves, structure = jax.tree.flatten(self.network.init(key, row))
        if not leaves or not all(jnp.issubdtype(jnp.result_type(a), jnp.floating) for a in leaves):
            raise ValueError(
                "network.init must return a pytree of floating-point arrays. Keep anything that "
                "is not fitted outside the parameters."
            )
        return jax.tree.unflatten(structure, [jnp.asarray(a, varying.dtype) for a in leaves])

    def apply(self, params: PyTree, x: Array) -> Array:
        given = x if self.row_format is None else self.row_format.unpacked(x)
        outputs = self.network.apply(params, given)
        shape = (len(x), self.outputs)
        if outputs.shape != shape and (*outputs.shape, 1) != shape:
            wanted = "one output" if self.outputs == 1 else f"{self.outputs} outputs"
            raise ValueError(
                f"network.apply must give {wanted} for each row, (n, {self.outputs}), but for x "
                f"of shape {jax.tree.map(jnp.shape, given)} it gave {outputs.shape}."
            )
        return outputs.reshape(shape).astype(x.dtype)

    def linearize(self, params: PyTree, x: Array) -> tuple[Array, Jacobian]:
        theta, unravel = self.flat(varying_like(params, x))

        def outputs(theta: Array, row: Array) -> Array:
            return self.apply(unravel(theta), row[None])[0]

        derivative = jax.jacrev if self.outputs <= len(theta) else jax.jacfwd
        whole = jax.vmap(derivative(outputs), (None, 0))(theta, x)
        return self.apply(params, x), Jacobian.of(whole)

    def flat(self, params: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
        """Returns the uncertain parameters as a vector, and the way back to all of them."""
        return ravel_pytree(params)

    def labels(self, params: PyTree, inputs: int | None) -> PyTree:
        """The arrays that meet the inputs are those that one more input would make longer."""
        wider = params
        if inputs is not None:
            row = jax.ShapeDtypeStruct((inputs + 1,), jax.tree.leaves(params)[0].dtype)
            wider = jax.eval_shape(lambda row: self.init(jax.random.key(0), row), row)

        def label(path: jax.tree_util.KeyPath, leaf: Array, grown: Array) -> Label:
            name = jax.tree_util.keystr(path, simple=True, separator="/") or "weights"
            sizes = zip(leaf.shape, grown.shape, strict=True)
            axis = next((i for i, (a, b) in enumerate(sizes) if a == inputs != b), None)
            return Label(name if leaf.ndim > 1 or axis is not None else "other", axis)

        pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(wider), strict=True)
        return [label(path, leaf, grown) for (path, leaf), grown in pairs]

    def occam(self, params: PyTree, effective: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, params)


def row_format_of(function: MeanFunction) -> RowFormat | None:
    """Returns the format of the rows that a mean function takes, unless they are a table."""
    if isinstance(function, General):
        return function.row_format
    return None
