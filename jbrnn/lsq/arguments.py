"""Checks the arguments of `least_squares`, and places them."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from jbrnn.core import axes, checks
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, Unravel
from jbrnn.lm.implicit import refused
from jbrnn.lsq import losses
from jbrnn.lsq.problem import Function, Sum


@dataclasses.dataclass(frozen=True)
class _Call:
    """A user's function, with those of its arguments that are compiled in."""

    function: Callable[..., PyTree]
    structure: Any
    fixed: tuple[Any, ...]  # For each leaf of `args`: None, or its type and itself.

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
    leaves, structure = jax.tree.flatten(tuple(args))
    traced = [_as_array(leaf) for leaf in leaves if _is_traced(leaf)]
    fixed = tuple(None if _is_traced(leaf) else _hashable(leaf) for leaf in leaves)
    sets = [(name, call, _rows(label, own)) for name, call, label, own in _sets(residuals, rows)]
    given = [a for a in jax.tree.leaves((params, args)) if hasattr(a, "dtype")]
    dtype = checks.working_dtype(*given, *jax.tree.leaves([own for *_, own in sets]))
    start, traced = _start(params, dtype), _in(dtype, traced)
    terms, unravel = [], Unravel.of(start)
    for name, function, own in sets:
        n = len(jax.tree.leaves(own)[0]) if own is not None else 1
        axis = None if own is None else axes.named(axis_name, n)
        data = Rows(_in(dtype, own), None, np.ones(n, dtype), axis)  # type: ignore[arg-type]
        call, its_args = _closed(_Call(function, structure, fixed), start, data.x, traced)
        terms.append((data, its_args, Function(call, unravel, name, losses.checked(loss), mode)))
    data, its_args, functions = zip(*terms, strict=True)
    limits = None if bounds is None else refused(_bounds(bounds, start, dtype), "bounds")
    return Sum(data, its_args, _in(dtype, _as_array(scale, float)), limits, functions), start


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
    return [(name, _by_identity(function), *rest) for name, function, *rest in found]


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
    found = jax.tree.map_with_path(
        lambda path, leaf: checks.as_numbers(label + jax.tree_util.keystr(path), leaf)
        if not jnp.iscomplexobj(leaf if isinstance(leaf, Array | np.ndarray) else 0)
        else leaf,
        rows,
        is_leaf=lambda a: isinstance(a, list) and all(np.isscalar(cell) for cell in a),
    )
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
        leaf = checks.as_numbers(name := "params" + jax.tree_util.keystr(path), leaf)
        if isinstance(leaf, np.ndarray) and not np.isfinite(leaf).all():
            raise ValueError(f"{name} is not finite. Start from finite values.")
        return leaf.astype(dtype)

    start = jax.tree.map_with_path(checked, params)
    if not Unravel.of(start).size:
        raise ValueError(f"params must hold at least one number to fit, not {params!r}.")
    return start


def _bounds(bounds: Any, start: PyTree, dtype: np.dtype) -> tuple[Array, Array]:
    """Flat. Each is like the parameters or their upper part, with None for no bound."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError("bounds must be a pair, (lower, upper), of which each is like params.")

    def flat(side: PyTree, default: float) -> Any:
        def spread(bound: Any, branch: PyTree) -> list[Any]:
            bound = checks.as_numbers("bounds", default if bound is None else bound).astype(dtype)
            leaves, xp = jax.tree.leaves(branch), jnp if isinstance(bound, Array) else np
            if bound.shape == (len(leaves),) and not any(leaf.ndim for leaf in leaves):
                return [bound]
            return [xp.broadcast_to(bound, leaf.shape).ravel() for leaf in leaves]

        def walk(bound: Any, branch: PyTree) -> list[Any]:
            if isinstance(bound, Mapping) and isinstance(branch, Mapping):
                if unknown := set(bound) - set(branch):
                    raise ValueError(f"params has no {unknown.pop()!r}")
                pairs = [(bound.get(key), own) for key, own in _children(branch, keys=True)]
            elif bound is None or hasattr(bound, "shape") or np.isscalar(bound):
                return spread(bound, branch)
            elif hasattr(branch, "shape"):
                cells = np.array(bound, object)
                return spread(np.where(np.equal(cells, np.array(None)), default, cells), branch)
            else:
                pairs = list(zip(_children(bound), _children(branch), strict=True))
            return [part for pair in pairs for part in walk(*pair)]

        try:
            parts = walk(side, start)
        except (TypeError, ValueError) as error:
            shapes = jax.tree.map(np.shape, start)
            raise ValueError(
                f"Each of the bounds must be a number, or like params, whose shapes are {shapes}: "
                f"{error}"
            ) from None
        return (np if _on_host(parts) else jnp).concatenate(parts)

    lower, upper = flat(bounds[0], -np.inf), flat(bounds[1], np.inf)
    if _on_host((lower, upper)):
        _require(lower <= upper, start, "has a lower bound that is not at most its upper one.")
    if _on_host((lower, upper, start)):
        point = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(start)])
        _require((lower <= point) & (point <= upper), start, "starts outside its bounds.")
    return lower, upper


def _children(node: PyTree, *, keys: bool = False) -> list[Any]:
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(path[0].key, child) if keys else child for path, child in found]  # type: ignore[attr-defined]


def _require(holds: np.ndarray, start: PyTree, fault: str) -> None:
    for path, own in jax.tree.leaves_with_path(Unravel.of(start)(holds)):  # type: ignore[arg-type]
        if not own.all():
            index = np.argwhere(~own)[0].tolist() if own.ndim else ""
            raise ValueError(f"params{jax.tree_util.keystr(path)}{index} {fault}")


def _closed(call: _Call, start: PyTree, rows: PyTree, traced: PyTree) -> tuple[Any, PyTree]:
    """Under a transform, whatever the function closes over becomes an argument, as `args` are."""
    row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), rows)
    converted, closure = jax.closure_convert(call, start, row, traced)
    return (_Converted(converted), (traced, closure)) if closure else (call, traced)


def _is_traced(leaf: Any) -> bool:
    is_array = hasattr(leaf, "__array__") or isinstance(leaf, Array)
    return is_array or isinstance(leaf, float | complex)


def _as_array(leaf: Any, dtype: Any = None) -> Any:
    return leaf if isinstance(leaf, Array) else np.asarray(leaf, dtype)


def _hashable(leaf: Any) -> tuple[type, Any]:
    try:
        hash(leaf)
    except TypeError:
        raise ValueError(f"args holds a {type(leaf).__name__}: neither an array nor hashable.") from None
    return type(leaf), leaf


def _in(dtype: np.dtype, tree: PyTree) -> PyTree:
    def cast(a: Any) -> Any:
        return a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a

    return jax.tree.map(cast, tree)


def _on_host(tree: PyTree) -> bool:
    return not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree))
