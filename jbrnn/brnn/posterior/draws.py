"""Draws from the Laplace posterior. An ensemble's members take turns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.model import Model, by_member, members
from jbrnn.brnn.posterior import linearized, prediction, undetected
from jbrnn.brnn.posterior.distributions import Exponentiated, Predictive
from jbrnn.core import checks, compiling, device
from jbrnn.core.checks import Data
from jbrnn.core.scaling import Scaling
from jbrnn.core.trees import PyTree
from jbrnn.core.warping import Logged
from jbrnn.networks import subset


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


def _each(
    value: Callable[[Model], Callable[[Array, Array], PyTree]], key: Array, model: Model, count: int
) -> PyTree:
    """`value(member)(key, shift)` for random shifts of the members' flat weights."""
    ensemble = by_member(model)
    size = len(ensemble.status)

    def of(member: Model, keys: Array) -> PyTree:
        at, mean = value(member), member._shift

        def one(key: Array) -> PyTree:
            shift = member._covariance.sample(key)
            return at(jax.random.fold_in(key, 1), shift if mean is None else mean + shift)

        return jax.lax.map(one, keys, batch_size=32 if member._process is None else 4)

    drawn = device.batch(of, ensemble, jax.random.split(key, (size, -(-count // size))))
    return jax.tree.map(lambda a: jax.lax.collapse(a.swapaxes(0, 1), 0, 2)[:count], drawn)


@compiling.program("count")
def _weights(key: Array, model: Model, count: int) -> PyTree:
    def shifted(member: Model) -> Callable[[Array, Array], PyTree]:
        flat, unravel = subset.flat(member._network, member.params)
        return lambda _, shift: unravel(flat + shift)

    return _each(shifted, key, model, count)


@compiling.program("count")
def _functions(key: Array, model: Model, x: Array, count: int) -> Array:
    def function(member: Model) -> Callable[[Array, Array], Array]:
        rows, center = prediction.scaled(member, x), 0 if member._shift is None else member._shift
        mean, moved = linearized.function(member._network, member.params, rows)
        offsets = member._likelihood._offsets(member.y_scaling, x.astype(mean.dtype))
        mean += 0 if member._shift is None else moved(member._shift)
        if (process := member._process) is not None:
            mean += process.mean(member.x_scaling, rows)
            departure = process.drawn(member.x_scaling, rows)
        stretch, noise = _calibration(member, x)

        def at(key: Array, shift: Array) -> Array:
            change = moved(shift - center) + (
                0 if process is None else departure(key, shift - center)
            )
            change *= stretch
            change += undetected.drawn(jax.random.fold_in(key, 1), member, rows)
            f = prediction.unless_finite(x, member._sharpness * mean + offsets + change)
            return _means(member, f, noise)

        return at

    return _each(function, key, model, count)


def _calibration(member: Model, x: Array) -> tuple[Array | float, Array | None]:
    """Returns what multiplies a draw's departure from the mean, and the noise's variance."""
    if member._process is None or not member._process.terms.are_calibrated:
        return 1.0, None
    fitted, missed = prediction.as_fitted(member, x)
    assert missed is not None
    final = prediction.for_rows(member, x, prediction.calibrated(member, fitted, missed))
    before = fitted.covariance.diagonal(0, 1, 2) + missed
    after = final.covariance.diagonal(0, 1, 2)
    tiny = jnp.finfo(before.dtype).tiny
    return jnp.sqrt(jnp.maximum(after, tiny) / jnp.maximum(before, tiny)), final.noise


def _means(member: Model, f: Array, noise_factor: Array | None) -> Array:
    means = jax.vmap(member._likelihood._mean, (0, None))(f, member._noise)
    if member.classes:
        return means
    if not member._is_number:
        return prediction.shaped_as_y(member, means)
    if not isinstance(units := member.y_scaling, Logged):
        return prediction.shaped_as_y(member, units.invert(means))
    std = jnp.broadcast_to(units.scale / jnp.sqrt(2 * member.beta), f.shape)
    if noise_factor is not None:
        std *= jnp.sqrt(noise_factor)
    logs = Predictive(mean=Scaling(*units).invert(f), std=std)
    return prediction.shaped_as_y(
        member, Exponentiated.of(logs, jnp.broadcast_to(units.ceiling, f.shape)).mean
    )
