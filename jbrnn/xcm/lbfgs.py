"""optax's L-BFGS with backtracking, as a single loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jbrnn.core import trees

# On a well-scaled problem, a longer memory saves no evaluations and costs a GPU more launches.
_LBFGS = optax.scale_by_lbfgs(memory_size=3)


class Descent(NamedTuple):
    position: Array
    value: Array
    gradient: Array
    step: Array  # To be taken from the position.
    memory: optax.OptState
    evaluations: Array


def minimise(
    function: Callable[[Array], tuple[Array, Array]],
    start: Array,
    reach: Array,
    tolerance: Array,
    limit: Array | int,
) -> Descent:
    """Descends until the next step promises less than `tolerance` of the value.

    `function` gives the value and the gradient, and each turn of the loop calls it once. A line
    search with a loop of its own would cost a GPU more waiting than arithmetic. No step
    moves a row of the position farther than its `reach`.
    """
    blank, zeros = _LBFGS.init(start), jnp.zeros_like(start)
    # With x64, optax makes these float64 whatever the parameters are.
    blank = blank._replace(weights_memory=blank.weights_memory.astype(start.dtype))

    def goes_on(now: Descent) -> Array:
        promising = jnp.vdot(now.gradient, now.step) > tolerance * now.value
        return (now.evaluations == 0) | (promising & (now.evaluations < limit))

    def turn(now: Descent) -> Descent:
        position, evaluations = now.position - now.step, now.evaluations + 1
        value, gradient = function(position)
        # Where the curvature is not positive, the pair would turn later steps uphill.
        convex = jnp.vdot(now.gradient - gradient, now.step) > 0
        with jax.numpy_dtype_promotion("standard"):  # optax mixes widths of integers.
            step, memory = _LBFGS.update(gradient, trees.where(convex, now.memory, blank), position)
        step /= jnp.maximum(1, jnp.max(jnp.linalg.norm(step, axis=1, keepdims=True) / reach))
        return trees.where(
            value <= now.value - 1e-4 * jnp.vdot(now.gradient, now.step),
            Descent(position, value, gradient, step, memory, evaluations),
            now._replace(step=now.step / 3, evaluations=evaluations),
        )

    unknown = jnp.full((), jnp.inf, start.dtype)
    return trees.loop(goes_on, turn, Descent(start, unknown, zeros, zeros, blank, jnp.int32(0)))
