"""Models that hold a user's own code. A file keeps its outputs, to know it again by."""

import dataclasses
from typing import Any, TypeAlias

import jax
import numpy as np

from jbrnn.baselines import Backprop
from jbrnn.brnn.model import Model
from jbrnn.core import trees
from jbrnn.core.linalg import full_precision
from jbrnn.networks.additive import Additive
from jbrnn.networks.network import Architecture, General
from jbrnn.storage.archive import Refusal

Fitted: TypeAlias = Model | Backprop  # The results that have a network.


def flattened(model: Fitted) -> Fitted:
    """With a custom network's parameters as a tuple of arrays. Their containers are code too."""
    if not isinstance(model._network, General):
        return model
    return dataclasses.replace(model, params=tuple(jax.tree.leaves(model.params)))


def unflattened(model: Fitted) -> Fitted:
    if not isinstance(network := model._network, General):
        return model
    row = jax.ShapeDtypeStruct(model.x_scaling.scale.shape[-1:], model._dtype)
    wanted, structure = jax.tree.flatten(jax.eval_shape(network.init, jax.random.key(0), row))
    shapes, saved = [a.shape for a in wanted], [a.shape[model.status.ndim :] for a in model.params]
    if shapes != saved:
        raise Refusal(f"this network's parameters have shapes {shapes}, and the file's {saved}.")
    return dataclasses.replace(model, params=jax.tree.unflatten(structure, model.params))


def own(network: Architecture | None) -> dict[str, Any]:
    """A user's code in a network, as the arguments that `load` needs."""
    if isinstance(network, General):
        return {"network": network.network}
    built = network.parts[0].network if isinstance(network, Additive) else network
    activation = getattr(built, "activation", None)
    return {"activation": activation} if callable(activation) else {}


@full_precision
def probe(model: Fitted) -> np.ndarray | None:
    """The first member's outputs for a few fixed rows, if they depend on the user's code."""
    if not own(network := model._network):
        return None
    inputs, params = model.x_scaling.scale.shape[-1], jax.device_get(model.params)
    for _ in model.status.shape:
        params = trees.take(params, 0)
    rows = np.sin(np.arange(1, 4 * inputs + 1)).reshape(4, inputs).astype(model._dtype)
    with jax.enable_x64(jax.enable_x64.value or model._dtype == np.float64):
        return jax.device_get(jax.jit(network.apply)(*jax.device_put((params, rows))))


def verify(model: Fitted, saved: np.ndarray) -> None:
    found, size = probe(model), np.nan_to_num(abs(saved)).max()
    if found is None or not np.allclose(found, saved, 0, 1e-3 * (1 + size), equal_nan=True):
        raise Refusal("the network or activation given is not the one that it was fitted with.")
