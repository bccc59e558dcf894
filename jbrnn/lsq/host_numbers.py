"""A user's numbers as the residuals get them: unmasked, and in a dtype that does not overflow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.core import checks
from jbrnn.core.trees import PyTree
from jbrnn.lsq import precision
from jbrnn.lsq.probing import is_whole


def require_unmasked(name: str, data: PyTree) -> None:
    """Refuses masked values. Which residuals they would reach, only the user's function knows."""
    for path, leaf in jax.tree.leaves_with_path(data):
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            index = np.argwhere(np.ma.getmaskarray(leaf))[0].tolist()
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} is masked at {index}. Leave those values out "
                "of all arrays, as in t[~y.mask] and y.compressed()."
            )


def converted(name: str, values: Any, dtype: np.dtype, *, is_index: bool, multiplies: bool) -> Any:
    """Returns real numbers in the working dtype, or refuses host values that it would spoil.

    Indices stay whole. So do wide integers, whose differences are exact, unless the function
    `multiplies` integers, since their products overflow in silence.
    """
    if is_index and not _is_in_range(values):
        raise ValueError(f"{name} holds whole numbers too large for 32 bits. {checks.ENABLE_X64}.")
    is_wide = jnp.issubdtype(values.dtype, jnp.signedinteger) and values.dtype.itemsize >= 4
    if is_index or (is_wide and not multiplies and _is_in_range(values)):
        return values
    if not (is_whole(values) or jnp.issubdtype(values.dtype, jnp.floating)):
        return values
    if isinstance(values, np.ndarray):
        precision.require_precision(name, values, dtype)
    elif is_wide:
        return precision.unless_merged(values, dtype)
    return values.astype(dtype)


def _is_in_range(values: Any) -> bool:
    if not isinstance(values, np.ndarray):
        return True
    return bool(np.all(values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) == values))
