"""A Gaussian process's log evidence as a plain function, for optimizers and samplers."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, known_noise, trees
from jbrnn.core.checks import Data, Table, Values
from jbrnn.kernels.base import Kernel
from jbrnn.kernels.terms import Terms
from jbrnn.linalg import by_output, normal_density
from jbrnn.runtime import compiling, device

_MATRICES = 2  # That the value alone holds at once.


@device.of_data
def log_evidence(
    kernel: Kernel | Mapping[str, Kernel], x: Data, y: Data, *, noise: Data, mean: Data = 0.0
) -> Array:
    """Returns the log density of y under a normal with the covariance kernel(x, x) + noise.

    Nothing is scaled or learned, and no prior or jitter is added. It has derivatives of any order
    in x, y, the noise, the mean and the kernel's fields.

    Args:
        kernel: A `jbrnn.kernels.Kernel`, or a dict of them to add up. A length or a variance that
            is not given is 1.
        x: The inputs, (n, p) or (n,).
        y: The targets, (n,), or (n, outputs) for independent outputs with the same kernel.
        noise: The noise's variance: one number, or of shape (n,), (1, outputs) or y's own.
        mean: y's mean, in the same shapes.

    Returns:
        A scalar. It is NaN if the covariance is not positive definite in the data's precision.

    >>> from jbrnn import kernels
    >>> print(log_evidence(kernels.Matern52(length=0.5), [0.0, 1], [1.0, 0], noise=0.1).round(3))
    -2.387
    """
    for name, given in {"x": x, "y": y}.items():
        values = checks.as_numbers(name, given)
        if isinstance(values, np.ndarray) and values.ndim:
            checks.check_finite(name, values, checks.column_names(given), "Leave the row out.")
    table = checks.table(x, y, None, fewest=0)
    names = checks.column_names(x)
    terms = Terms.of(kernel, table.inputs, names)
    terms.check_rows(x)
    n = len(table.x)
    noise = _by_cell("noise", noise, table)
    if isinstance(noise, np.ndarray):
        known_noise.checked(noise, noise, None, None)
    needed = _MATRICES * n**2 * table.dtype.itemsize
    device.require_memory(needed, f"A kernel on {n:,} rows", "Add up the evidence of batches.")
    noise = checks.place(noise, table.dtype)
    mean = checks.place(_by_cell("mean", mean, table), table.dtype)
    return _log_evidence(terms.on_device(table.dtype), table, noise, mean)


def _by_cell(name: str, given: Data, table: Table) -> Values:
    """Checks values for all, by row, by output or by cell, and gives them two axes."""
    if isinstance(given, bool | np.bool_):
        raise ValueError(f"{name} must hold numbers, not {given}.")
    values = checks.as_numbers(name, given)
    checks.shaped(name, values, (), table.y.shape[:1], (1, table.outputs), table.y.shape)
    values = values.reshape(len(values) if values.ndim else 1, -1)
    if isinstance(values, np.ndarray):
        checks.check_finite(name, values, None, "Every value must be finite.")
    return values


@compiling.program()
def _log_evidence(terms: Terms, table: Table, noise: Array, mean: Array) -> Array:
    data = table.rows()
    n = len(data.x)
    terms = terms.in_dtype(table.dtype)
    features = terms.features(data.x)
    matrix = trees.total(
        of_term if kernel.variance is None else kernel.variance * of_term
        for kernel, of_term in zip(terms.kernels, terms.matrices(features, features), strict=True)
    )
    residuals = data.y.reshape(n, -1) - mean.astype(table.dtype)
    noise = jnp.broadcast_to(noise.astype(table.dtype), (n, noise.shape[1]))
    noise *= jnp.where(noise >= 0, 1, jnp.nan).astype(table.dtype)
    if noise.shape[1] == 1:
        return normal_density.log_density(matrix, noise[:, 0], residuals)
    by_column = by_output.each(
        normal_density.log_density, matrix[None], noise.T, residuals.T[:, :, None]
    )
    return by_column.sum()
