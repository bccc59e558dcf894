"""Frozen dataclasses as pytrees, and things done to whole trees."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

PyTree: TypeAlias = Any
T = TypeVar("T")


def static(**kwargs: Any) -> Any:
    """Marks a field as hashable metadata: another value means another compilation."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass that JAX can pass through its transforms."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))


@dataclasses.dataclass(frozen=True)
class Unravel:
    """Turns flat vectors, with any leading axes, back into a tree. It can be a static field."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Unravel":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def __call__(self, flat: Array) -> PyTree:
        return jax.tree.unflatten(self.structure, split(flat, self.shapes))


def split(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Cuts arrays of these shapes from the start of the last axis."""
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    pairs = zip(ends, shapes, strict=True)
    return [flat[..., a:b].reshape(flat.shape[:-1] + shape) for (a, b), shape in pairs]


def shown(result: Any, *names: str) -> str:
    """Some fields, for a `repr`."""
    return ", ".join(f"{name}={getattr(result, name)}" for name in names)


def where(condition: Array, chosen: T, other: T) -> T:
    """`jnp.where` over two trees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def take(tree: T, index: Any) -> T:
    """Indexes every leaf's leading axis."""
    return jax.tree.map(lambda a: a[index], tree)


def cast(tree: T, dtype: DTypeLike) -> T:
    return jax.tree.map(lambda a: a.astype(dtype), tree)


def floats_as(tree: T, dtype: DTypeLike) -> T:
    """`cast`, for the arrays of floats alone."""

    def leaf(a: Any) -> Any:
        return a.astype(dtype) if jnp.issubdtype(getattr(a, "dtype", bool), jnp.floating) else a

    return jax.tree.map(leaf, tree)


def loop(goes_on: Callable[[T], Array], step: Callable[[T], T], first: T) -> T:
    """`lax.while_loop`, for a carry that starts with constants beside the data's own values."""
    return jax.lax.while_loop(goes_on, step, varying_like(first, first))


def varying_like(tree: T, like: PyTree, *, besides: Collection[Hashable] = ()) -> T:
    """Marks every leaf as varying over each `shard_map` axis that a leaf of `like` varies over.

    A loop's carry must enter with the type that it leaves with, and a derivative with respect
    to a replicated value is silently summed over devices. Outside `shard_map` it does nothing.
    """

    def axes(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    def mark(leaf: Array) -> Array:
        missing = tuple(wanted - axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    wanted = frozenset[str]().union(*map(axes, jax.tree.leaves(like))).difference(besides)
    return jax.tree.map(mark, tree)


def per_shard(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that knows nothing of `shard_map`'s types, such as a Pallas kernel."""
    arguments = varying_like(arguments, arguments)
    if not jax.typeof(arguments[0]).manual_axis_type.varying:
        return function(*arguments)
    spec = jax.sharding.PartitionSpec()
    unchecked = jax.shard_map(
        function, in_specs=spec, out_specs=spec, axis_names=frozenset(), check_vma=False
    )
    return varying_like(unchecked(*arguments), arguments)


@jax.custom_batching.custom_vmap
def in_any(condition: Array) -> Array:
    """Under `vmap`, whether it holds anywhere in the batch, so that a `cond` runs one branch."""
    return condition


@in_any.def_vmap
def _in_any_batched(_: int, __: Any, conditions: Array) -> tuple[Array, bool]:
    return in_any(conditions.any()), False
