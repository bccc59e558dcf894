"""Models that hold a user's own code. A file keeps its outputs, to know it again by."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jbrnn.baselines import Backprop
from jbrnn.core import checks, trees
from jbrnn.core.trees import PyTree
from jbrnn.kernels import Deep, Kernel
from jbrnn.likelihoods import Likelihood, Noise
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.networks.fixed import bare
from jbrnn.networks.network import General, MeanFunction, row_format_of
from jbrnn.posterior.model import Model
from jbrnn.runtime.precision import full_precision
from jbrnn.storage.archive import Refusal, users_code

Fitted: TypeAlias = Model | Backprop  # The results that have a network.


def flattened(model: Fitted) -> Fitted:
    """With a custom network's parameters as a tuple of arrays. Their containers are code too."""
    networks = {kernel.network for kernel in _custom_deep_kernels(model)}
    mean_function = bare(model.mean_function)
    if isinstance(mean_function, General):
        networks.add(mean_function.network)
        model = dataclasses.replace(model, params=tuple(jax.tree.leaves(model.params)))
    if len(networks) > 1:
        raise ValueError("load takes one network of your own, so a model cannot be saved with two.")
    return _with_deep_params(model, lambda kernel: tuple(jax.tree.leaves(kernel.params)))


def restored(model: Fitted) -> Fitted:
    """Undoes `flattened`, and tries the user's code on values that no damage can have touched."""
    network, dtype = model.mean_function, model.dtype
    row = jax.ShapeDtypeStruct(model.x_scaling.scale.shape[-1:], dtype)

    def of_kernel(kernel: Deep) -> PyTree:
        read = jax.ShapeDtypeStruct((1, len(kernel.columns or range(row.shape[0]))), dtype)
        with users_code("network"):
            shapes = jax.eval_shape(kernel.first_params, jax.random.key(0), read)
        return _in_structure(shapes, kernel.params, model.status.ndim)

    model = _with_deep_params(model, of_kernel)
    if isinstance(bare(network), General):
        with users_code("network"):
            params = jax.eval_shape(network.init, jax.random.key(0), row)
        leaves = _in_structure(params, model.params, model.status.ndim)
        model = dataclasses.replace(model, params=leaves)
    elif activation := own(network).get("activation"):
        network = Dense((2,), activation=activation)
        params = jax.eval_shape(network.init, jax.random.key(0), row)
    else:
        return model
    with users_code("network or activation"):
        use = network.linearize if isinstance(model, Model) else network.apply
        jax.eval_shape(use, params, jax.ShapeDtypeStruct((4, *row.shape), dtype))
    return model


def _in_structure(like: PyTree, leaves: Sequence[Any], leading_axes: int) -> PyTree:
    """Returns a file's arrays in the structure of a network's parameters."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(like)]
    saved = [leaf.shape[leading_axes:] for leaf in leaves]
    if shapes != saved:
        raise Refusal(f"this network's parameters have shapes {shapes}, and the file's {saved}.")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _is_custom_deep(node: Any) -> bool:
    return isinstance(node, Deep) and node.network is not None


def _custom_deep_kernels(model: Fitted) -> list[Deep]:
    if not isinstance(model, Model):
        return []
    nodes = jax.tree.leaves(model.terms.kernels, is_leaf=_is_custom_deep)
    return list(filter(_is_custom_deep, nodes))


def _with_deep_params(model: Fitted, params_of: Callable[[Deep], PyTree]) -> Fitted:
    """Returns the model with other parameters in each `Deep` kernel that has a user's network."""
    if not _custom_deep_kernels(model):
        return model
    assert isinstance(model, Model)
    assert model.latent is not None

    def changed(node: Any) -> Any:
        if _is_custom_deep(node):
            return node.replace(params=params_of(node))
        return node

    terms = jax.tree.map(changed, model.terms, is_leaf=_is_custom_deep)
    return dataclasses.replace(model, latent=dataclasses.replace(model.latent, terms=terms))


def has_users_code(kernel: Kernel) -> bool:
    """Returns whether a kernel can be evaluated only with code that no file holds."""
    if isinstance(kernel, Deep):
        return kernel.network is not None or has_users_code(kernel.kernel)
    return not type(kernel).__module__.startswith("jbrnn.")


def own(network: MeanFunction | None) -> dict[str, Any]:
    """A user's code in a network, as the arguments that `load` needs."""
    if isinstance(network := bare(network), General):
        return {"network": network.network}
    built = network.parts[0].network if isinstance(network, Additive) else network
    activation = getattr(built, "activation", None)
    return {"activation": activation} if callable(activation) else {}


@full_precision
def probe(model: Fitted) -> np.ndarray | None:
    """The first member's outputs for a few fixed rows, if they depend on the user's code."""
    if not own(network := model.mean_function):
        return None
    inputs, params = model.x_scaling.scale.shape[-1], jax.device_get(model.params)
    for _ in model.status.shape:
        params = trees.take(params, 0)
    rows = np.sin(np.arange(1, 4 * inputs + 1)).reshape(4, inputs).astype(model.dtype)
    row_format = row_format_of(network)
    if row_format is not None:
        rows = row_format.made_valid(rows)
    with checks.holding(model.dtype):
        return jax.device_get(jax.jit(network.apply)(*jax.device_put((params, rows))))


def probe_likelihood(likelihood: Likelihood, columns: int) -> np.ndarray | None:
    """A user's likelihood at a few fixed outputs: the mean, and the log density near it."""
    if likelihood.has_closed_forms():
        return None

    def at(f: jax.Array) -> jax.Array:
        mean = likelihood.mean_vector(f, noise := Noise(jnp.full((), 2, f.dtype), f[:0]))
        values = (likelihood.total_log_prob(y, f, noise) for y in (mean, jnp.ceil(mean)))
        return jnp.hstack([mean, *values, likelihood.std(f, noise)])

    outputs = np.sin(np.arange(1, 4 * likelihood.outputs(columns) + 1)) / 2 + 1
    return jax.device_get(
        jax.jit(jax.vmap(at))(jax.device_put(outputs.reshape(4, -1).astype("f4")))
    )


@full_precision
def probe_kernels(model: Any) -> np.ndarray | None:
    """The user's own kernels, for a few of the first member's rows."""
    if not isinstance(model, Model) or model.latent is None:
        return None
    kernels = list(filter(has_users_code, model.terms.multiplicands))
    if not kernels:
        return None
    kernels, x = jax.device_get((kernels, model.latent.x[..., :4, :]))
    for _ in model.status.shape:
        kernels, x = trees.take((kernels, x), 0)
    with checks.holding(model.dtype):
        return np.array([jax.device_get(kernel(x, x)) for kernel in kernels])


def same(found: Any, saved: Any) -> bool:
    """Whether two probes agree, as far as another device may round otherwise."""
    if found is None or np.shape(found) != np.shape(saved):
        return False
    size = np.nan_to_num(np.abs(saved), posinf=0).max()
    return np.allclose(found, saved, 0, 1e-3 * (1 + size), equal_nan=True)


def verify(model: Fitted, saved: np.ndarray) -> None:
    if not same(probe(model), saved):
        raise Refusal("the network or activation given is not the one that it was fitted with.")
