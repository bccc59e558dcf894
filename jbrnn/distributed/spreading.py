"""Independent work, dealt out to devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jbrnn.core import axes, checks
from jbrnn.distributed.shards import Copies
from jbrnn.distributed.team import AXIS, Devices, Team

T = TypeVar("T")


def spread(
    function: Callable[..., T],
    in_axes: int | Sequence[int | None] = 0,
    *,
    devices: Devices = None,
) -> Callable[..., T]:
    """Like `jax.vmap`, but deals the calls out to devices, whatever their number.

    Every device gets all the arguments, and every host all the results. Keep what this returns:
    it is compiled on its first call.

    Args:
        function: Of arrays, or pytrees of them. Bind other arguments with `functools.partial`.
        in_axes: The axis to map over, or one for each argument. None passes that argument whole.
        devices: How many to use, or which. The default is all, on every host.

    >>> spread(jnp.dot, in_axes=(0, None))(jnp.eye(3), jnp.arange(3.0)).tolist()
    [0.0, 1.0, 2.0]
    """
    place = Copies(Team.of(devices))

    def mapped(*arguments: Any) -> T:
        chosen = tuple(in_axes) if isinstance(in_axes, Sequence) else (in_axes,) * len(arguments)
        if len(chosen) != len(arguments):
            raise ValueError(f"in_axes has {len(chosen)} entries for {len(arguments)} arguments.")
        arguments = jax.tree.map(_as_array, arguments)
        sizes = {
            leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else 0
            for argument, axis in zip(arguments, chosen, strict=True)
            if axis is not None
            for leaf in jax.tree.leaves(argument)
        }
        if len(sizes) != 1 or 0 in sizes:
            shapes = jax.tree.map(jnp.shape, arguments)
            raise ValueError(
                f"The mapped axes must have one length, of at least 1. in_axes is {in_axes} and "
                f"the arguments have shapes {shapes}."
            )
        return place.whole(place.call(_each, arguments, work=function, in_axes=chosen))

    return functools.update_wrapper(mapped, function, updated=())


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else checks.as_numbers("Each argument", leaf)


def _each(arguments: tuple[Any, ...], work: Callable[..., T], in_axes: tuple[int | None, ...]) -> T:
    def leading(argument: Any, axis: int | None) -> Any:
        return None if axis is None else jax.tree.map(lambda a: jnp.moveaxis(a, axis, 0), argument)

    def one(*own: Any) -> T:
        pairs = zip(arguments, own, in_axes, strict=True)
        return work(*(whole if axis is None else part for whole, part, axis in pairs))

    return axes.batch(one, *map(leading, arguments, in_axes), over=AXIS)
