"""Reads JAX's traced programs. No other module depends on how JAX represents them.

That representation can change with any release of JAX, so a sample is read before the first use.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

from jbrnn.core import axes

Variable: TypeAlias = Any  # Opaque, but hashable.

TESTED = "0.10 to 0.12"

_KINDS = {"psum": "sum", "pmax": "max", "axis_index": "position"}
_KINDS |= dict.fromkeys(("broadcast_in_dim", "iota"), "free")  # Done again, they take no memory.
_CONTROLS = {
    "jit": ("call", "jaxpr"),
    "cond": ("cond", "branches"),
    "while": ("while", "cond_jaxpr", "body_jaxpr"),
    "scan": ("scan", "jaxpr"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """Its `kind` is one of those above or "plain", as is a control without a collective."""

    kind: str
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    raw: Any
    programs: tuple["Program", ...] = ()
    counts: tuple[int, ...] = ()  # A while's two sets of constants; a scan's, its carry and length.


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    equations: tuple[Equation, ...]
    constants: dict[Variable, Any]
    raw: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Literal:
    aval: Any
    raw: Any


def trace(function: Callable[..., Any], *types: Any, axis: Any = None) -> tuple[Program, Any]:
    """The function's program and its results' types. `axis` is a mapped axis's name and size."""
    require_support()
    closed, results = jax.make_jaxpr(function, axis_env=axis and [axis], return_shape=True)(*types)
    return _read(closed, axis and axis[0]), results


def select(
    program: Program, equations: Sequence[Equation], inputs: Sequence[Any], outputs: Sequence[Any]
) -> Program:
    """Some plain equations as a program of their own, for `evaluate`."""
    raws, eqns = [getattr(a, "raw", a) for a in outputs], [each.raw for each in equations]
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    variables = [a for a in inputs if not isinstance(a, _Literal)]
    raw = program.raw.replace(
        constvars=[], invars=variables, outvars=raws, eqns=eqns, effects=effects
    )
    return Program(tuple(variables), tuple(outputs), tuple(equations), {}, raw)


def evaluate(program: Program, operands: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(program.raw, (), *operands)


def type_of(value: Any) -> jax.ShapeDtypeStruct:
    """Of an array, a variable, or anything else with an `aval`."""
    aval = value.aval if hasattr(value, "aval") else jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


@functools.cache
def require_support() -> None:
    """Reads a program that has every kind of equation, and runs a part of it."""

    def sample(x: jax.Array) -> Any:
        total = jax.jit(lambda x: axes.add(x, axis))
        x = lax.while_loop(lambda a: total(a * x) < 1, lambda a: total(a + x), x + 1)
        x = lax.cond(x > 0, total, lambda a: axes.most(a, axis), x)
        return lax.scan(lambda a, _: (total(a * x),) * 2, x, length=3), total(axes.position(axis))

    axis, scalar = axes.Axis("sample", 2), jax.ShapeDtypeStruct((), np.float32)
    try:
        program = _read(jax.make_jaxpr(sample, axis_env=[(axis.name, 2)])(scalar), axis.name)
        found = {each.kind: each for each in program.equations}
        part = select(program, program.equations[:1], program.inputs, program.equations[0].outputs)
        jax.eval_shape(functools.partial(evaluate, part), [scalar])
        inner = (found["call"].programs[0], found["cond"].programs[0])
        kinds = {each.kind for own in (program, *inner) for each in own.equations}
        counts = found["while"].counts + found["scan"].counts
        if not kinds >= {"sum", "max", "position"} or counts != (1, 1, 1, 1, 3):
            raise ValueError(f"a sample was read as {sorted(kinds)} and {counts}")
    except Exception as error:
        raise RuntimeError(
            f"Streams and spread read JAX's traced programs, and cannot read those of JAX "
            f"{jax.__version__}. Install JAX {TESTED}, or a newer jbrnn. Fits of arrays still work."
        ) from error


@functools.lru_cache(maxsize=256)
def _read(closed: Any, axis: Hashable) -> Program:
    from jax.extend.core import Literal  # Late, so that its absence does not stop `import jbrnn`.

    def variable(atom: Any) -> Variable:
        if isinstance(atom, Literal):
            value, atom = atom.val, _Literal(atom.aval, atom)
            constants[atom] = np.asarray(value, atom.aval.dtype)
        return atom

    def equation(eqn: Any) -> Equation:
        name, params = eqn.primitive.name, eqn.params
        kind, programs = _KINDS.get(name, "plain"), []
        counts: tuple[int, ...] = ()
        if axis is None or not _crosses_shards(eqn, axis):
            inputs = tuple(atom for atom in eqn.invars if not isinstance(atom, Literal))
            return Equation(kind if kind == "free" else "plain", inputs, tuple(eqn.outvars), eqn)
        if name not in _KINDS:
            if name not in _CONTROLS or params.get("reverse"):
                raise ValueError(f"A stream cannot add up its rows inside JAX's {name}.")
            kind, *keys = _CONTROLS[name]
            programs = [_read(each, axis) for each in jax.tree.leaves([params[k] for k in keys])]
        if name == "while":
            counts = params["cond_nconsts"], params["body_nconsts"]
        elif name == "scan":  # Ranks tell constants and carries from what is sliced.
            pairs = (eqn.invars, programs[0].inputs), (eqn.outvars, programs[0].outputs)
            fixed, carried = (
                sum(a.aval.ndim == b.aval.ndim for a, b in zip(*p, strict=True)) for p in pairs
            )
            counts = fixed - carried, carried, params["length"]
        inputs = tuple(map(variable, eqn.invars))
        return Equation(kind, inputs, tuple(eqn.outvars), eqn, tuple(programs), counts)

    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    outputs, equations = tuple(map(variable, jaxpr.outvars)), tuple(map(equation, jaxpr.eqns))
    return Program(tuple(jaxpr.invars), outputs, equations, constants, jaxpr)


def _crosses_shards(eqn: Any, axis: Hashable) -> bool:
    from jax.extend.core import jaxprs_in_params

    if eqn.primitive.name == "axis_index":  # A Pallas kernel has axes of its own.
        return axis in jax.tree.leaves(eqn.params["axis_name"])
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    own = _KINDS.get(eqn.primitive.name, "free") != "free"
    return own or any(_crosses_shards(each, axis) for each in inner)
