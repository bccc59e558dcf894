"""Checks the arguments of `least_squares`, and places them."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes, checks
from jbrnn.core.derivatives import refused
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, Unravel
from jbrnn.lsq import captured, host_numbers, limits, losses, precision, probing
from jbrnn.lsq.problem import Function, Sum


@dataclasses.dataclass(frozen=True)
class _Call:
    """A user's function, with those of its arguments that are compiled in."""

    function: Callable[..., PyTree]
    structure: Any
    fixed: tuple[Any, ...]  # For each leaf of `args`: None, or its type and itself.
    captured: Hashable  # What it reads from outside. A change there compiles it again.

    def __call__(self, params: PyTree, row: PyTree, traced: list[Array]) -> PyTree:
        given = iter(traced)
        leaves = [next(given) if own is None else own[1] for own in self.fixed]
        args = jax.tree.unflatten(self.structure, leaves)
        return self.function(params, *([] if row is None else [row]), *args)


@dataclasses.dataclass(frozen=True)
class _Converted:
    """A call that takes the traced values of its closure as arguments too."""

    call: Callable[..., PyTree]

    def __call__(self, params: PyTree, row: PyTree, traced: tuple[Any, Any]) -> PyTree:
        return self.call(params, row, traced[0], *traced[1])


def parse(
    residuals: Any,
    params: PyTree,
    args: Any,
    rows: PyTree,
    bounds: Any,
    loss: str | losses.Rho,
    scale: Any,
    mode: str,
    axis_name: Hashable | None,
) -> tuple[Sum, PyTree]:
    """The problem, and the start. Host values stay there until the compiled call."""
    checks.choice("jacobian", mode, ("auto", "forward", "reverse"))
    checks.within("scale", scale, 0, ends=False)
    if not isinstance(args, tuple | list):
        raise ValueError(f"args must be a tuple, as in args=(x, y), not a {type(args).__name__}.")
    if axis_name is not None and not jax.tree.leaves(rows):
        raise ValueError("axis_name is the axis that `rows` are split over. Pass rows too.")
    args, rows, params = _plain(tuple(args)), _plain(rows), _by_label(params)
    host_numbers.require_unmasked("args", args)
    host_numbers.require_unmasked("rows", rows)
    leaves, structure = jax.tree.flatten(args)
    traced = [_as_array(leaf) for leaf in leaves if _is_traced(leaf)]
    fixed = tuple(None if _is_traced(leaf) else _hashable(leaf) for leaf in leaves)
    paths = [path for path, leaf in jax.tree.leaves_with_path(args) if _is_traced(leaf)]
    names_of_args = ["args" + jax.tree_util.keystr(path) for path in paths]
    sets = [
        (name, function, label, _rows(label, its_rows))
        for name, function, label, its_rows in _sets(residuals, rows)
    ]
    given = [a for a in jax.tree.leaves((params, args)) if hasattr(a, "dtype")]
    dtype = checks.working_dtype(*given, *jax.tree.leaves([its_rows for *_, its_rows in sets]))
    start = _start(params, dtype)
    terms, unravel = [], Unravel.of(start)
    for name, function, label, its_rows in sets:
        outside = list(captured.values(function))
        call = _Call(_by_identity(function), structure, fixed, captured.fingerprint(outside))
        row_paths = [path for path, _ in jax.tree.leaves_with_path(its_rows)]
        names = [label + jax.tree_util.keystr(path) for path in row_paths] + names_of_args
        x, its_args = _converted(call, start, its_rows, traced, names)
        row = probing.one_row(x)
        precision.require_precise_constants(name, call, (start, row, its_args), outside)
        as_given = its_rows, traced
        precision.require_the_same_in_64_bits(name, call, start, as_given, (x, its_args))
        n = 1 if x is None else len(jax.tree.leaves(x)[0])
        axis = None if x is None else axes.named(axis_name, n)
        data = Rows(x, None, np.ones(n, dtype), axis)  # type: ignore[arg-type]
        closed, its_args = _closed(call, start, row, its_args)
        terms.append((data, its_args, Function(closed, unravel, name, losses.checked(loss), mode)))
    every_rows, every_args, functions = zip(*terms, strict=True)
    flat = None if bounds is None else refused(limits.flat(bounds, start, dtype), "bounds")
    return Sum(every_rows, every_args, _as_array(scale).astype(dtype), flat, functions), start


def _converted(
    call: _Call, start: PyTree, rows: PyTree, traced: list[Any], names: list[str]
) -> tuple[PyTree, list[Any]]:
    """Returns the rows and the traced arguments in the start's dtype, but for some integers."""
    dtype = jax.tree.leaves(start)[0].dtype
    indices = probing.indices(call, start, (probing.one_row(rows), traced), dtype)
    leaves, structure = jax.tree.flatten((rows, traced))
    multiplies = any(map(probing.is_whole, leaves)) and probing.multiplies_integers(
        call, (start, probing.one_row(rows), traced)
    )
    leaves = [
        host_numbers.converted(
            name, leaf, dtype, is_index=position in indices, multiplies=multiplies
        )
        for position, (name, leaf) in enumerate(zip(names, leaves, strict=True))
    ]
    return jax.tree.unflatten(structure, leaves)


