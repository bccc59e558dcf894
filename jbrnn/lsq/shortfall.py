"""Finds whether rounding has stopped a fit short of its minimum.

The normal equations lose the directions in which H = J'J is under eps times its diagonal D, such as
the slow bends of a long chain. Steps along them gain too little to tell, so the fit seems to have
converged. Conjugate gradients on products with J itself still reach them. They solve

    (H + eps^1.5 D) step = -g,

where the second term keeps a gauge from following the gradient's rounding.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows
from jbrnn.linalg import conjugate_gradients
from jbrnn.lm import bounds
from jbrnn.lsq.inverses import Inverse
from jbrnn.lsq.problem import Sum

_MOST_ITERATIONS = 50
_TOLERANCE = 0.1
_ROUNDINGS = 16  # At most so many of the cost's are in a step that has gained nothing.


def is_short(problem: Sum, inverse: Inverse, last_fall: Array, has_converged: Array) -> Array:
    """Returns whether there is a lower point, over one standard error away, that the steps missed.

    Args:
        inverse: That of H at the fit's end, which preconditions the iterations.
        last_fall: What the last step gained. If that is more than rounding, then the user's own
            stopping rule has ended the fit, and is not questioned.
    """
    problem, inverse = lax.stop_gradient((problem, inverse))
    end = inverse.linearization
    rounding = problem.objective_rounding(end)
    freedom = jnp.maximum(problem.size(end.params) - inverse.rank, 1)
    least_fall = problem.objective_size(end) / freedom + rounding

    def finds_a_lower_point() -> Array:
        params = bounds.projected(problem, end.params + _accurate_step(problem, inverse))
        return end.loss.value - problem.loss(params).value > least_fall

    has_gained_nothing = last_fall <= _ROUNDINGS * rounding
    is_in_doubt = rows.every(has_converged & has_gained_nothing, problem.split_axis)
    return lax.cond(is_in_doubt, finds_a_lower_point, lambda: jnp.zeros_like(least_fall, bool))


def _accurate_step(problem: Sum, inverse: Inverse) -> Array:
    end = inverse.linearization
    eps = float(jnp.finfo(end.params.dtype).eps)
    floor = eps**1.5 * end.diagonal()
    is_active = bounds.active(problem, end.params, end.gradient)

    def as_a_row(column: Array) -> Array:
        # Shards must agree to the bit to leave the loop together.
        return axes.first(bounds.without_active(is_active, column[:, 0])[None], problem.split_axis)

    def times(row: Array) -> Array:
        return as_a_row(inverse.gram_times(row.T) + floor[:, None] * row.T)

    def precondition(row: Array) -> Array:
        """The factor is the jitter over the floor, which leaves no eigenvalue under 1."""
        return as_a_row(inverse.times(row.T)) * 16 / eps**0.5

    rhs = as_a_row(-end.gradient[:, None])
    solved = conjugate_gradients.solve(
        times, precondition, rhs, tolerance=_TOLERANCE, most=_MOST_ITERATIONS
    )
    return solved.solutions[0]
