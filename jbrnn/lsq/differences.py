"""Finite differences, for the derivatives that automatic differentiation leaves undefined.

(dose / half)^slope is 0 at a dose of 0 whatever the parameters, but the chain rule multiplies
infinity by 0 there. A finite residual whose derivative is not finite therefore takes a forward
difference, or a backward one at the edge of the function's domain.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees


def completed(
    jacobian: Array, residuals: Callable[[Array], Array], params: Array, values: Array
) -> Array:
    """Returns the Jacobian with a difference in each undefined entry of a finite residual.

    The loop takes one such column in each round. So it costs a sound problem only its test, under
    `vmap` too, where both branches of a condition would run.

    Args:
        jacobian: By automatic differentiation, (n, q, m).
        residuals: The function from the parameters to the values.
        params: The point, (m,), or each row's own, (n, m).
        values: The residuals there, (n, q).
    """
    is_undefined = ~jnp.isfinite(jacobian) & jnp.isfinite(values)[:, :, None]
    params, values = lax.stop_gradient((params, values))

    def next_column(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        differences, waiting = carry
        column = lax.argmax(waiting, 0, jnp.int32)
        current = params[..., column]
        step = jnp.where(current == 0, 1, abs(current)) * jnp.finfo(params.dtype).eps ** 0.5
        steps = jnp.stack([step, -step])
        moved = jax.vmap(lambda step: residuals(params.at[..., column].add(step)))(steps)
        forward, backward = (lax.stop_gradient(moved) - values[None]) / steps.reshape(2, -1, 1)
        difference = jnp.where(jnp.isfinite(forward), forward, backward)
        return differences.at[:, :, column].set(difference), waiting.at[column].set(False)

    first = lax.stop_gradient(jacobian), is_undefined.any(axis=(0, 1))
    differences, _ = trees.loop(lambda carry: carry[1].any(), next_column, first)
    return jnp.where(is_undefined, differences, jacobian)
