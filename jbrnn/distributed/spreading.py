"""Independent work, dealt out to devices."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.core import axes
from jbrnn.core.trees import PyTree
from jbrnn.distributed import checkpoints, jaxprs
from jbrnn.distributed.jaxprs import Program
from jbrnn.distributed.processes import AXIS, Devices, Processes, explaining_lost_processes
from jbrnn.distributed.shards import Copies
from jbrnn.runtime import device

T = TypeVar("T")


def spread(
    function: Callable[..., T], in_axes: PyTree = 0, *, devices: Devices = None
) -> Callable[..., T]:
    """Like `jax.vmap`, but deals the calls out to devices, whatever their number.

    Every device gets all the arguments, and every host all the results. It is compiled at each
    call, so to call it often, wrap it in `jax.jit`.

    Args:
        function: Gives arrays, or a pytree of them. Keyword arguments reach it as they are.
        in_axes: The axis to map over, or one for each argument. None passes one as it is.
        devices: How many to use on each host, or which. The default is all.

    Returns:
        The mapped function. Its results have a leading axis of the mapped length.

    >>> spread(jnp.dot, in_axes=(0, None))(jnp.eye(3), jnp.arange(3.0)).tolist()
    [0.0, 1.0, 2.0]
    """
    copies = Copies(Processes.of(devices))

    @device.of_data
    @explaining_lost_processes
    def mapped(_: Any, /, *arguments: Any, **settings: Any) -> T:
        def traced() -> tuple[list[Any], Any]:
            stacks, filled = _stacks(arguments, in_axes)
            types = (jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in stacks)
            return stacks, jaxprs.trace(lambda *own: function(*filled(own), **settings), *types)

        stacks, (program, results) = copies.processes.attempt(traced)
        # Whole arrays go in as arguments. Compiled in as constants, large ones would take long.
        inputs = [*program.constants, *program.inputs]
        hoisted = jaxprs.select(program, program.equations, inputs, program.outputs)
        arrays = [jnp.asarray(program.constants[a]) for a in hoisted.inputs[: -len(stacks)]], stacks
        if not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(arrays)):
            copies.processes.require_same(lambda: {"arguments": checkpoints.digest(arrays)})
        found = copies.whole(copies.call(_each, *arrays, program=hoisted))
        return jax.tree.unflatten(jax.tree.structure(results), found)

    return functools.partial(mapped, copies.processes.local)


def _stacks(arguments: tuple[Any, ...], in_axes: PyTree) -> tuple[list[Any], Callable[..., Any]]:
    """The mapped arrays with that axis first, and what puts one slice of each among the others."""
    wanted = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    outline: Any
    chosen, outline = jax.tree.flatten(wanted, is_leaf=lambda axis: axis is None)
    try:
        parts = outline.flatten_up_to(arguments)
    except ValueError:
        raise ValueError(
            f"in_axes, {in_axes}, does not match the {len(arguments)} arguments."
        ) from None
    pairs = list(zip(parts, chosen, strict=True))
    found = [(a, axis) for part, axis in pairs if axis is not None for a in jax.tree.leaves(part)]
    sizes = {np.shape(a)[axis] if -np.ndim(a) <= axis < np.ndim(a) else 0 for a, axis in found}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"The mapped axes must have one length, of at least 1. in_axes is {in_axes}, and the "
            f"mapped arrays have shapes {[np.shape(a) for a, _ in found]}."
        )

    def filled(own: tuple[Any, ...]) -> Any:
        slices = iter(own)
        return outline.unflatten(
            part if axis is None else jax.tree.map(lambda _: next(slices), part)
            for part, axis in pairs
        )

    return [jnp.moveaxis(jnp.asarray(a), axis, 0) for a, axis in found], filled


def _each(whole: list[Any], stacks: list[Any], program: Program) -> list[Any]:
    return axes.batch(lambda *own: jaxprs.evaluate(program, [*whole, *own]), *stacks, over=AXIS)