def _plain(data: PyTree) -> PyTree:
    """With a list of numbers as an array, and a data frame as a dict of its columns."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(cell, numbers.Number) for cell in node)

    def plain(leaf: Any) -> Any:
        if hasattr(leaf, "columns"):
            return {name: np.asarray(leaf[name]) for name in leaf.columns}
        return np.asarray(leaf) if isinstance(leaf, list) else leaf

    return jax.tree.map(plain, data, is_leaf=is_numbers)


def _by_label(params: PyTree) -> PyTree:
    """A pandas series with names as a dict."""
    is_named = hasattr(params, "to_dict") and all(
        isinstance(name, str) for name in params.to_dict()
    )
    return params.to_dict() if is_named else params


def _sets(residuals: Any, rows: PyTree) -> list[tuple[str, Any, str, PyTree]]:
    """Each function and its rows, with what a message calls them."""
    found = [("residuals", residuals, "rows", rows)]
    if isinstance(residuals, Mapping):
        rows = dict.fromkeys(residuals) if rows is None else rows
        if not residuals or not isinstance(rows, Mapping) or set(rows) != set(residuals):
            raise ValueError(
                f"rows must be a dict with the keys of residuals, {list(residuals)}. A function "
                "that takes no row has None there."
            )
        found = [(f"residuals[{k!r}]", f, f"rows[{k!r}]", rows[k]) for k, f in residuals.items()]
    for name, function, *_ in found:
        if not callable(function):
            raise ValueError(f"{name} must be a function of the parameters, not {function!r}.")
    return found


def _by_identity(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """An object that holds arrays cannot be a key of JAX's cache, so it is compiled each time."""
    try:
        hash(function)
    except TypeError:
        return lambda *arguments: function(*arguments)
    return function


def _rows(label: str, rows: PyTree) -> PyTree:
    if rows is None:
        return None

    def checked(path: Any, leaf: Any) -> Any:
        is_complex = isinstance(leaf, Array | np.ndarray) and jnp.iscomplexobj(leaf)
        return leaf if is_complex else checks.as_numbers(label + jax.tree_util.keystr(path), leaf)

    found = jax.tree.map_with_path(checked, rows)
    shapes = [leaf.shape for leaf in jax.tree.leaves(found)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"The arrays of {label} must share a first axis with at least one row, but their "
            f"shapes are {shapes}. Pass what all rows share in `args`."
        )
    for path, leaf in jax.tree.leaves_with_path(found):
        if isinstance(leaf, np.ndarray):
            name, table = label + jax.tree_util.keystr(path), leaf.reshape(len(leaf), -1)
            checks.check_finite(name, table if leaf.ndim > 1 else leaf, None, "Leave the row out.")
    return found


def _start(params: PyTree, dtype: np.dtype) -> PyTree:
    def checked(path: Any, leaf: Any) -> Any:
        name = "params" + jax.tree_util.keystr(path)
        if callable(leaf):
            raise ValueError(
                f"{name} is a function. Keep all that is not fitted outside params, as with "
                "equinox.partition(model, equinox.is_inexact_array)."
            )
        leaf = checks.as_numbers(name, leaf)
        if isinstance(leaf, np.ndarray) and not np.isfinite(leaf).all():
            raise ValueError(f"{name} is not finite. Start from finite values.")
        return leaf.astype(dtype)

    start = jax.tree.map_with_path(checked, params)
    if not Unravel.of(start).size:
        raise ValueError(f"params must hold at least one number to fit, not {params!r}.")
    return start


def _closed(call: _Call, start: PyTree, row: PyTree, traced: PyTree) -> tuple[Any, PyTree]:
    """Under a transform, whatever the function closes over becomes an argument, as `args` are."""
    converted, closure = jax.closure_convert(call, start, row, traced)
    return (_Converted(converted), (traced, closure)) if closure else (call, traced)


def _is_traced(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUSM":
        raise ValueError(f"args holds an array of {leaf.dtype}. Pass only the columns of numbers.")
    is_array = hasattr(leaf, "__array__") or isinstance(leaf, Array)
    return is_array or isinstance(leaf, float | complex)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf)


def _hashable(leaf: Any) -> tuple[type, Any]:
    try:
        hash(leaf)
    except TypeError:
        raise ValueError(
            f"args holds a {type(leaf).__name__}: neither an array nor hashable."
        ) from None
    return type(leaf), leaf
