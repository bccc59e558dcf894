"""A jaxpr in stages that end at its collectives, with as few passes over a stream as will do."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params, no_effects

_SUMS = ("psum", "pmax")
_POSITION = "axis_index"
_FREE = ("broadcast_in_dim", "iota")  # Done again wherever they are used, they take no memory.

_remembered = functools.lru_cache(maxsize=2048)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """Equations that need only earlier stages' results, and the sums and loops that need those."""

    plain: list[JaxprEqn]
    sums: list[JaxprEqn]
    controls: list[JaxprEqn]


@_remembered
def stages(jaxpr: Jaxpr) -> list[Stage]:
    """Each equation goes in the first stage that it can, so independent sums share a pass."""
    ready: dict[Var, int] = {}
    found: dict[int, Stage] = collections.defaultdict(lambda: Stage([], [], []))
    for eqn in _needed(jaxpr, jaxpr.outvars, positions(jaxpr)):
        index = max((ready.get(var, 0) for var in _variables(eqn.invars)), default=0)
        stage, waits = found[index], _crosses_shards(eqn)
        own = (
            stage.sums if eqn.primitive.name in _SUMS else stage.controls if waits else stage.plain
        )
        own.append(eqn)
        ready |= dict.fromkeys(eqn.outvars, index + waits)
    return [found[index] for index in sorted(found)]


@_remembered
def positions(jaxpr: Jaxpr) -> tuple[Var, ...]:
    """The variables that hold a shard's place on the axis."""
    return tuple(eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == _POSITION)


@_remembered
def common(jaxpr: Jaxpr, stage: Stage, varying: frozenset[Var]) -> tuple[Var, ...]:
    """What a stage computes for others to use that does not follow from a varying input."""
    varies = set(varying)
    for eqn in jaxpr.eqns:
        if not _crosses_shards(eqn) and varies.intersection(_variables(eqn.invars)):
            varies.update(eqn.outvars)
    own = [e for e in stage.plain if e.primitive.name not in _FREE and varies.isdisjoint(e.outvars)]
    inside = set(map(id, own))
    used = {var for eqn in jaxpr.eqns if id(eqn) not in inside for var in _variables(eqn.invars)}
    used.update(_variables(jaxpr.outvars))
    return tuple(var for eqn in own for var in eqn.outvars if var in used)


@_remembered
def leading_to(jaxpr: Jaxpr, wanted: tuple[Var, ...], known: frozenset[Var]) -> Jaxpr:
    """The equations that lead from known variables to the wanted ones."""
    eqns = _needed(jaxpr, wanted, known)
    inputs = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars) if var in known)
    return jaxpr.replace(
        constvars=[], invars=list(inputs), outvars=list(wanted), eqns=eqns, effects=no_effects
    )


def _needed(jaxpr: Jaxpr, wanted: Sequence[Any], known: Collection[Var]) -> list[JaxprEqn]:
    missing, eqns = set(_variables(wanted)).difference(known), []
    for eqn in reversed(jaxpr.eqns):
        if missing.intersection(eqn.outvars):
            missing.update(var for var in _variables(eqn.invars) if var not in known)
            eqns.append(eqn)
    return eqns[::-1]


def _crosses_shards(eqn: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in (*_SUMS, _POSITION) or any(map(_crosses_shards, inner))


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
