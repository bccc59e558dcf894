"""Turns what users pass into arrays on the device, or says what is wrong with it.

Shapes are always checked. Values are checked only on the host, because a JAX array is never
copied to it; `status_of` finds the same faults on the device.
"""

import collections
import contextlib
import dataclasses
import numbers
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import axes, rows, status
from jbrnn.core.axes import Axis
from jbrnn.core.rows import Rows
from jbrnn.core.status import Status

Data: TypeAlias = Any  # An array, a nested list, a data frame or a series.
Values: TypeAlias = Array | np.ndarray
Names: TypeAlias = tuple[str, ...] | None

_FEWEST = 1.9999  # Two rows, less the rounding of a sum of weights.
LEAVE_OUT = "Fill it in, or leave the row out by giving it 0 in `weights`."
_LEAVE_CELL_OUT = f"{LEAVE_OUT} To leave out single cells, see `observed`."
ENABLE_X64 = 'Enable x64 with jax.config.update("jax_enable_x64", True) and pass float64'


class Table(NamedTuple):
    """Checked training data on the device, in the shapes and dtypes that it came in."""

    x: Array
    y: Array
    weights: Array | None
    axis: Axis | None = None
    noise: Array | None = None  # y's known variances.

    @property
    def length(self) -> int:
        return axes.length(self.x, self.axis)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.x, self.y)

    @property
    def inputs(self) -> int:
        return self.x.size // len(self.x)

    @property
    def outputs(self) -> int:
        return self.y.size // len(self.y)

    def rows(self) -> Rows:
        """Returns the data in one dtype and in standard shapes. Call it inside the program."""
        n = len(self.x)
        x = self.x.astype(self.dtype).reshape(n, -1)
        y = self.y.astype(self.dtype)
        if self.outputs == 1:
            y = y.ravel()
        data = Rows(x, y, jnp.ones_like(y, shape=n), self.axis)
        if self.weights is not None:
            data = data._replace(weights=self.weights.astype(self.dtype))
        if self.noise is not None:
            data = data._replace(noise=self.noise.astype(self.dtype).reshape(n, -1))
        return data


@dataclasses.dataclass(frozen=True)
class Named:
    """The least that counts as a data frame: an array, and names for its columns."""

    values: np.ndarray
    columns: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def table(
    x: Data,
    y: Data,
    weights: Data | None,
    axis_name: Hashable | None = None,
    fewest: int = 2,
    *,
    relative: bool = False,
) -> Table:
    """Checks training data and places it on the device. Rows that join others may be `fewest`.

    Weights that are `relative` may have any scale.
    """
    names = column_names(x)
    y_names = column_names(y)
    x = as_numbers("x", x)
    y = as_numbers("y", y)
    weights = _as_weights(weights)
    _check_shapes(x, y, weights)
    axis = axes.named(axis_name, len(x))
    if axes.length(x, axis) < max(fewest, 1):
        fault = "A fit needs at least 2 rows" if fewest else "There are no rows"
        raise ValueError(f"{fault}: x has shape {x.shape} and y has shape {y.shape}.")
    dtype = working_dtype(x, y)
    if isinstance(weights, np.ndarray):
        counts = as_counts(weights) if relative else weights
        _check_weights(counts, dtype, min(fewest, _FEWEST), f"at least {fewest}")
    _check_values("x", x, names, weights, dtype)
    _check_values("y", y, y_names, weights, dtype)
    return Table(_place_rows(x, dtype), place(y, dtype), _place_weights(weights, dtype), axis)


def as_counts(weights: Any) -> Any:
    """Returns weights of any scale as the checks take them, with each row counted at least once."""
    namespace = np if isinstance(weights, np.ndarray) else jnp
    return namespace.where(weights > 0, namespace.maximum(weights, 1), weights)


def points(x: Data, weights: Data | None, *, keep_half: bool = False) -> tuple[Array, Array | None]:
    """Checks rows that have no target, and places them. Their weights may add up to little."""
    names = column_names(x)
    x = as_numbers("x", x)
    weights = _as_weights(weights)
    _check_points(x, weights)
    dtype = working_dtype(x)
    if isinstance(weights, np.ndarray):
        _check_weights(weights, dtype, float(np.finfo(dtype).tiny), "more than 0")
    _check_values("x", x, names, weights, dtype)
    placed = place(x, stored_dtype(x) if keep_half else dtype)
    return placed, _place_weights(weights, dtype)


