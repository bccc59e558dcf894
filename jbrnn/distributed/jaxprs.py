"""Reads JAX's traced programs, so that the rest of this package need not know their representation.

Tracing turns a function into a *jaxpr*, which is a list of *equations*. Each equation applies one
primitive to some *variables*, and defines new ones. A *collective* is an equation that depends on
the mapped axis. A *control* is a call, a branch or a loop, and holds programs of its own.

This module wraps a jaxpr as a `Program`, and gives each of its equations one of these kinds:

    "sum", "max", "position"          The collectives `psum`, `pmax` and `axis_index`.
    "call", "cond", "while", "scan"   A control that has a collective somewhere inside it.
    "free"                            A broadcast or an iota. Repeating it is cheaper than keeping
                                      its result in memory.
    "plain"                           Anything else, including a control without a collective.

The representation can change with any release of JAX, so a sample is read before the first use.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax

from jbrnn.core import axes

Variable: TypeAlias = Any  # It can be hashed, and `type_of` gives its type.

TESTED = "0.10 to 0.12"

# The kinds of equation, by the name of JAX's primitive.
_COLLECTIVES = {"psum": "sum", "pmax": "max", "axis_index": "position"}
_FREE = ("broadcast_in_dim", "iota")
# A control's kind is followed by the names of the parameters that hold its programs.
_CONTROLS = {
    "jit": ("call", "jaxpr"),
    "cond": ("cond", "branches"),
    "while": ("while", "cond_jaxpr", "body_jaxpr"),
    "scan": ("scan", "jaxpr"),
}


class WhileCounts(NamedTuple):
    """How many of a while loop's inputs are constants of each program. The carry follows them."""

    test_constants: int
    body_constants: int


class ScanCounts(NamedTuple):
    """How many of a scan's inputs are constant and how many are carried, and its number of turns.

    The remaining inputs are sliced.
    """

    constants: int
    carried: int
    length: int


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """One step of a program.

    Attributes:
        raw: JAX's own equation.
        programs: A control's body, its branches, or a while loop's test and body.
        counts: How a loop's inputs are divided.
    """

    kind: str
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    raw: Any
    programs: tuple["Program", ...] = ()
    counts: WhileCounts | ScanCounts | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced function.

    Attributes:
        constants: The values of the variables that were known at the time of tracing.
        raw: JAX's own jaxpr.
    """

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    equations: tuple[Equation, ...]
    constants: dict[Variable, Any]
    raw: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Literal:
    """A variable for a number that a jaxpr holds in place. JAX's own literals cannot be hashed."""

    aval: Any
    raw: Any


def trace(
    function: Callable[..., Any], *types: Any, axis: tuple[Hashable, int] | None = None
) -> tuple[Program, Any]:
    """Returns a function's program for arguments of these types, and the types of its results.

    Args:
        axis: The name and the size of a mapped axis that the function's collectives refer to.
    """
    require_support()
    mapped_axes = []
    axis_name = None
    if axis is not None:
        mapped_axes.append(axis)
        axis_name, _ = axis
    closed, result_types = jax.make_jaxpr(function, axis_env=mapped_axes, return_shape=True)(*types)
    return _read_program(closed, axis_name), result_types


def select(
    program: Program,
    equations: Sequence[Equation],
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
) -> Program:
    """Returns some of a program's plain equations as a program that `evaluate` can run.

    Any literals among the inputs are left out, since the equations hold their values.
    """
    variables = [variable for variable in inputs if not isinstance(variable, _Literal)]
    raw_equations = [equation.raw for equation in equations]
    raw = program.raw.replace(
        constvars=[],
        invars=variables,
        outvars=[_raw_variable(variable) for variable in outputs],
        eqns=raw_equations,
        effects=frozenset().union(*(equation.effects for equation in raw_equations)),
    )
    return Program(tuple(variables), tuple(outputs), tuple(equations), {}, raw)


def evaluate(program: Program, operands: Sequence[Any]) -> list[Any]:
    """Runs a program that `select` has made, with one operand for each of its inputs."""
    return jax.core.eval_jaxpr(program.raw, (), *operands)


