"""Runs a program that was written for a mapped axis, with the shards in turn and not side by side.

To a fit, a stream's batches are the shards of an axis. Its jaxpr is run here as it stands:

- A value that all shards share is computed at once, by compiled runs of equations.
- A value that differs between shards is not computed. It is `Deferred`: the equations that lead to
  it from a batch.
- A `psum` or `pmax` is a pass over the batches, which computes its operand for each.
- A loop or a branch with a collective inside is driven from Python.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jbrnn.core.trees import pytree, static
from jbrnn.distributed import schedule


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """An array that each batch has: one of the source's by name, or else one for each in a list."""

    aval: Any
    source: str | list[Any]


@pytree
class Deferred:
    jaxpr: Jaxpr = static()
    operands: list[Any]

    @property
    def aval(self) -> Any:
        return self.jaxpr.outvars[0].aval


POSITION = Column(jax.ShapeDtypeStruct((), np.int32), "position")


class Passes(Protocol):
    def fold(self, joins: tuple[str, ...], values: list[Any]) -> list[Array]:
        """Each value's "psum" or "pmax" over the batches, in one pass."""

    def store(self, value: Deferred) -> Column:
        """Computes a value for every batch, and keeps it on the host."""


def by_batch(value: Any) -> bool:
    return isinstance(value, Column | Deferred)


def type_of(value: Any) -> jax.ShapeDtypeStruct:
    aval = value.aval if hasattr(value, "aval") else jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def force(value: Any) -> Array:
    """A value whose columns have been replaced by one batch's arrays."""
    if not isinstance(value, Deferred):
        return value
    return jax.core.eval_jaxpr(value.jaxpr, (), *map(force, value.operands))[0]


def run(program: ClosedJaxpr, arguments: Sequence[Any], passes: Passes) -> list[Any]:
    jaxpr = program.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))
    known |= dict.fromkeys(schedule.positions(jaxpr), POSITION)

    def value(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, type_of(atom).dtype)
        if atom in known:
            return known[atom]
        part = schedule.leading_to(jaxpr, (atom,), frozenset(known))
        operands = [known[var] for var in part.invars]
        if any(map(by_batch, operands)):
            return Deferred(jaxpr=part, operands=operands)
        return _compiled(part, operands)[0]

    for stage in schedule.stages(jaxpr):
        varying = frozenset(var for var in known if by_batch(known[var]))
        if wanted := schedule.common(jaxpr, stage, varying):
            part = schedule.leading_to(jaxpr, wanted, frozenset(known))
            known.update(zip(wanted, _compiled(part, [known[v] for v in part.invars]), strict=True))
        if stage.sums:
            joins = tuple(eqn.primitive.name for eqn in stage.sums for _ in eqn.invars)
            totals = passes.fold(joins, [value(atom) for eqn in stage.sums for atom in eqn.invars])
            known.update(zip((v for eqn in stage.sums for v in eqn.outvars), totals, strict=True))
        for eqn in stage.controls:
            results = _CONTROLS[eqn.primitive.name](eqn, [*map(value, eqn.invars)], passes)
            known.update(zip(eqn.outvars, results, strict=True))
    return [*map(value, jaxpr.outvars)]


@functools.partial(jax.jit, static_argnums=0)
def _compiled(jaxpr: Jaxpr, operands: list[Any]) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _call(eqn: JaxprEqn, operands: list[Any], passes: Passes) -> list[Any]:
    return run(eqn.params["jaxpr"], operands, passes)


def _cond(eqn: JaxprEqn, operands: list[Any], passes: Passes) -> list[Any]:
    return run(eqn.params["branches"][jax.device_get(operands[0])], operands[1:], passes)


def _while(eqn: JaxprEqn, operands: list[Any], passes: Passes) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    for_test, for_body, carry = operands[:first], operands[first:second], operands[second:]
    while (
        going := jax.device_get(run(eqn.params["cond_jaxpr"], for_test + carry, passes)[0])
    ).any():
        after = _carried(run(eqn.params["body_jaxpr"], for_body + carry, passes), carry, passes)
        carry = after if going.all() else _where(going, after, carry)  # It is a batch under vmap.
    return carry


def _scan(eqn: JaxprEqn, operands: list[Any], passes: Passes) -> list[Any]:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    assert not eqn.params["reverse"]

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        """Ranks tell constants and carries from what is sliced, in any version of JAX."""
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried, fixed = (
        unsliced(eqn.outvars, body.jaxpr.outvars),
        unsliced(eqn.invars, body.jaxpr.invars),
    )
    constants, carry = operands[: fixed - carried], operands[fixed - carried : fixed]
    sliced = operands[fixed:]
    stacks = [np.zeros(a.shape, a.dtype) for a in map(type_of, eqn.outvars[carried:])]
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


_CONTROLS: dict[str, Callable[[JaxprEqn, list[Any], Passes], list[Any]]] = {
    "jit": _call,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
