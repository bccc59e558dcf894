"""Checks the arguments of `least_squares`, and places them."""

import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes, checks, nodes
from jbrnn.core.derivatives import refused
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, Unravel
from jbrnn.lsq import calls, captured, host_numbers, limits, losses, precision, probing, sparse_plan
from jbrnn.lsq import index as indexing
from jbrnn.lsq import noise as noises
from jbrnn.lsq.noise import Noise
from jbrnn.lsq.problem import Sum
from jbrnn.lsq.term import Function, Record


class Given(NamedTuple):
    """Those arguments of `least_squares` that make up the problem, as the user gave them."""

    residuals: Any
    params: PyTree
    args: Any
    rows: PyTree
    index: Any
    noise: Any
    bounds: Any
    loss: str | losses.Rho
    scale: Any
    jacobian: str
    axis_name: Hashable | None


class _Set(NamedTuple):
    """One function with its rows, its index and its noise, and the key that messages name it by."""

    key: str
    function: Callable[..., PyTree]
    rows: PyTree
    index: Any
    noise: Any


class _Parsed(NamedTuple):
    """One function's part of the problem, and what a sparse plan would need of it."""

    rows: Rows
    args: PyTree
    variances: Any
    function: Function
    for_the_plan: Callable[[frozenset[Hashable]], sparse_plan.RowSet]


def parse(given: Given, *, may_be_sparse: bool) -> tuple[Sum, PyTree]:
    """Returns the problem and the start. Host values stay there until the compiled call."""
    checks.choice("jacobian", given.jacobian, ("auto", "forward", "reverse"))
    checks.within("scale", given.scale, 0, ends=False)
    if not isinstance(given.args, tuple | list):
        kind = type(given.args).__name__
        raise ValueError(f"args must be a tuple, as in args=(x, y), not a {kind}.")
    if given.axis_name is not None and not jax.tree.leaves(given.rows):
        raise ValueError("axis_name is the axis that `rows` are split over. Pass rows too.")
    args = _plain(tuple(given.args))
    rows = _plain(given.rows)
    params = _by_label(given.params)
    host_numbers.require_unmasked("args", args)
    host_numbers.require_unmasked("rows", rows)
    further = calls.Args.of(args)
    sets = _sets(given._replace(rows=rows, noise=_plain(given.noise)))
    arrays = [a for a in jax.tree.leaves((params, args)) if hasattr(a, "dtype")]
    dtype = checks.working_dtype(*arrays, *jax.tree.leaves([each.rows for each in sets]))
    start = _start(indexing.with_arrays(params, [each.index for each in sets]), dtype)

    try:
        parsed = [_parsed(each, given, start, further) for each in sets]
    except IndexError as error:
        if given.index is not None:
            error.add_note("For a name in the index, params[name] is already the row's own block.")
        raise
    indexed = frozenset(name for each in parsed for name in each.rows.x.index)
    functions = tuple(each.function for each in parsed)
    sparsity = None
    if indexed and may_be_sparse:
        sparsity = sparse_plan.plan(start, [each.for_the_plan(indexed) for each in parsed])
    bounds = None
    if given.bounds is not None:
        bounds = refused(limits.flat(given.bounds, start, dtype), "bounds")
    problem = Sum(
        rows=tuple(each.rows for each in parsed),
        args=tuple(each.args for each in parsed),
        scale=calls.as_array(given.scale).astype(dtype),
        bounds=bounds,
        variances=None if given.noise is None else tuple(each.variances for each in parsed),
        sparsity=sparsity,
        functions=functions,
        keys=tuple(given.residuals) if isinstance(given.residuals, Mapping) else None,
        indexed=indexed,
    )
    return problem, start


