"""`spread`, which maps a function as `jax.vmap` does, and deals the calls out to devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes
from jbrnn.core.trees import PyTree
from jbrnn.distributed import checkpoints, jaxprs
from jbrnn.distributed.jaxprs import Program
from jbrnn.distributed.processes import AXIS, Devices, Processes, explaining_lost_processes
from jbrnn.distributed.shards import DeviceGroup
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
    processes = Processes.of(devices)
    group = DeviceGroup(processes)

    @device.of_data  # It takes the code paths of the devices in the first argument.
    @explaining_lost_processes
    def mapped(_: Sequence[jax.Device], /, *arguments: Any, **settings: Any) -> T:
        def trace_one_call() -> tuple[list[Array], Program, PyTree]:
            stacks, with_slices = _mapped_arrays(arguments, in_axes)

            def one_call(*slices: Array) -> T:
                return function(*with_slices(slices), **settings)

            types = [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype) for stack in stacks]
            return stacks, *jaxprs.trace(one_call, *types)

        stacks, program, result_types = processes.attempt(trace_one_call)
        program, constants = _with_constants_as_inputs(program)
        arrays = [*constants, *stacks]
        if not any(isinstance(array, jax.core.Tracer) for array in arrays):
            processes.require_same(lambda: {"arguments": checkpoints.hash_of_arrays(arrays)})
        results = group.call(_call_for_each_slice, constants, stacks, program=program)
        return jax.tree.unflatten(jax.tree.structure(result_types), group.fetch(results))

    return functools.partial(mapped, processes.local)


def _mapped_arrays(
    arguments: tuple[Any, ...], in_axes: PyTree
) -> tuple[list[Array], Callable[[Sequence[Array]], Any]]:
    """Returns the mapped arrays, with the mapped axis first, and a function for a single call.

    That function takes a slice of each of those arrays, and returns the call's arguments.
    """
    axes_as_tree = in_axes
    if isinstance(in_axes, list):
        axes_as_tree = tuple(in_axes)
    structure: Any
    axis_of_part, structure = jax.tree.flatten(axes_as_tree, is_leaf=lambda axis: axis is None)
    try:
        parts = structure.flatten_up_to(arguments)
    except ValueError:
        raise ValueError(
            f"in_axes, {in_axes}, does not match the {len(arguments)} arguments."
        ) from None

    arrays_and_axes = []
    for part, axis in zip(parts, axis_of_part, strict=True):
        if axis is not None:
            arrays_and_axes += [(array, axis) for array in jax.tree.leaves(part)]
    lengths = {_length_along(array, axis) for array, axis in arrays_and_axes}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [np.shape(array) for array, _ in arrays_and_axes]
        raise ValueError(
            f"The mapped axes must have one length, of at least 1. in_axes is {in_axes}, and the "
            f"mapped arrays have shapes {shapes}."
        )

    def with_slices(slices: Sequence[Array]) -> Any:
        remaining = iter(slices)
        filled = []
        for part, axis in zip(parts, axis_of_part, strict=True):
            if axis is None:
                filled.append(part)
            else:
                filled.append(jax.tree.map(lambda _: next(remaining), part))
        return structure.unflatten(filled)

    stacks = [jnp.moveaxis(jnp.asarray(array), axis, 0) for array, axis in arrays_and_axes]
    return stacks, with_slices


def _length_along(array: Any, axis: int) -> int:
    """Returns an array's length along an axis, or 0 if it has no such axis."""
    shape = np.shape(array)
    if -len(shape) <= axis < len(shape):
        return shape[axis]
    return 0


def _with_constants_as_inputs(program: Program) -> tuple[Program, list[Array]]:
    """Returns a program that takes its constants as its first inputs, and those constants.

    They include the arguments that are not mapped. Large constants would take long to compile.
    """
    inputs = [*program.constants, *program.inputs]
    opened = jaxprs.select(program, program.equations, inputs, program.outputs)
    variables = [variable for variable in opened.inputs if variable in program.constants]
    return opened, [jnp.asarray(program.constants[variable]) for variable in variables]


def _call_for_each_slice(
    constants: list[Array], stacks: list[Array], program: Program
) -> list[Array]:
    def one_call(*slices: Array) -> list[Array]:
        return jaxprs.evaluate(program, [*constants, *slices])

    return axes.batch(one_call, *stacks, over=AXIS)
