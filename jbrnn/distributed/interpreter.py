"""Runs a program that was written for a mapped axis, with the shards in turn and not side by side.

To a fit, a stream's batches are the shards of an axis. Its program is run here as it stands:

- A value that all shards share is computed at once, by compiled runs of equations.
- A value that differs between shards is not computed. It is `Deferred`: the equations that lead to
  it from a batch.
- A `psum` or `pmax` is a pass over the batches, which computes its operand for each.
- A loop or a branch with a collective inside is driven from Python.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core.trees import pytree, static
from jbrnn.distributed import jaxprs, schedule
from jbrnn.distributed.jaxprs import Equation, Program, Variable, type_of


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """An array that each batch has: one of the source's by name, or else one for each in a list."""

    aval: Any
    source: str | list[Any]


@pytree
class Deferred:
    program: Program = static()
    operands: list[Any]

    @property
    def aval(self) -> Any:
        return type_of(self.program.outputs[0])


POSITION = Column(jax.ShapeDtypeStruct((), np.int32), "position")


class Passes(Protocol):
    def fold(self, joins: tuple[str, ...], values: list[Any]) -> list[Array]:
        """Each value's "sum" or "max" over the batches, in one pass."""

    def store(self, value: Deferred) -> Column:
        """Computes a value for every batch, and keeps it on the host."""


def by_batch(value: Any) -> bool:
    return isinstance(value, Column | Deferred)


def force(value: Any) -> Array:
    """A value whose columns have been replaced by one batch's arrays."""
    if not isinstance(value, Deferred):
        return value
    return jaxprs.evaluate(value.program, [*map(force, value.operands)])[0]


def run(program: Program, arguments: Sequence[Any], passes: Passes) -> list[Any]:
    known = dict(zip(program.inputs, arguments, strict=True)) | program.constants
    known |= dict.fromkeys(schedule.positions(program), POSITION)

    def value(variable: Variable) -> Any:
        if variable in known:
            return known[variable]
        part = schedule.leading_to(program, (variable,), frozenset(known))
        operands = [known[var] for var in part.inputs]
        if any(map(by_batch, operands)):
            return Deferred(program=part, operands=operands)
        return _compiled(part, operands)[0]

    for stage in schedule.stages(program):
        varying = frozenset(var for var in known if by_batch(known[var]))
        if wanted := schedule.common(program, stage, varying):
            part = schedule.leading_to(program, wanted, frozenset(known))
            known.update(zip(wanted, _compiled(part, [known[v] for v in part.inputs]), strict=True))
        if stage.sums:
            joins = tuple(eqn.kind for eqn in stage.sums for _ in eqn.inputs)
            totals = passes.fold(joins, [value(var) for eqn in stage.sums for var in eqn.inputs])
            known.update(zip((v for eqn in stage.sums for v in eqn.outputs), totals, strict=True))
        for eqn in stage.controls:
            results = _CONTROLS[eqn.kind](eqn, [*map(value, eqn.inputs)], passes)
            known.update(zip(eqn.outputs, results, strict=True))
    return [*map(value, program.outputs)]


_compiled = jax.jit(jaxprs.evaluate, static_argnums=0)


def _call(eqn: Equation, operands: list[Any], passes: Passes) -> list[Any]:
    return run(eqn.programs[0], operands, passes)


def _cond(eqn: Equation, operands: list[Any], passes: Passes) -> list[Any]:
    return run(eqn.programs[jax.device_get(operands[0])], operands[1:], passes)


def _while(eqn: Equation, operands: list[Any], passes: Passes) -> list[Any]:
    (test, body), first, second = eqn.programs, eqn.counts[0], sum(eqn.counts)
    for_test, for_body, carry = operands[:first], operands[first:second], operands[second:]
    while (going := jax.device_get(run(test, for_test + carry, passes)[0])).any():
        after = _carried(run(body, for_body + carry, passes), carry, passes)
        carry = after if going.all() else _where(going, after, carry)  # It is a batch under vmap.
    return carry


def _scan(eqn: Equation, operands: list[Any], passes: Passes) -> list[Any]:
    (body,), (fixed, carried, length) = eqn.programs, eqn.counts
    constants, carry = operands[:fixed], operands[fixed : fixed + carried]
    sliced = operands[fixed + carried :]
    stacks = [np.zeros(a.shape, a.dtype) for a in map(type_of, eqn.outputs[carried:])]
    for index in range(length):
        results = run(body, constants + carry + _at(sliced, np.int32(index)), passes)
        carry = _carried(results[:carried], carry, passes)
        for stack, result in zip(stacks, jax.device_get(results[carried:]), strict=True):
            stack[index] = result
    return carry + jax.device_put(stacks)


def _carried(after: list[Any], before: list[Any], passes: Passes) -> list[Any]:
    """Left deferred, a value would take one more turn's work, and a compilation, at every turn."""
    return [
        passes.store(new) if isinstance(new, Deferred) and new is not old else new
        for new, old in zip(after, before, strict=True)
    ]


@jax.jit
def _at(arrays: list[Array], index: Array) -> list[Array]:
    return [a[index] for a in arrays]


@jax.jit
def _where(chosen: Array, new: list[Array], old: list[Array]) -> list[Array]:
    return [
        jnp.where(jnp.broadcast_to(chosen.T, a.T.shape).T, a, b)
        for a, b in zip(new, old, strict=True)
    ]


_CONTROLS: dict[str, Callable[[Equation, list[Any], Passes], list[Any]]] = {
    "call": _call,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
