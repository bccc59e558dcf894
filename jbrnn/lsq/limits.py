"""From the `bounds` argument to two flat arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks
from jbrnn.core.trees import PyTree, Unravel


def flat(bounds: Any, start: PyTree, dtype: np.dtype) -> tuple[Array, Array]:
    """Each is like the parameters or their upper part. None, or a key left out, is no bound."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError("bounds must be a pair, (lower, upper), of which each is like params.")
    try:
        sides = [_spread(a, start, b) for a, b in zip(bounds, (-np.inf, np.inf), strict=True)]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "Each of the bounds must be a number, or like params, whose shapes are "
            f"{jax.tree.map(np.shape, start)}: {error}"
        ) from None
    xp: Any = np if _on_host(sides) else jnp
    lower, upper = (xp.concatenate([part.astype(dtype) for part in side]) for side in sides)
    if _on_host(sides):
        _require(lower <= upper, start, "has a lower bound that is not at most its upper one.")
    if _on_host((sides, start)):
        point = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(start)])
        _require((lower <= point) & (point <= upper), start, "starts outside its bounds.")
    return lower, upper


def _spread(bound: Any, branch: PyTree, default: float) -> list[Any]:
    """A flat array for each of the branch's."""
    is_whole = bound is None or np.isscalar(bound) or getattr(bound, "shape", None) == ()
    if hasattr(branch, "shape") or is_whole:
        if isinstance(bound, list | tuple):
            bound = [default if cell is None else cell for cell in bound]
        bound = checks.as_numbers("bounds", default if bound is None else bound)
        xp = np if _on_host(bound) else jnp
        return [xp.broadcast_to(bound, leaf.shape).ravel() for leaf in jax.tree.leaves(branch)]
    if isinstance(bound, Mapping) and isinstance(branch, Mapping):
        unknown = set(bound) - set(branch)
        if unknown:
            raise ValueError(f"it has no {unknown.pop()!r}.")
        bound = jax.tree.map_with_path(
            lambda path, _: bound.get(path[0].key), branch, is_leaf=lambda a: a is not branch
        )
    pairs = zip(
        bound if hasattr(bound, "shape") else _children(bound), _children(branch), strict=True
    )
    return [part for pair in pairs for part in _spread(*pair, default)]


def _children(node: PyTree) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda child: child is not node)


def _require(holds: Any, start: PyTree, fault: str) -> None:
    for path, values in jax.tree.leaves_with_path(Unravel.of(start)(holds)):
        if not values.all():
            index = np.argwhere(~values)[0].tolist() if values.ndim else ""
            raise ValueError(f"params{jax.tree_util.keystr(path)}{index} {fault}")


def _on_host(tree: PyTree) -> bool:
    return not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree))
