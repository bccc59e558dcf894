"""From a fit's arguments to a network."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jbrnn.core import checks
from jbrnn.core.columns import positions
from jbrnn.core.row_format import RowFormat
from jbrnn.core.trees import PyTree
from jbrnn.networks.additive import Additive, Part, Parts
from jbrnn.networks.dense import ACTIVATIONS, Activation, Dense, Layers
from jbrnn.networks.network import General, MeanFunction, Network
from jbrnn.networks.starts import default_neurons

Sizes: TypeAlias = int | Sequence[int]
Neurons: TypeAlias = Sizes | Mapping[str, Sizes]
Groups: TypeAlias = Mapping[str, Any]


def architecture(
    shape: tuple[int, int, int],
    columns: checks.Names,
    *,
    neurons: Neurons | None,
    activation: Activation | None,
    groups: Groups | None,
    network: Network | None,
    spare: bool = False,
) -> MeanFunction:
    """Returns the network for (rows, inputs, outputs). With `spare`, groups may omit columns."""
    rows, inputs, outputs = shape
    if network is not None:
        if not isinstance(network, Network):
            raise ValueError(
                f"network must be a jbrnn.Network(init, apply) or a Flax NNX module, not "
                f"{network!r}."
            )
        if any(setting is not None for setting in (neurons, activation, groups)):
            raise ValueError(
                "Pass neurons, activation and groups for the built-in network, or network, but "
                "not both."
            )
        return General(network, outputs)
    activation = "tanh" if activation is None else activation
    if not callable(activation):
        checks.choice("activation", activation, ACTIVATIONS)

    def dense(sizes: Any, inputs: int, output_bias: bool) -> Dense:
        sizes = default_neurons(rows, inputs) if sizes is None else sizes
        sizes = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
        if isinstance(sizes, int) and sizes == 0:
            raise ValueError(
                "neurons must be a Python integer of at least 1, or () for a linear model, not 0."
            )
        layers = sizes if isinstance(sizes, tuple | list) else (sizes,)
        layers = tuple(checks.whole_number("neurons", size) for size in layers)
        return Dense(layers, outputs, activation, output_bias)

    if groups is None:
        return dense(neurons, inputs, output_bias=True)
    chosen = columns_by_group(groups, inputs, columns, spare=spare)
    sizes = neurons if isinstance(neurons, Mapping) else dict.fromkeys(chosen, neurons)
    if set(sizes) != set(chosen):
        raise ValueError(f"neurons must name the groups {list(chosen)}, not {list(sizes)}.")
    parts = [
        Part(name, read, dense(sizes[name], len(read), False)) for name, read in chosen.items()
    ]
    return Additive(tuple(parts))


def with_row_format(function: MeanFunction, row_format: RowFormat | None) -> MeanFunction:
    """Returns a user's network for packed rows of this format, if there is one."""
    if row_format is None:
        return function
    assert isinstance(function, General)
    return dataclasses.replace(function, row_format=row_format)


def behind(
    params: PyTree,
    shape: tuple[int, int, int],
    columns: checks.Names,
    activation: Activation | None,
    groups: Groups | None,
    network: Network | None,
) -> MeanFunction:
    """Returns the network that these parameters belong to."""

    def sizes(layers: Layers) -> tuple[int, ...]:
        return tuple(weights.shape[1] for weights in layers.weights[:-1])

    build = functools.partial(
        architecture, shape, columns, activation=activation, groups=groups, network=network
    )
    if network is not None:
        return build(neurons=None)
    if isinstance(params, Layers) and groups is None:
        built = build(neurons=sizes(params))
        biased = len(params.biases) == len(params.weights)
    elif isinstance(params, Parts) and groups is not None:
        built = build(neurons={name: sizes(layers) for name, layers in params.groups.items()})
        biased = params.bias is not None
    else:
        raise ValueError("params are not a plain dense network's. Pass their network or groups.")
    assert isinstance(built, Dense | Additive)
    return dataclasses.replace(built, output_bias=biased)


def columns_by_group(
    groups: Groups, inputs: int, names: checks.Names, *, spare: bool = False
) -> dict[str, tuple[int, ...]]:
    """Checks the `groups` argument, and returns each group's positions."""
    if not isinstance(groups, Mapping) or not all(isinstance(name, str) for name in groups):
        raise ValueError('groups must map names to columns of x, as in {"a": [0, 1], "b": [2]}.')
    chosen = {
        name: positions(f"Group {name!r}", groups[name], inputs, names) for name in sorted(groups)
    }
    unused = sorted(set(range(inputs)).difference(*chosen.values()))
    if unused and not spare:
        raise ValueError(f"Columns {unused[:10]} of x are in no group. Add them, or drop them.")
    return chosen
