"""Runs a program that was written for a mapped axis, with the shards in turn and not side by side.

A fit is written for one shard of the rows, and adds up the shards with `psum`. To such a fit, a
stream's batches are the shards, but only a few of them are in memory at any time. This module
therefore runs the fit's traced program from the host. `jaxprs.py` defines programs, and
`schedule.py` cuts them into stages.

Each of the program's variables gets one of three kinds of value:

- A *shared* value is the same for all batches. It is an ordinary array, which is computed at once.
- A `Column` is an array that each batch has, such as its x. It is only a handle, and is read when
  a pass needs it.
- A `Deferred` value follows from columns. It is not computed, but kept as the equations that lead
  to it. A pass runs those equations for each batch.

The last two are the values *by batch*. A *pass* reads every batch once, and `streams.py` makes the
passes. Each stage's `psum` and `pmax` equations take one pass, and give shared values. A call, a
branch or a loop with a collective inside is driven from Python, by running its programs in the same
way.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core.trees import pytree, static
from jbrnn.distributed import jaxprs, schedule
from jbrnn.distributed.jaxprs import Equation, Program, ScanCounts, Variable, WhileCounts, type_of

Value: TypeAlias = Any  # A shared array, a `Column` or a `Deferred`.


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A handle on an array that each batch has.

    Attributes:
        aval: The shape and dtype of one batch's array.
        source: The name of one of the stream's arrays, or else a list with an array for each batch.
    """

    aval: Any
    source: str | list[Any]


@pytree
class Deferred:
    """The single result of a program, some of whose operands are by batch.

    It is a pytree, whose leaves are the shared arrays and the columns that it depends on.
    """

    program: Program = static()
    operands: list[Value]

    @property
    def aval(self) -> Any:
        """The shape and dtype of one batch's result."""
        return type_of(self.program.outputs[0])


POSITION = Column(jax.ShapeDtypeStruct((), np.int32), "position")  # Each batch's number.


class Passes(Protocol):
    """What the interpreter needs of a stream."""

    def reduce(self, kinds: tuple[str, ...], values: list[Value]) -> list[Array]:
        """Returns each value's "sum" or "max" over the batches, from a single pass."""

    def store(self, value: Deferred) -> Column:
        """Computes a value for every batch, and keeps the results on the host."""


def is_by_batch(value: Value) -> bool:
    """Returns whether a value differs between the batches."""
    return isinstance(value, Column | Deferred)


def compute(value: Value) -> Array:
    """Computes a value whose columns have been replaced by the arrays of one batch."""
    if not isinstance(value, Deferred):
        return value
    operands = [compute(operand) for operand in value.operands]
    (result,) = jaxprs.evaluate(value.program, operands)
    return result


def run(program: Program, arguments: Sequence[Value], passes: Passes) -> list[Value]:
    """Returns the values of a program's outputs, for these values of its inputs."""
    scope = _Scope(program, arguments)
    for stage in schedule.stages(program):
        scope.compute_shared_results(stage)
        if stage.reductions:
            _run_reductions(stage.reductions, scope, passes)
        for equation in stage.controls:
            run_control = _CONTROLS[equation.kind]
            results = run_control(equation, scope.values_of(equation.inputs), passes)
            scope.assign(equation.outputs, results)
    return scope.values_of(program.outputs)


class _Scope:
    """The values that are known so far, in one run of a program."""

    def __init__(self, program: Program, arguments: Sequence[Value]) -> None:
        self._program = program
        self._known: dict[Variable, Value] = dict(program.constants)
        self._known |= dict.fromkeys(schedule.positions(program), POSITION)
        self.assign(program.inputs, arguments)

    def assign(self, variables: Sequence[Variable], values: Sequence[Value]) -> None:
        self._known.update(zip(variables, values, strict=True))

    def values_of(self, variables: Sequence[Variable]) -> list[Value]:
        """Returns the values of variables that are known, or that local equations lead to."""
        return [self._value_of(variable) for variable in variables]

    def compute_shared_results(self, stage: schedule.Stage) -> None:
        """Computes what all batches share in a stage, by a single compiled program."""
        varying = [variable for variable, value in self._known.items() if is_by_batch(value)]
        wanted = schedule.shared_results(self._program, stage, frozenset(varying))
        if wanted:
            part, operands = self._part_for(wanted)
            self.assign(wanted, _evaluate_compiled(part, operands))

    def _value_of(self, variable: Variable) -> Value:
        if variable in self._known:
            return self._known[variable]
        part, operands = self._part_for((variable,))
        if any(is_by_batch(operand) for operand in operands):
            return Deferred(program=part, operands=operands)
        (value,) = _evaluate_compiled(part, operands)
        return value

    def _part_for(self, wanted: tuple[Variable, ...]) -> tuple[Program, list[Value]]:
        """Returns the part of the program that computes these variables, and its operands."""
        part = schedule.part_for(self._program, wanted, frozenset(self._known))
        return part, [self._known[variable] for variable in part.inputs]


