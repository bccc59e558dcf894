"""A prediction taken apart into its terms."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.model import Model, by_member
from jbrnn.brnn.posterior import prediction
from jbrnn.core import device, rows
from jbrnn.core.checks import Data
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.core.linalg import full_precision
from jbrnn.networks.constant import Constant


class Component(NamedTuple):
    """The posterior of one term's part of each row's output, (n,) or (n, outputs)."""

    mean: Array
    variance: Array


@device.of_data
def components(model: Model, x: Data) -> dict[str, Component]:
    """Each kernel term's part of the prediction, and any network's.

    The means add up to the prediction less a constant. They are in y's units for numbers, in those
    of log y where the automatic model took it, and otherwise in the outputs', such as log odds.

    Args:
        model, x: As in `predict`, with x of shape (n, p).

    Returns:
        A `Component` for each term by name, and for the "network" if there is one.

    >>> import jbrnn
    >>> x = jnp.array([[0.0], [0], [1], [1], [2], [2]])
    >>> y = jnp.array([1.0, 1.2, 3, 3.2, 2, 2.2])
    >>> model = jbrnn.fit(jax.random.key(0), x, y, kernel={"cage": jbrnn.kernels.Factor(column=0)})
    >>> print(components(model, x[:4])["cage"].mean.round(1))
    [-1. -1.  1.  1.]
    """
    return _components(model, prediction.new_rows(model, x))


@jax.jit
@full_precision
def _components(model: Model, x: Array) -> dict[str, Component]:
    chunk = device.chunk_rows(prediction.row_width(model) * model.beta.dtype.itemsize)

    def of(member: Model) -> dict[str, Component]:
        return rows.each(lambda part: _of_member(member, part), x, chunk=chunk)

    def mixed(own: Component) -> Component:
        moments = own.mean.mean(axis=0), own.variance.mean(axis=0) + own.mean.var(axis=0)
        return Component(*(prediction.shaped_as_y(model, a) for a in moments))

    return {name: mixed(own) for name, own in jax.lax.map(of, by_member(model)).items()}


def _of_member(member: Model, x: Array) -> dict[str, Component]:
    z, process = prediction.scaled(member, x), member._process

    def component(mean: Array, variance: Array | float, jacobian: Jacobian) -> Component:
        variance += jnp.diagonal(member._covariance._of_outputs(jacobian), axis1=1, axis2=2)
        unit, factor = (
            jnp.reshape(a, (1, -1)) for a in (member.y_scaling.scale, member._inflation)
        )
        mean = prediction.unless_finite(x, member._sharpness * mean)
        return Component(unit * mean, unit**2 * factor * variance)

    found = {}
    for name in process.terms.by_name() if process else ():
        assert process is not None
        own = dataclasses.replace(process, terms=process.terms.only(name)).at(member.x_scaling, z)
        slopes = Jacobian((Block(slopes=own.slopes),))
        found[name] = component(own.mean, own.variance + own.missed, slopes)
    if not isinstance(member._network, Constant):
        mean, jacobian = member._network.linearize(member.params, z)
        mean += 0 if member._shift is None else jacobian.times(member._shift)
        found["network"] = component(mean, 0.0, jacobian)
    return found
