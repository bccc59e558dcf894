"""Keeps dataclasses of different classes apart in JAX's caches.

To JAX, two trees have equal structures if their dataclasses have the same fields, whatever their
classes are. A program that was compiled with the methods of one class could then run for another.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def register(cls: type[T], traced: Sequence[str], fixed: Sequence[str]) -> type[T]:
    """Does what `register_dataclass` does, as a kind of node whose class JAX does compare."""
    names = *traced, *fixed
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children = [getattr(node, name) for name in traced]
        metadata = [getattr(node, name) for name in fixed]
        return children, tuple(metadata)

    def flatten_with_keys(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, metadata = flatten(node)
        return list(zip(keys, children, strict=True)), metadata

    def unflatten(metadata: tuple[Any, ...], children: Any) -> T:
        return cls(**dict(zip(names, (*children, *metadata), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def classes(structure: jax.tree_util.PyTreeDef) -> tuple[type, ...]:
    """Returns the class of each node. A key needs them beside the structure of a user's tree."""
    node = structure.node_data()
    if node is None:
        return ()
    below = (cls for child in structure.children() for cls in classes(child))
    return node[0], *below
