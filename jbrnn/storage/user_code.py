"""Models that hold a user's own network or activation.

A file holds no code, and the containers of a custom network's parameters are code too. So those
parameters are saved as a flat tuple of arrays, and get their structure back from the network that
the user passes to `load`. `probes.py` checks that it is the same network.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from jbrnn.baselines import Backprop
from jbrnn.core.trees import PyTree
from jbrnn.kernels import Deep, Kernel
from jbrnn.networks.additive import Additive
from jbrnn.networks.dense import Dense
from jbrnn.networks.fixed import bare
from jbrnn.networks.network import General, MeanFunction
from jbrnn.posterior.model import Model
from jbrnn.storage.archive import Refusal, users_code

Fitted: TypeAlias = Model | Backprop  # The results that have a network.


def load_arguments(mean_function: MeanFunction | None) -> dict[str, Any]:
    """Returns any code of the user's in a mean function, as the arguments that `load` needs."""
    network = bare(mean_function)
    if isinstance(network, General):
        return {"network": network.network}
    if isinstance(network, Additive):
        network = network.parts[0].network
    activation = getattr(network, "activation", None)
    if callable(activation):
        return {"activation": activation}
    return {}


def is_in_kernel(kernel: Kernel) -> bool:
    """Returns whether a kernel can be evaluated only with code that no file holds."""
    if isinstance(kernel, Deep):
        return kernel.network is not None or is_in_kernel(kernel.kernel)
    return not type(kernel).__module__.startswith("jbrnn.")


def flattened(model: Fitted) -> Fitted:
    """Returns the model with the parameters of any custom network as a tuple of arrays."""
    networks = {kernel.network for kernel in _custom_deep_kernels(model)}
    mean_function = bare(model.mean_function)
    if isinstance(mean_function, General):
        networks.add(mean_function.network)
        model = dataclasses.replace(model, params=tuple(jax.tree.leaves(model.params)))
    if len(networks) > 1:
        raise ValueError("load takes one network of your own, so a model cannot be saved with two.")
    return _with_deep_params(model, lambda kernel: tuple(jax.tree.leaves(kernel.params)))


def restored(model: Fitted) -> Fitted:
    """Undoes `flattened`, and traces the user's code.

    The tracing uses no array from the file, so an error in it is the code's and not the file's.
    """
    network = model.mean_function
    inputs = model.x_scaling.scale.shape[-1]
    leading_axes = model.status.ndim
    row = jax.ShapeDtypeStruct((inputs,), model.dtype)

    def params_of(kernel: Deep) -> PyTree:
        columns = kernel.columns or range(inputs)
        kernel_rows = jax.ShapeDtypeStruct((1, len(columns)), model.dtype)
        with users_code("network"):
            shapes = jax.eval_shape(kernel.first_params, jax.random.key(0), kernel_rows)
        return _in_structure(shapes, kernel.params, leading_axes)

    model = _with_deep_params(model, params_of)
    arguments = load_arguments(network)
    if "network" in arguments:
        with users_code("network"):
            shapes = jax.eval_shape(network.init, jax.random.key(0), row)
        model = dataclasses.replace(model, params=_in_structure(shapes, model.params, leading_axes))
    elif "activation" in arguments:
        network = Dense((2,), activation=arguments["activation"])
        shapes = jax.eval_shape(network.init, jax.random.key(0), row)
    else:
        return model

    rows = jax.ShapeDtypeStruct((4, inputs), model.dtype)
    with users_code("network or activation"):
        if isinstance(model, Model):  # Its error bars need the Jacobian too.
            jax.eval_shape(network.linearize, shapes, rows)
        else:
            jax.eval_shape(network.apply, shapes, rows)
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
    return [node for node in nodes if _is_custom_deep(node)]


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
