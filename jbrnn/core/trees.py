"""Frozen dataclasses as pytrees, and things done to whole trees."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jbrnn.core import nodes

PyTree: TypeAlias = Any
T = TypeVar("T")


def static(**kwargs: Any) -> Any:
    """Marks a field as hashable metadata: another value means another compilation."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass that JAX can pass through its transforms."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]
    return nodes.register(cls, traced, fixed)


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
    arrays = []
    start = 0
    for shape in shapes:
        end = start + math.prod(shape)
        arrays.append(flat[..., start:end].reshape(flat.shape[:-1] + shape))
        start = end
    return arrays


def shown(result: Any, *names: str) -> str:
    """Returns some fields as text, for a `repr`."""
    return ", ".join(f"{name}={getattr(result, name)}" for name in names)


def where(condition: Array, chosen: T, other: T) -> T:
    """Returns `jnp.where` of two trees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def add(a: T, b: T) -> T:
    """Adds two trees of one structure."""
    return jax.tree.map(jnp.add, a, b)


def total(trees: Iterable[T]) -> T:
    """Returns the sum of at least one array, or of trees of one structure."""
    return functools.reduce(add, trees)


def take(tree: T, index: Any) -> T:
    """Indexes every leaf's leading axis."""
    return jax.tree.map(lambda a: a[index], tree)


def pad_front(array: Array, *counts: int) -> Array:
    """Puts so many zeros before each of the first axes. A negative count takes entries off."""
    counts += (0,) * (array.ndim - len(counts))
    return jax.lax.pad(array, jnp.zeros_like(array, shape=()), [(count, 0, 0) for count in counts])


def cast(tree: T, dtype: DTypeLike) -> T:
    """Converts every leaf."""
    return jax.tree.map(lambda a: a.astype(dtype), tree)


def floats_as(tree: T, dtype: DTypeLike) -> T:
    """Converts the arrays of floats alone."""

    def leaf(a: Any) -> Any:
        if jnp.issubdtype(getattr(a, "dtype", bool), jnp.floating):
            return a.astype(dtype)
        return a

    return jax.tree.map(leaf, tree)


def loop(goes_on: Callable[[T], Array], step: Callable[[T], T], first: T) -> T:
    """Runs `lax.while_loop` for a carry that starts with constants beside the data's own values."""
    return jax.lax.while_loop(goes_on, step, varying_like(first, first))


def zeros_like_result(function: Callable[..., T], *arguments: Any) -> T:
    """Returns zeros in place of a function's result, which is traced and not computed."""

    def zeros(shape: jax.ShapeDtypeStruct) -> Array:
        array = jnp.zeros(shape.shape, shape.dtype)
        varying = () if shape.manual_axis_type is None else tuple(shape.manual_axis_type.varying)
        if varying:
            return jax.lax.pcast(array, varying, to="varying")
        return array

    return jax.tree.map(zeros, jax.eval_shape(function, *arguments))


def zeros_unless(condition: Array, function: Callable[[], T]) -> T:
    """Computes a function only if the condition holds, and otherwise returns zeros like it."""
    traced_once = jax.jit(function)
    return jax.lax.cond(condition, traced_once, lambda: zeros_like_result(traced_once))


def varying_like(tree: T, like: PyTree, *, besides: Collection[Hashable] = ()) -> T:
    """Marks every leaf as varying over each `shard_map` axis that a leaf of `like` varies over.

    A loop's carry must enter with the type that it leaves with, and a derivative with respect
    to a replicated value is silently summed over devices. Outside `shard_map` it does nothing.
    """

    def axes(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    def mark(leaf: Array) -> Array:
        missing = tuple(wanted - axes(leaf))
        if missing:
            return jax.lax.pcast(leaf, missing, to="varying")
        return leaf

    wanted = frozenset[str]().union(*map(axes, jax.tree.leaves(like))).difference(besides)
    return jax.tree.map(mark, tree)


def per_shard(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that knows nothing of `shard_map`'s types, such as a Pallas kernel."""
    arguments = varying_like(arguments, arguments)
    if not jax.typeof(arguments[0]).manual_axis_type.varying:
        return function(*arguments)
    if jax.__version_info__ >= (0, 12):  # Pallas now sets the types aside by itself.
        return varying_like(function(*arguments), arguments)
    spec = jax.sharding.PartitionSpec()
    unchecked = jax.shard_map(
        function, in_specs=spec, out_specs=spec, axis_names=frozenset(), check_vma=False
    )
    return varying_like(unchecked(*arguments), arguments)


@jax.custom_batching.custom_vmap
def in_any(condition: Array) -> Array:
    """Returns whether it holds anywhere in a batch of `vmap`, so that a `cond` runs one branch."""
    return condition


@in_any.def_vmap
def _in_any_batched(_: int, __: Any, conditions: Array) -> tuple[Array, bool]:
    return in_any(conditions.any()), False