def typed_points(x: Array, weights: Array | None) -> tuple[Array, Array]:
    """Returns what `points` gave as (n, d) and (n,), in one dtype. Call it inside the program."""
    x = x.astype(working_dtype(x)).reshape(len(x), -1)
    if weights is None:
        return x, jnp.ones_like(x[:, 0])
    return x, weights.astype(x.dtype)


def part(x: Data, y: Data | None, weights: Data | None) -> tuple[Any, Any, Any]:
    """Checks what can be checked in a part of a table. It stays on the host."""
    given = {"x": x, "y": y, "weights": weights}
    x, y, weights = (a if a is None else np.asarray(as_numbers(n, a)) for n, a in given.items())
    if y is None:
        _check_points(x, weights)
    else:
        _check_shapes(x, y, weights)
    if weights is not None:
        _check_weights(weights, np.dtype(float), 0, "at least 2")
    for name, values in ("x", x), ("y", y):
        if values is not None:
            counted = None if weights is None else weights > 0
            check_finite(name, values, column_names(given[name]), LEAVE_OUT, counted)
    return x, y, weights


def new_rows(
    x: Data, inputs: int, names: Names, dtype: np.dtype, *, keep_half: bool = False
) -> Values:
    """Checks rows to predict for, matching named columns by name. Host rows stay on the host."""
    row_hint = "x.to_frame().T" if hasattr(x, "to_frame") else "x[None]"
    x = as_numbers("x", in_order("x", x, names, inputs))
    if x.shape[1:] != (inputs,) and not (x.ndim == 1 and inputs == 1):
        hint = f" For a single row, pass {row_hint}." if x.shape == (inputs,) else ""
        raise ValueError(f"x must have shape (n, {inputs}) for this model, not {x.shape}.{hint}")
    if isinstance(x, np.ndarray) and not _are_bytes(x):
        if not (keep_half and _are_halves(x)):
            x = _cast(x, dtype)
        check_finite("x", x, names, f"Drop the row, or fill in a value that {dtype} can hold.")
    return x


def place_new_rows(x: Values, dtype: np.dtype) -> Array:
    """Places rows to predict for. Bytes are converted on the device."""
    placed = place(x, x.dtype)
    if isinstance(x, np.ndarray) and _are_bytes(x):
        return placed.astype(dtype)
    return placed


def array(name: str, data: Data, *shape: int) -> Values:
    """Checks an array of finite numbers."""
    values = as_numbers(name, data)
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {values.shape}.")
    if isinstance(values, np.ndarray):
        check_finite(name, values, None, "Every value must be finite.")
    return values


def shaped(name: str, value: Any, *shapes: tuple[int, ...]) -> None:
    """Checks an array that comes from a user's code against the shapes that it may have."""
    wanted = " or ".join(map(str, dict.fromkeys(shapes)))
    if isinstance(value, tuple | list | dict):
        raise ValueError(
            f"{name} must be one array of shape {wanted}, not a {type(value).__name__}."
        )
    shape = np.shape(value)
    if shape not in shapes:
        raise ValueError(f"{name} must have shape {wanted}, not {shape}.")


def status_of(*data: Array, weights: Array, axis: Axis | None, least: float = 2) -> Array:
    """Returns RUNNING for arrays that can be fitted, and otherwise what is wrong with them."""
    count = rows.count(weights, axis)
    are_counts = (
        rows.every(weights >= 0, axis) & (count >= min(least, _FEWEST)) & jnp.isfinite(count)
    )
    by_array = [jnp.isfinite(values).reshape(len(values), -1).all(axis=1) for values in data]
    are_finite = rows.every((weights == 0) | jnp.stack(by_array).all(axis=0), axis)
    faults = [(~are_counts, Status.BAD_WEIGHTS), (~are_finite, Status.NONFINITE_INPUT)]
    return status.first(faults, otherwise=Status.RUNNING)


