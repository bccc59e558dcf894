"""Derivatives that do not exist, and that JAX would otherwise give as a silent 0."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def refused(tree: T, name: str, remedy: str = "") -> T:
    """Returns the same arguments, but a derivative in any of them raises."""

    def rule(*_: Any) -> Any:
        raise ValueError(f"There is no derivative in {name}. {remedy}".strip())

    same = jax.custom_jvp(lambda value: value)
    same.defjvp(rule)
    return jax.tree.map(lambda a: same(a) if isinstance(a, jax.core.Tracer) else a, tree)


def undefined(tree: T, source: Array, message: str) -> T:
    """Returns results that depend on `source`, but that have no derivative in it.

    Reverse mode raises with the message if a gradient passes through them. Forward mode computes
    the derivatives of all results whether they are wanted or not, so there these are NaN.
    """

    def is_float(leaf: Array) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.floating)

    def rule(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        tangent = _undefined.bind(jnp.sum(tangents[1]), message=message)
        return same(*primals), jnp.broadcast_to(tangent, primals[0].shape)

    same = jax.custom_jvp(lambda value, source: value)
    same.defjvp(rule)
    return jax.tree.map(lambda leaf: same(leaf, source) if is_float(leaf) else leaf, tree)


def _not_a_number(tangent: Array, *, message: str) -> Array:
    return tangent * jnp.nan


def _raise(cotangent: Array, tangent: Array, *, message: str) -> Any:
    raise ValueError(message)


_undefined = Primitive("undefined_derivative")
_undefined.def_impl(_not_a_number)
_undefined.def_abstract_eval(lambda tangent, *, message: tangent)
ad.deflinear2(_undefined, _raise)
batching.defvectorized(_undefined)
mlir.register_lowering(_undefined, mlir.lower_fun(_not_a_number, multiple_results=False))