def type_of(value: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of an array, a variable, or anything else with an `aval`."""
    if hasattr(value, "aval"):
        aval = value.aval
    else:
        aval = jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


@functools.cache
def require_support() -> None:
    """Raises a RuntimeError unless this module can read the programs of the installed JAX."""
    try:
        _read_a_sample()
    except Exception as error:
        raise RuntimeError(
            f"Streams and spread read JAX's traced programs, and cannot read those of JAX "
            f"{jax.__version__}. Install JAX {TESTED}, or a newer jbrnn. Fits of arrays still work."
        ) from error


def _read_a_sample() -> None:
    """Reads a program that has every collective and every control, and runs a part of it."""
    axis = axes.Axis("sample", 2)

    def sample(x: jax.Array) -> Any:
        total = jax.jit(lambda x: axes.add(x, axis))
        x = lax.while_loop(lambda a: total(a * x) < 1, lambda a: total(a + x), x + 1)
        x = lax.cond(x > 0, total, lambda a: axes.most(a, axis), x)
        scanned = lax.scan(lambda a, _: (total(a * x),) * 2, x, length=3)
        return scanned, total(axes.position(axis))

    scalar = jax.ShapeDtypeStruct((), np.float32)
    closed = jax.make_jaxpr(sample, axis_env=[(axis.name, 2)])(scalar)
    program = _read_program(closed, axis.name)

    first = program.equations[0]
    first_alone = select(program, [first], program.inputs, first.outputs)
    jax.eval_shape(functools.partial(evaluate, first_alone), [scalar])

    by_kind = {equation.kind: equation for equation in program.equations}
    kinds = set(by_kind)
    for control in (by_kind["call"], by_kind["cond"]):
        kinds.update(equation.kind for equation in control.programs[0].equations)
    counts = (by_kind["while"].counts, by_kind["scan"].counts)
    expected_counts = (WhileCounts(1, 1), ScanCounts(1, 1, 3))
    if not kinds >= {"sum", "max", "position"} or counts != expected_counts:
        raise ValueError(f"a sample was read as {sorted(kinds)} and {counts}")


@functools.lru_cache(maxsize=256)
def _read_program(closed: Any, axis_name: Hashable) -> Program:
    """Returns the program of a jaxpr that comes with the values of its constants."""
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    outputs = _read_variables(jaxpr.outvars, constants)
    equations = tuple(_read_equation(raw, axis_name, constants) for raw in jaxpr.eqns)
    return Program(tuple(jaxpr.invars), outputs, equations, constants, jaxpr)


def _read_variables(atoms: Sequence[Any], constants: dict[Variable, Any]) -> tuple[Variable, ...]:
    """Returns JAX's variables and literals as variables, and adds the literals to `constants`."""
    variables = []
    for atom in atoms:
        if _is_literal(atom):
            literal = _Literal(atom.aval, atom)
            constants[literal] = np.asarray(atom.val, atom.aval.dtype)
            variables.append(literal)
        else:
            variables.append(atom)
    return tuple(variables)


def _read_equation(raw: Any, axis_name: Hashable, constants: dict[Variable, Any]) -> Equation:
    name = raw.primitive.name
    outputs = tuple(raw.outvars)
    if axis_name is None or not _has_collective(raw, axis_name):
        # JAX runs such an equation itself, and so needs no variables for its literals.
        inputs = tuple(atom for atom in raw.invars if not _is_literal(atom))
        if name in _FREE:
            return Equation("free", inputs, outputs, raw)
        return Equation("plain", inputs, outputs, raw)

    inputs = _read_variables(raw.invars, constants)
    if name in _COLLECTIVES:
        return Equation(_COLLECTIVES[name], inputs, outputs, raw)
    if name not in _CONTROLS or raw.params.get("reverse"):
        raise ValueError(f"A stream cannot add up its rows inside JAX's {name}.")

    kind, *parameter_names = _CONTROLS[name]
    jaxprs = jax.tree.leaves([raw.params[parameter] for parameter in parameter_names])
    programs = tuple(_read_program(closed, axis_name) for closed in jaxprs)
    counts: WhileCounts | ScanCounts | None = None
    if name == "while":
        counts = WhileCounts(raw.params["cond_nconsts"], raw.params["body_nconsts"])
    elif name == "scan":
        counts = _scan_counts(raw, programs[0])
    return Equation(kind, inputs, outputs, raw, programs, counts)


def _scan_counts(raw: Any, body: Program) -> ScanCounts:
    """Counts a scan's inputs by their ranks. A sliced array has one axis more than in the body."""

    def count_unsliced(outside: Sequence[Variable], inside: Sequence[Variable]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)

    carried = count_unsliced(raw.outvars, body.outputs)
    constants = count_unsliced(raw.invars, body.inputs) - carried
    return ScanCounts(constants, carried, raw.params["length"])


def _has_collective(raw: Any, axis_name: Hashable) -> bool:
    """Returns whether one of JAX's equations is a collective, or has one anywhere inside it."""
    from jax.extend.core import jaxprs_in_params  # Its absence must not stop `import jbrnn`.

    if raw.primitive.name == "axis_index":  # A Pallas kernel has axes of its own.
        return axis_name in jax.tree.leaves(raw.params["axis_name"])
    if raw.primitive.name in _COLLECTIVES:
        return True
    for jaxpr in jaxprs_in_params(raw.params):
        if any(_has_collective(inner, axis_name) for inner in jaxpr.eqns):
            return True
    return False


def _is_literal(atom: Any) -> bool:
    from jax.extend.core import Literal  # Its absence must not stop `import jbrnn`.

    return isinstance(atom, Literal)


def _raw_variable(variable: Variable) -> Any:
    if isinstance(variable, _Literal):
        return variable.raw
    return variable