def status_of_points(x: Array, weights: Array, axis: Axis | None) -> Array:
    """Returns `status_of` for rows whose weights may add up to little."""
    return status_of(x, weights=weights, axis=axis, least=float(jnp.finfo(x.dtype).tiny))


def column_names(x: Data) -> Names:
    """Returns a data frame's column labels as text, unless they only number the columns."""
    names = tuple(map(str, getattr(x, "columns", ())))
    if names == _numbered(len(names)):
        return None
    return names


def in_order(name: str, x: Data, names: Names, inputs: int) -> Data:
    """Returns a frame's columns in the order of `names`. Without names, position counts."""
    given = column_names(x)
    wanted = names or _numbered(inputs)
    if not given or given == wanted or (not names and set(given) != set(wanted)):
        return x
    times_given = collections.Counter(given)
    times_wanted = collections.Counter(wanted)
    missing = [column for column in times_wanted if column not in times_given]
    if missing:
        raise ValueError(f"{name} lacks columns that the model was fitted on: {missing[:10]}.")
    times = times_given | times_wanted
    repeated = [column for column in times_wanted if times[column] > 1]
    if repeated:
        raise ValueError(
            f"Columns cannot be matched by the repeated names {repeated[:10]}. Give {name} the "
            "columns that the model was fitted on, in the same order."
        )
    if isinstance(x, Named):
        return Named(x.values[:, [given.index(column) for column in wanted]], wanted)
    labels = dict(zip(given, x.columns, strict=True))
    return x[[labels[column] for column in wanted]]


def as_numbers(name: str, data: Data, *, for_text: str = "") -> Values:
    """Returns a JAX array as it is, and anything else as a NumPy array of real numbers."""
    if hasattr(data, "toarray"):
        raise ValueError(f"{name} is sparse. Pass {name}.toarray().")
    try:
        values = data if isinstance(data, Array) else np.asarray(with_gaps_for_masks(data))
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have the same length.") from error
    if any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        return values
    if isinstance(values, Array) or values.dtype.kind not in "OUS" or values.ndim == 0:
        raise ValueError(f"{name} must be an array of real numbers, not of {values.dtype}.")
    if hasattr(data, "isna"):  # pandas has markers for missing values that are not floats.
        values = np.where(data.isna(), np.nan, values)
    try:
        return values.astype(float)
    except (TypeError, ValueError) as error:
        index = next(i for i, cell in np.ndenumerate(values) if not _is_number(cell))
        remedy = "pass a likelihood for classes" if name == "y" else "encode text as numbers"
        raise ValueError(
            f"{name} holds {str(values[index])!r} at {_place_name(index, column_names(data))}, "
            f"which is not a number. Fill in missing values, or {for_text or remedy}."
        ) from error


def with_gaps_for_masks(data: Data) -> Data:
    """Returns a masked array, or a list of them, as an array with NaN for its masked values.

    NumPy and scikit-learn would drop the mask and use what it hides. Other data stays as it is.
    """
    if isinstance(data, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in data):
        data = np.ma.stack(data)
    if not isinstance(data, np.ma.MaskedArray):
        return data
    if not np.ma.is_masked(data):
        return data.data
    kind = {"f": data.dtype, "b": float, "i": float, "u": float}.get(data.dtype.kind, object)
    return np.ma.filled(data.astype(kind), np.nan)


def working_dtype(*arrays: Values) -> np.dtype:
    """Returns the widest float among the arrays and float32, or without any JAX's default."""
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def stored_dtype(x: Values) -> np.dtype:
    """Returns the working dtype, unless that would double the size of float16 or bfloat16."""
    if _are_halves(x):
        return x.dtype
    return working_dtype(x)


def place(values: Any, dtype: np.dtype) -> Array:
    """Moves a host value to the device explicitly, which `jax.transfer_guard` allows."""
    if isinstance(values, Array):
        return values
    return jax.device_put(_cast(values, dtype))


def key(value: Any) -> Array:
    """Checks for one random key, typed or raw."""
    if isinstance(value, Array | np.ndarray):
        is_typed = jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and value.ndim == 0
        is_raw = value.dtype == np.uint32 and value.ndim == 1
        if is_typed or is_raw:
            return value if isinstance(value, Array) else jax.device_put(value)
    raise ValueError("key must be one random key, such as jax.random.key(0). For many, use vmap.")