_evaluate_compiled = jax.jit(jaxprs.evaluate, static_argnums=0)


def _run_reductions(equations: list[Equation], scope: _Scope, passes: Passes) -> None:
    """Computes the results of several `psum` and `pmax` equations in one pass."""
    kinds: list[str] = []
    inputs: list[Variable] = []
    outputs: list[Variable] = []
    for equation in equations:
        kinds += [equation.kind] * len(equation.inputs)
        inputs += equation.inputs
        outputs += equation.outputs
    scope.assign(outputs, passes.reduce(tuple(kinds), scope.values_of(inputs)))


def _run_call(equation: Equation, operands: list[Value], passes: Passes) -> list[Value]:
    (body,) = equation.programs
    return run(body, operands, passes)


def _run_cond(equation: Equation, operands: list[Value], passes: Passes) -> list[Value]:
    index, *arguments = operands
    branch = equation.programs[jax.device_get(index)]
    return run(branch, arguments, passes)


def _run_while(equation: Equation, operands: list[Value], passes: Passes) -> list[Value]:
    """Runs a while loop. Under `vmap` it stands for several loops, which may end at other times."""
    test, body = equation.programs
    counts = equation.counts
    assert isinstance(counts, WhileCounts)
    test_constants, rest = _split(operands, counts.test_constants)
    body_constants, carry = _split(rest, counts.body_constants)
    while True:
        (goes_on,) = jax.device_get(run(test, test_constants + carry, passes))
        if not goes_on.any():
            return carry
        results = run(body, body_constants + carry, passes)
        next_carry = _stored_if_changed(results, carry, passes)
        if goes_on.all():
            carry = next_carry
        else:
            carry = _select(goes_on, next_carry, carry)


def _run_scan(equation: Equation, operands: list[Value], passes: Passes) -> list[Value]:
    (body,) = equation.programs
    counts = equation.counts
    assert isinstance(counts, ScanCounts)
    constants, rest = _split(operands, counts.constants)
    carry, sliced = _split(rest, counts.carried)
    stack_types = [type_of(variable) for variable in equation.outputs[counts.carried :]]
    stacks = [np.zeros(stack.shape, stack.dtype) for stack in stack_types]
    for turn in range(counts.length):
        slices = _slices_at(sliced, np.int32(turn))
        results = run(body, constants + carry + slices, passes)
        next_carry, entries = _split(results, counts.carried)
        carry = _stored_if_changed(next_carry, carry, passes)
        for stack, entry in zip(stacks, jax.device_get(entries), strict=True):
            stack[turn] = entry
    return carry + jax.device_put(stacks)


_CONTROLS: dict[str, Callable[[Equation, list[Value], Passes], list[Value]]] = {
    "call": _run_call,
    "cond": _run_cond,
    "while": _run_while,
    "scan": _run_scan,
}


def _stored_if_changed(next_carry: list[Value], carry: list[Value], passes: Passes) -> list[Value]:
    """Returns a loop's next carry, with a column in place of each deferred value that is new.

    If it stayed deferred, its equations would grow with every turn, and be compiled again.
    """
    values = []
    for new, old in zip(next_carry, carry, strict=True):
        if isinstance(new, Deferred) and new is not old:
            values.append(passes.store(new))
        else:
            values.append(new)
    return values


def _split(values: list[Value], count: int) -> tuple[list[Value], list[Value]]:
    return values[:count], values[count:]


@jax.jit
def _slices_at(arrays: list[Array], index: Array) -> list[Array]:
    return [array[index] for array in arrays]


@jax.jit
def _select(takes_new: Array, new: list[Array], old: list[Array]) -> list[Array]:
    """Chooses between arrays whose leading axes are those of `takes_new`."""
    chosen = []
    for new_array, old_array in zip(new, old, strict=True):
        trailing_axes = tuple(range(takes_new.ndim, new_array.ndim))
        chosen.append(jnp.where(jnp.expand_dims(takes_new, trailing_axes), new_array, old_array))
    return chosen
