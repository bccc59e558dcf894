"""How rows are read for each metric.

The cosine metric is Euclidean clustering of unit rows, with the centres kept on their sphere.
"""

from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jbrnn.core import checks, rows
from jbrnn.core.checks import Data, Values
from jbrnn.runtime import device

NAMES = ("euclidean", "cosine")
_BITS = jnp.uint16


class Sphere(NamedTuple):
    """Where the unit sphere lies in some units."""

    middle: Array
    radius: Array


def stored(x: Array) -> Array:
    """Returns the rows as `read` takes them.

    A CPU would convert all of an array of bfloat16 to slice some of it, so there it is held as its
    bits. Rows that really are 16-bit integers are widened, to tell them from those.
    """
    if x.dtype == jnp.bfloat16 and device.on_cpu():
        return _bits(x)
    if x.dtype == _BITS:
        return x.astype(jnp.int32)
    return x


@jax.custom_jvp
def _bits(x: Array) -> Array:
    return x.view(_BITS)


@_bits.defjvp
def _bits_jvp(*_: object) -> NoReturn:
    raise ValueError("On a CPU, this has no derivative in rows of bfloat16. Pass float32.")


def read(x: Array, dtype: DTypeLike, metric: str = "euclidean") -> Array:
    """Converts `stored` rows to those whose Euclidean distances count."""
    if x.dtype == _BITS:
        x = x.view(jnp.bfloat16)
    x = x.astype(dtype)
    if metric == "cosine":
        return unit(x)
    return x


def unit(x: Array) -> Array:
    """Brings rows to length 1, however large or small they were. A row of zeros becomes NaN."""
    x = x / abs(x).max(axis=1, keepdims=True)
    return x / jnp.sqrt(jnp.sum(x**2, axis=1, keepdims=True))


def project(centers: Array, sphere: Sphere | None) -> Array:
    """Returns the sphere's nearest point to each centre, or the centres if there is no sphere.

    All of its points are as near to its middle, which goes along the first axis.
    """
    if sphere is None:
        return centers
    offsets = centers - sphere.middle[None]
    first_axis = np.eye(1, centers.shape[1], dtype=bool)
    offsets = jnp.where((offsets == 0).all(axis=1, keepdims=True) & first_axis, 1, offsets)
    return sphere.middle[None] + sphere.radius * unit(offsets)


def usable(x: Array, metric: str) -> Array:
    """Returns which rows have distances: those that are finite and, for cosines, not all 0."""

    def per_chunk(part: Array) -> Array:
        if part.dtype == _BITS:
            part = read(part, jnp.float32)
        is_finite = jnp.isfinite(part).all(axis=1)
        if metric == "cosine":
            return is_finite & (part != 0).any(axis=1)
        return is_finite

    return rows.each(per_chunk, x, chunk=device.chunk_rows(4 * x.shape[1]))


def zero_rows(x: Values, counted: Values | bool) -> np.ndarray:
    """Returns the indices of the `counted` rows that hold only zeros."""
    return np.flatnonzero(~x.any(axis=tuple(range(1, x.ndim))) & counted)


def require_directions(name: str, x: Data, weights: Data | None, metric: str) -> None:
    """Refuses checked host data with a row of zeros that counts, if the metric is the cosine."""
    if metric != "cosine" or isinstance(x, Array) or isinstance(weights, Array):
        return
    values = checks.as_numbers(name, x)
    counted = weights is None or checks.as_numbers("weights", weights) > 0
    zeros = zero_rows(values, counted)
    if not len(zeros):
        return
    others = ""
    if len(zeros) > 1:
        others = f" (and in {len(zeros) - 1:,} more)"
    raise ValueError(
        f"{name} holds only zeros in row {zeros[0]}{others}, which has no direction and so no "
        "cosine. Replace the row or leave it out."
    )
