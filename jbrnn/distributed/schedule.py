"""A program in stages that end at its collectives, with as few passes over a stream as will do."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence

from jbrnn.distributed import jaxprs
from jbrnn.distributed.jaxprs import Equation, Program, Variable

_LOCAL = ("plain", "free")

_cached = functools.lru_cache(maxsize=2048)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """Equations that need only earlier stages' results, and the sums and loops that need those."""

    plain: list[Equation]
    sums: list[Equation]
    controls: list[Equation]


@_cached
def stages(program: Program) -> list[Stage]:
    """Each equation goes in the first stage that it can, so independent sums share a pass."""
    ready: dict[Variable, int] = {}
    found: dict[int, Stage] = collections.defaultdict(lambda: Stage([], [], []))
    for eqn in _needed(program, program.outputs, positions(program)):
        index = max((ready.get(var, 0) for var in eqn.inputs), default=0)
        stage, waits = found[index], eqn.kind not in _LOCAL
        own = stage.sums if eqn.kind in ("sum", "max") else stage.controls if waits else stage.plain
        own.append(eqn)
        ready |= dict.fromkeys(eqn.outputs, index + waits)
    return [found[index] for index in sorted(found)]


@_cached
def positions(program: Program) -> tuple[Variable, ...]:
    """The variables that hold a shard's place on the axis."""
    return tuple(eqn.outputs[0] for eqn in program.equations if eqn.kind == "position")


@_cached
def common(program: Program, stage: Stage, varying: frozenset[Variable]) -> tuple[Variable, ...]:
    """What a stage computes for others to use that does not follow from a varying input."""
    varies = set(varying)
    for eqn in program.equations:
        if eqn.kind in _LOCAL and varies.intersection(eqn.inputs):
            varies.update(eqn.outputs)
    own = [eqn for eqn in stage.plain if eqn.kind != "free" and varies.isdisjoint(eqn.outputs)]
    used = {var for eqn in set(program.equations).difference(own) for var in eqn.inputs}
    used.update(program.outputs)
    return tuple(var for eqn in own for var in eqn.outputs if var in used)


@_cached
def leading_to(
    program: Program, wanted: tuple[Variable, ...], known: frozenset[Variable]
) -> Program:
    """The equations that lead from known variables to the wanted ones."""
    eqns = _needed(program, wanted, known)
    inputs = dict.fromkeys(var for eqn in eqns for var in eqn.inputs if var in known)
    return jaxprs.select(program, eqns, list(inputs), wanted)


def _needed(
    program: Program, wanted: Sequence[Variable], known: Collection[Variable]
) -> list[Equation]:
    missing, eqns = set(wanted).difference(known), []
    for eqn in reversed(program.equations):
        if missing.intersection(eqn.outputs):
            missing.update(var for var in eqn.inputs if var not in known)
            eqns.append(eqn)
    return eqns[::-1]