def single(status: Array, name: str) -> None:
    """Refuses a batch of results, which its status gives away."""
    if status.shape:
        raise ValueError(
            f"This is a batch of models of shape {status.shape}. Map over it with jax.vmap, "
            f"or pick one with jax.tree.map(lambda a: a[0], {name})."
        )


def held(dtype: np.dtype) -> None:
    """Refuses to use a result in less precision than it was fitted in."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            "This model was fitted in float64, which float32 may not hold. Call "
            'jax.config.update("jax_enable_x64", True) before loading or using it.'
        )


def holding(dtype: np.dtype | None) -> contextlib.AbstractContextManager[Any]:
    """Turns x64 on for a result that was fitted in float64. Only NumPy may come out of it."""
    return jax.enable_x64(jax.enable_x64.value or dtype == np.float64)


def whole_number(name: str, value: Any, *, least: int = 1, most: int = 2**31 - 1) -> int:
    """Checks a size, which has to be known when the program is compiled."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a Python integer of at least {least}, not {value!r}.")
    if int(value) > most:
        raise ValueError(f"{name} can be at most {most:,}, not {value}.")
    return int(value)


def within(name: str, value: Any, low: float, high: float = np.inf, *, ends: bool = True) -> None:
    """Checks a setting's range, unless it is on the device. `ends` allows the limits."""
    if isinstance(value, Array) and value.ndim == 0:
        return
    scalar = isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and not value.ndim)
    if not scalar or not (low <= value <= high if ends else low < value < high):
        span = f"[{low}, {high}]" if ends else f"({low}, {high})"
        raise ValueError(f"{name} must be one number in {span}, not {value!r}.")


def switch(name: str, value: Any) -> None:
    """Checks a setting that is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def choice(name: str, value: Any, allowed: Collection[str]) -> None:
    """Checks a setting that is one of some words."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def _as_weights(weights: Data | None) -> Values | None:
    if weights is None:
        return None
    return as_numbers("weights", weights)


def _place_weights(weights: Values | None, dtype: np.dtype) -> Array | None:
    if weights is None:
        return None
    return place(weights, dtype)


def _are_bytes(values: Values) -> bool:
    return values.dtype in (np.int8, np.uint8)


def _are_halves(values: Values) -> bool:
    return values.dtype in (np.float16, jnp.bfloat16)


def _place_rows(x: Values, dtype: np.dtype) -> Array:
    """Bytes, such as genotypes, travel as they are."""
    return place(x, x.dtype if _are_bytes(x) else dtype)


def _cast(values: Any, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):  # Rows of weight 0 may hold anything.
        return np.asarray(values, dtype)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _check_shapes(x: Values, y: Values, weights: Values | None) -> None:
    shapes = f"x has shape {x.shape} and y has shape {y.shape}"
    if x.ndim not in (1, 2) or x.shape[1:] == (0,):
        raise ValueError(f"x must have shape (n, p) or (n,), with at least one input: {shapes}.")
    if y.ndim not in (1, 2) or y.shape[1:] == (0,):
        raise ValueError(f"y must have shape (n,) or (n, outputs): {shapes}.")
    if len(x) != len(y):
        hint = " If each sample is a column, transpose them." * (x.shape[-1] == y.shape[-1])
        raise ValueError(f"x and y must have the same number of rows: {shapes}.{hint}")
    if weights is not None:
        check_one_a_row(weights, len(x))


def _check_points(x: Values, weights: Values | None) -> None:
    if x.ndim not in (1, 2) or x.size == 0:
        raise ValueError(f"x must have shape (n, d) or (n,), and not be empty; it has {x.shape}.")
    if weights is not None:
        check_one_a_row(weights, len(x))


def check_one_a_row(weights: Values, n: int) -> None:
    """Checks the shape of the weights."""
    if weights.shape != (n,):
        raise ValueError(f"weights must have shape ({n},), one a row, not {weights.shape}.")


