"""A prediction taken apart into its terms."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn import linalg
from jbrnn.core import columns
from jbrnn.core.checks import Data
from jbrnn.latent.posterior import Conditional
from jbrnn.likelihoods.noise import OutputPosterior
from jbrnn.linalg.jacobian import Jacobian
from jbrnn.networks import fixed
from jbrnn.posterior import members, more_rows, outputs, pooling
from jbrnn.posterior.model import Model
from jbrnn.runtime import compiling, device

T = TypeVar("T")


class Component(NamedTuple):
    """The posterior of one term's part of each row's output, (n,) or (n, outputs)."""

    mean: Array
    variance: Array


@device.of_data
def components(model: Model, x: Data) -> dict[str, Component]:
    """Returns each kernel term's part of the prediction, and any network's.

    The means add up to the prediction less a constant. They are in y's units for numbers, in those
    of log y where the automatic model took it, and otherwise in the outputs', such as log odds.

    Args:
        model, x: As in `predict`, with x of shape (n, p).

    Returns:
        A `Component` for each term by name, and for any "network" and "fixed" effects.

    >>> import jbrnn
    >>> x = jnp.array([[0.0], [0], [1], [1], [2], [2]])
    >>> y = jnp.array([1.0, 1.2, 3, 3.2, 2, 2.2])
    >>> model = jbrnn.fit(jax.random.key(0), x, y, kernel={"cage": jbrnn.kernels.Factor(column=0)})
    >>> print(components(model, x[:4])["cage"].mean.round(1))
    [-1. -1.  1.  1.]
    """
    model = members.checked(model)
    return _components(model, more_rows.inputs(model, x))


def mixed(model: Model, parts: Callable[[Model, Array], T], x: Array) -> T:
    """Returns a tree of each member's components at some rows, mixed over the members."""

    def over_members(component: Component) -> Component:
        return Component(*map(model.layout.shaped_as_y, members.mixed_moments(*component)))

    by_member = members.each_by_rows(parts, model, x, outputs.numbers_per_row(model))
    return jax.tree.map(over_members, by_member, is_leaf=lambda node: isinstance(node, Component))


def in_units(member: Model, part: Conditional) -> Component:
    """Returns a part of the outputs with the weights' uncertainty, in the reported units."""
    of_weights = member.covariance.of_outputs(Jacobian.of(part.jacobian))
    variance = OutputPosterior(part.mean, part.covariance + of_weights).variance + part.unexplained
    scale = member.likelihood.output_units(member.y_scaling).scale
    inflation = jnp.reshape(member.inflation, (1, -1))
    return Component(scale * member.sharpness * part.mean, scale**2 * inflation * variance)


def of_weights_alone(member: Model, mean: Array, jacobian: Array) -> Conditional:
    """Returns a part of the outputs that has this mean at the mode, and this Jacobian."""
    if member.shift is not None:
        mean += jacobian @ member.shift
    zeros = jnp.zeros_like(mean)
    return Conditional(mean, linalg.diagonal_matrices(zeros), zeros, jacobian)


@compiling.program()
def _components(model: Model, x: Array) -> dict[str, Component]:
    return mixed(model, _of_member, x)


def _of_member(member: Model, x: Array) -> dict[str, Component]:
    """A term that only one of the automatic model's members has is 0 in the other."""
    if member.second is None:
        return _of_one(member, x)
    names = [*member.terms.by_name(), *member.second.model.terms.by_name()]
    if fixed.has_network(member.mean_function):
        names.append("network")
    zeros = jnp.zeros_like(member.beta, shape=(len(x), member.outputs))
    absent = dict.fromkeys(names, Component(zeros, zeros))
    return pooling.of_both(lambda one: absent | _of_one(one, x), member)


def _of_one(member: Model, x: Array) -> dict[str, Component]:
    z = outputs.scaled(member, x)
    parts = {}
    if member.latent is not None:
        parts = {name: member.latent.only(name).at(z) for name in member.terms.by_name()}
    function = member.mean_function
    mean, jacobian = function.linearize(member.params, z)
    of_network = jacobian.dense()
    if isinstance(function, fixed.Fixed):
        effects = member.params.effects
        is_effect = jnp.arange(member.size)[None, None] >= member.size - effects.size
        linear = columns.take(z, function.columns) @ effects
        parts["fixed"] = of_weights_alone(member, linear, jnp.where(is_effect, of_network, 0))
        mean -= linear
        of_network = jnp.where(is_effect, 0, of_network)
    if fixed.has_network(function):
        parts["network"] = of_weights_alone(member, mean, of_network)

    def reported(part: Conditional) -> Component:
        mean, variance = in_units(member, part)
        return Component(outputs.unless_finite(x, mean), variance)

    return {name: reported(part) for name, part in parts.items()}
