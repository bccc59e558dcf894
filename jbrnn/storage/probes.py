"""Recognizes a user's code by what it computes.

A file holds no code. It holds a *probe* in its place: the outputs of a user's network, likelihood
or kernel for a few fixed inputs. When the code is supplied again, its probe must agree with the
saved one. The inputs belong to the file format, and must never change.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.core import checks, trees
from jbrnn.core.trees import PyTree
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.networks.network import row_format_of
from jbrnn.posterior.model import Model
from jbrnn.runtime.precision import full_precision
from jbrnn.storage import user_code
from jbrnn.storage.user_code import Fitted

_ROWS = 4
_TOLERANCE = 1e-3  # Another device may round differently.


@full_precision
def of_network(model: Fitted) -> np.ndarray | None:
    """Returns the first member's outputs for fixed rows, if they depend on the user's code."""
    network = model.mean_function
    if not user_code.load_arguments(network):
        return None
    params = _of_first_member(model.params, model)
    rows = _sines(model.x_scaling.scale.shape[-1]).astype(model.dtype)
    row_format = row_format_of(network)
    if row_format is not None:
        rows = row_format.made_valid(rows)
    with checks.holding(model.dtype):
        return jax.device_get(jax.jit(network.apply)(*jax.device_put((params, rows))))


def of_likelihood(likelihood: Likelihood, targets: int) -> np.ndarray | None:
    """Returns a row of values for each of a few fixed outputs, if the likelihood is a user's.

    A row has the mean, the log densities of the mean and of its ceiling, and the deviation.

    Args:
        targets: The number of columns in y.
    """
    if likelihood.has_closed_forms():
        return None

    def values_at(outputs: jax.Array) -> jax.Array:
        noise = Noise(jnp.full((), 2, outputs.dtype), outputs[:0])
        mean = likelihood.mean_vector(outputs, noise)
        at_mean = likelihood.total_log_prob(mean, outputs, noise)
        at_ceiling = likelihood.total_log_prob(jnp.ceil(mean), outputs, noise)
        return jnp.hstack([mean, at_mean, at_ceiling, likelihood.recorded_std(outputs, noise)])

    outputs = _sines(likelihood.outputs(targets)) / 2 + 1
    values = jax.jit(jax.vmap(values_at))(jax.device_put(outputs.astype(np.float32)))
    return jax.device_get(values)


@full_precision
def of_kernels(model: Fitted | None) -> np.ndarray | None:
    """Returns the matrices of any user's kernels, between the first member's first few rows."""
    if not isinstance(model, Model) or model.latent is None:
        return None
    kernels = [kernel for kernel in model.terms.multiplicands if user_code.is_in_kernel(kernel)]
    if not kernels:
        return None
    kernels, x = _of_first_member((kernels, model.latent.x[..., :_ROWS, :]), model)
    with checks.holding(model.dtype):
        return np.array([jax.device_get(kernel(x, x)) for kernel in kernels])


def agree(probe: Any, saved: Any) -> bool:
    """Returns whether a probe is the saved one, up to rounding."""
    if probe is None or np.shape(probe) != np.shape(saved):
        return False
    largest = np.nan_to_num(np.abs(saved), posinf=0).max()
    return np.allclose(probe, saved, rtol=0, atol=_TOLERANCE * (1 + largest), equal_nan=True)


def _sines(columns: int) -> np.ndarray:
    """Returns a few rows that hold sin(1), sin(2) and so on."""
    return np.sin(np.arange(1, _ROWS * columns + 1)).reshape(_ROWS, columns)


def _of_first_member(tree: PyTree, model: Fitted) -> PyTree:
    """Returns some of a model's arrays on the host, without an ensemble's or a batch's axes."""
    tree = jax.device_get(tree)
    for _ in range(model.status.ndim):
        tree = trees.take(tree, 0)
    return tree