def _check_values(
    name: str, values: Values, names: Names, weights: Values | None, dtype: np.dtype
) -> None:
    if not isinstance(values, np.ndarray) or _are_bytes(values):
        return
    if isinstance(weights, Array):  # Which rows count is not known, so bad ones get a status.
        counted = (abs(values) <= np.finfo(dtype).max).reshape(len(values), -1).all(axis=1)
    else:
        counted = None if weights is None else weights > 0
        check_finite(name, values, names, _LEAVE_CELL_OUT if name == "y" else LEAVE_OUT, counted)
    check_precision(name, values, names, dtype, counted)


def _check_weights(weights: np.ndarray, dtype: np.dtype, least: float, in_words: str) -> None:
    rule = f"weights are counts of rows: finite, not negative, and adding up to {in_words}"
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(bad):
        raise ValueError(f"{rule}. Row {bad[0]} has weight {weights[bad[0]]}.")
    total = weights.sum(dtype=float)
    if not least <= total <= np.finfo(dtype).max:
        remedy = "scale them to the number of rows" if total else "give some row a weight"
        raise ValueError(f"{rule}. These add up to {total:g}; {remedy}.")


def check_finite(
    name: str, values: np.ndarray, names: Names, remedy: str, counted: np.ndarray | None = None
) -> None:
    """Names the first NaN or infinity among the rows that are `counted`."""
    bad = ~np.isfinite(values)
    if counted is not None:
        bad[~counted] = False
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        more = f" (and in {bad.sum() - 1:,} more places)" if bad.sum() > 1 else ""
        what = "NaN" if np.isnan(values[index]) else "infinity"
        raise ValueError(f"{name} holds {what} at {_place_name(index, names)}{more}. {remedy}")


def refuse_cells(name: str, values: Any, is_bad: Any, weights: Data | None, rule: str) -> None:
    """Names the first bad value in a row that counts, and the rule that it breaks."""
    is_bad = is_bad.reshape(len(is_bad), -1)
    if weights is not None and np.shape(weights) == (len(is_bad),):
        is_bad = is_bad & (np.asarray(weights)[:, None] > 0)
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        place = f"row {row}" + f", column {column}" * (is_bad.shape[1] > 1)
        value = values.reshape(is_bad.shape)[row, column]
        raise ValueError(f"{name} is {value:g} at {place}. {rule}")


def check_precision(
    name: str, values: np.ndarray, names: Names, dtype: np.dtype, counted: np.ndarray | None
) -> None:
    """Refuses a cast that would overflow, or leave a column fewer than about 500 levels."""
    if np.can_cast(values.dtype, dtype) or dtype == np.float64:
        return
    table = (values if counted is None else values[counted]).reshape(-1, values[0].size)
    if len(table) == 0:
        return
    low = table.min(axis=0).astype(float)
    high = table.max(axis=0).astype(float)
    size = np.maximum(abs(low), abs(high))
    info = np.finfo(dtype)
    varies = high - low > 2 * np.finfo(float).eps * size
    coarse = varies & (high - low < 500 * np.maximum(info.eps * size, info.tiny))
    for column in np.flatnonzero(coarse | (size > info.max)):
        resolved = high[column] - low[column] > 4 * info.eps * size[column] >= info.tiny
        exact = size[column] <= info.max and all(table[:, column].astype(dtype) == table[:, column])
        if not (resolved and exact):
            where = f"{column_name(column, names)} of " if name == "x" or len(low) > 1 else ""
            raise ValueError(
                f"float32 cannot hold the variation in {where}{name}, which runs from "
                f"{low[column]} to {high[column]}. {ENABLE_X64}, or centre and rescale it."
            )


def _is_number(cell: Any) -> bool:
    try:
        np.array([cell], object).astype(float).item()
    except (TypeError, ValueError):
        return False
    return True


def _place_name(index: tuple[Any, ...], names: Names) -> str:
    if len(index) == 1:
        return f"row {index[0]}"
    return f"row {index[0]}, {column_name(index[1], names)}"


def column_name(column: Any, names: Names) -> str:
    """Returns what a message calls a column."""
    if names:
        return f"column {column} ({names[column]!r})"
    return f"column {column}"
