"""Orders a program's equations so that a stream is read as few times as possible.

`jaxprs.py` defines programs and the kinds of their equations. An equation is *local* if it is
plain or free, and so needs nothing of other shards. A *reduction* is a sum or a maximum over the
shards, which costs a pass over a stream. A variable is *varying* if it differs between shards, and
*shared* if it does not.

A program is cut into *stages*. A stage has local equations, and then the reductions and controls
that use their results. Whatever uses the result of a reduction or a control belongs to a later
stage. So the reductions of one stage do not depend on each other, and one pass computes them all.
For example, a mean and a variance take two stages:

    stage 0:   total = psum(x),   count = psum(weights)
    stage 1:   mean = total / count,   squares = psum((x - mean)^2)

Every function here depends on the program alone, and not on its values. Their results are cached,
so each turn of a loop gets the same objects, and with them the same compiled code.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence

from jbrnn.distributed import jaxprs
from jbrnn.distributed.jaxprs import Equation, Program, Variable

_LOCAL_KINDS = ("plain", "free")
_REDUCTION_KINDS = ("sum", "max")

_cached = functools.lru_cache(maxsize=2048)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """The equations that need no reduction or control beyond those of earlier stages."""

    local: list[Equation] = dataclasses.field(default_factory=list)
    reductions: list[Equation] = dataclasses.field(default_factory=list)
    controls: list[Equation] = dataclasses.field(default_factory=list)


@_cached
def stages(program: Program) -> list[Stage]:
    """Returns a program's stages. Each equation that is needed goes in the first possible one."""
    first_stage_with: dict[Variable, int] = {}
    by_number: dict[int, Stage] = collections.defaultdict(Stage)
    for equation in _needed_equations(program, program.outputs, positions(program)):
        number = max((first_stage_with.get(variable, 0) for variable in equation.inputs), default=0)
        stage = by_number[number]
        if equation.kind in _LOCAL_KINDS:
            stage.local.append(equation)
            available_from = number
        elif equation.kind in _REDUCTION_KINDS:
            stage.reductions.append(equation)
            available_from = number + 1
        else:
            stage.controls.append(equation)
            available_from = number + 1
        first_stage_with |= dict.fromkeys(equation.outputs, available_from)
    return [by_number[number] for number in sorted(by_number)]


@_cached
def positions(program: Program) -> tuple[Variable, ...]:
    """Returns the variables that hold a shard's position on the axis."""
    equations = [equation for equation in program.equations if equation.kind == "position"]
    return tuple(equation.outputs[0] for equation in equations)


@_cached
def shared_results(
    program: Program, stage: Stage, varying: frozenset[Variable]
) -> tuple[Variable, ...]:
    """Returns the shared variables that a stage's plain equations compute for other equations.

    They are worth computing once, before the stage's pass.

    Args:
        varying: The varying variables among those whose values are known so far.
    """
    all_varying = set(varying)
    for equation in program.equations:
        if equation.kind in _LOCAL_KINDS and not all_varying.isdisjoint(equation.inputs):
            all_varying.update(equation.outputs)

    shared_equations = [
        equation
        for equation in stage.local
        if equation.kind == "plain" and all_varying.isdisjoint(equation.outputs)
    ]
    used_elsewhere = set(program.outputs)
    for equation in set(program.equations).difference(shared_equations):
        used_elsewhere.update(equation.inputs)

    results: list[Variable] = []
    for equation in shared_equations:
        results.extend(variable for variable in equation.outputs if variable in used_elsewhere)
    return tuple(results)


@_cached
def part_for(program: Program, wanted: tuple[Variable, ...], known: frozenset[Variable]) -> Program:
    """Returns the part of a program that computes the wanted variables from known ones."""
    equations = _needed_equations(program, wanted, known)
    inputs: list[Variable] = []
    for equation in equations:
        inputs.extend(variable for variable in equation.inputs if variable in known)
    distinct_inputs = list(dict.fromkeys(inputs))
    return jaxprs.select(program, equations, distinct_inputs, wanted)


def _needed_equations(
    program: Program, wanted: Sequence[Variable], known: Collection[Variable]
) -> list[Equation]:
    """Returns the equations that lead from known variables to the wanted ones, in their order."""
    missing = set(wanted).difference(known)
    equations = []
    for equation in reversed(program.equations):
        if not missing.isdisjoint(equation.outputs):
            missing.update(variable for variable in equation.inputs if variable not in known)
            equations.append(equation)
    return equations[::-1]
