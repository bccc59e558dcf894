"""Draws from the Laplace posterior. An ensemble's members take turns."""

import functools
from collections.abc import Callable

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

from jbrnn.brnn.model import Model, by_member, members
from jbrnn.brnn.posterior import prediction
from jbrnn.core import checks, device
from jbrnn.core.checks import Data
from jbrnn.core.linalg import full_precision
from jbrnn.core.trees import PyTree


@device.of_data
def draw(key: Array, model: Model, x: Data, *, count: int = 100) -> Array:
    """Plausible functions, at the rows of x.

    They are the network linearized about its weights, as in `predictive`, and hold no noise. One
    key gives the same functions at any x.

    Args:
        key, count: A random key, and how many to draw.
        model, x: As in `predict`, with x of shape (n, p).

    Returns:
        y's means in its own units, (count, n) or (count, n, outputs), or the classes'
        probabilities, (count, n, k).
    """
    x = prediction.new_rows(model, x)
    return _functions(checks.key(key), model, x, _checked(count, model, len(x)))


@device.of_data
def draw_params(key: Array, model: Model, *, count: int = 100) -> PyTree:
    """The weights behind `draw`.

    Where the data says little they stray far, and the network itself is then far from linear in
    them. So its own outputs at these weights scatter more than `draw`'s do.

    Args:
        key, model, count: As in `draw`.

    Returns:
        A pytree like one member's `params`, with a leading axis of `count`.
    """
    members(model)
    return _weights(checks.key(key), model, _checked(count, model, 0))


def _checked(count: int, model: Model, rows: int) -> int:
    count = checks.whole_number("count", count)
    each = model._occam.shape[-1] + 4 * rows * model._network.outputs
    device.require_memory(
        count * each * model.beta.dtype.itemsize, f"{count:,} draws", "Use a smaller count."
    )
    return count


def _each(value: Callable[[Model, PyTree], PyTree], key: Array, model: Model, count: int) -> PyTree:
    """`value(member, shift)` for random shifts of the members' weights."""
    ensemble = by_member(model)
    size = len(ensemble.status)

    def of(member: Model, keys: Array) -> PyTree:
        unravel, mean = ravel_pytree(member.params)[1], member._shift

        def one(key: Array) -> PyTree:
            shift = member._covariance.sample(key)
            return value(member, unravel(shift if mean is None else mean + shift))

        return jax.lax.map(one, keys, batch_size=32)

    drawn = device.batch(of, ensemble, jax.random.split(key, (size, -(-count // size))))
    return jax.tree.map(lambda a: jax.lax.collapse(a.swapaxes(0, 1), 0, 2)[:count], drawn)


@functools.partial(jax.jit, static_argnames="count")
@full_precision
def _weights(key: Array, model: Model, count: int) -> PyTree:
    def shifted(member: Model, shift: PyTree) -> PyTree:
        return jax.tree.map(jax.lax.add, member.params, shift)

    return _each(shifted, key, model, count)


@functools.partial(jax.jit, static_argnames="count")
@full_precision
def _functions(key: Array, model: Model, x: Array, count: int) -> Array:
    def function(member: Model, shift: PyTree) -> Array:
        rows, apply = prediction.scaled(member, x), member._network.apply
        mean, change = jax.jvp(lambda params: apply(params, rows), (member.params,), (shift,))
        f = prediction.unless_finite(x, mean + change)
        means = jax.vmap(member._likelihood._mean, (0, None))(f, member._noise)
        return (
            means
            if member.classes
            else prediction.shaped_as_y(member, member.y_scaling.invert(means))
        )

    return _each(function, key, model, count)