def _parsed(row_set: _Set, given: Given, start: PyTree, further: calls.Args) -> _Parsed:
    """Checks one function with its rows, index and noise."""
    dtype = jax.tree.leaves(start)[0].dtype
    name = f"residuals{row_set.key}"
    label = f"index{row_set.key}"
    whole_index = indexing.checked(label, row_set.index, start)
    n = indexing.count_rows(whole_index, row_set.rows)
    axis = None if row_set.rows is None else axes.named(given.axis_name, n)
    indexing.require_length(label, whole_index, n, axis)
    index = indexing.of_this_shard(whole_index, n, axis)
    for_a_row = indexing.shapes_for_a_row(start, index)
    is_whole = row_set.rows is None and not index

    outside = list(captured.values(row_set.function))
    fingerprint = captured.fingerprint(outside)
    of_arrays = jax.tree.structure((start, row_set.rows))
    call = calls.Call(
        function=calls.by_identity(row_set.function),
        structure=further.structure,
        classes=nodes.classes(of_arrays) + nodes.classes(further.structure),
        fixed=further.fixed,
        captured=fingerprint,
    )
    paths = [path for path, _ in jax.tree.leaves_with_path(row_set.rows)]
    names = [f"rows{row_set.key}{jax.tree_util.keystr(path)}" for path in paths] + further.names
    x, args = _converted(call, for_a_row, row_set.rows, further.traced, names)
    of_a_row = for_a_row, probing.one_row(x), args
    precision.require_precise_constants(name, call, of_a_row, outside)
    as_given = row_set.rows, further.traced
    precision.require_the_same_in_64_bits(name, call, start, index, as_given, (x, args))

    noise = Noise(variances=None, by_row=(), learned=())
    if given.noise is not None:
        shapes = probing.result_shapes(call, of_a_row)
        rows = None if is_whole else n
        noise = noises.checked(f"noise{row_set.key}", row_set.noise, shapes, rows, dtype)

    def for_the_plan(indexed: frozenset[Hashable]) -> sparse_plan.RowSet:
        read = probing.blocks_read(call, of_a_row) if indexed - set(index) else {}
        return sparse_plan.RowSet(
            name=name,
            label=label,
            index=indexing.of_all_shards(whole_index, axis),
            rows=axes.length(range(n), axis),
            shard_rows=n,
            residuals=Unravel.of(probing.result_shapes(call, of_a_row)).size,
            reads={entry: _union(read[entry]) for entry in indexed - set(index)},
        )

    closed, closed_args = calls.closed(call, *of_a_row)
    function = Function(
        call=closed,
        unravel=Unravel.of(start),
        name=name,
        rho=losses.checked(given.loss),
        mode=given.jacobian,
        is_whole=is_whole,
        learned=noise.learned,
    )
    weights = indexing.row_weights(start, index, n, dtype)
    data = Rows(Record(x, index, noise.by_row), None, weights, axis)  # type: ignore[arg-type]
    return _Parsed(data, closed_args, noise.variances, function, for_the_plan)


def _union(read: PyTree) -> tuple[int, ...] | None:
    """Returns the blocks that are read of any of an entry's arrays, or None for all."""
    by_array = jax.tree.leaves(read, is_leaf=lambda node: node is None)
    if any(positions is None for positions in by_array):
        return None
    return tuple(sorted(frozenset().union(*by_array)))


def _converted(
    call: calls.Call, start: PyTree, rows: PyTree, traced: list[Any], names: list[str]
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


def _sets(given: Given) -> list[_Set]:
    """Returns each function with what belongs to it."""
    sets = [_Set("", given.residuals, given.rows, given.index, given.noise)]
    if isinstance(given.residuals, Mapping):
        keys = list(given.residuals)
        rows = dict.fromkeys(keys) if given.rows is None else given.rows
        if not keys or not isinstance(rows, Mapping) or set(rows) != set(keys):
            raise ValueError(
                f"rows must be a dict with the keys of residuals, {keys}. A function that takes no "
                "row has None there."
            )
        index = {} if given.index is None else given.index
        if not isinstance(index, Mapping) or not set(index) <= set(keys):
            raise ValueError(
                f"index must be a dict by the keys of residuals, {keys}, as in "
                f"index={{{keys[0]!r}: {{name: positions}}}}."
            )
        noise = (
            given.noise if isinstance(given.noise, Mapping) else dict.fromkeys(keys, given.noise)
        )
        if set(noise) != set(keys):
            raise ValueError(f"A dict of noise must have the keys of residuals, {keys}.")
        sets = [
            _Set(f"[{key!r}]", function, rows[key], index.get(key), noise[key])
            for key, function in given.residuals.items()
        ]
    for key, function, *_ in sets:
        if not callable(function):
            raise ValueError(
                f"residuals{key} must be a function of the parameters, not {function!r}."
            )
    return [each._replace(rows=_rows(f"rows{each.key}", each.rows)) for each in sets]


def _rows(label: str, rows: PyTree) -> PyTree:
    if rows is None:
        return None

    def checked(path: Any, leaf: Any) -> Any:
        is_complex = isinstance(leaf, Array | np.ndarray) and jnp.iscomplexobj(leaf)
        return leaf if is_complex else checks.as_numbers(label + jax.tree_util.keystr(path), leaf)

    arrays = jax.tree.map_with_path(checked, rows)
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"The arrays of {label} must share a first axis with at least one row, but their "
            f"shapes are {shapes}. Pass what all rows share in `args`."
        )
    for path, leaf in jax.tree.leaves_with_path(arrays):
        if isinstance(leaf, np.ndarray):
            name, table = label + jax.tree_util.keystr(path), leaf.reshape(len(leaf), -1)
            checks.check_finite(name, table if leaf.ndim > 1 else leaf, None, "Leave the row out.")
    return arrays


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
