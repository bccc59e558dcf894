"""optax's L-BFGS with a backtracking (Armijo) line search, as a single loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.core import trees

# On a well-scaled problem, a longer memory saves no evaluations and costs a GPU more launches.
_MEMORY = 3


class State(NamedTuple):
    """The best position with its value and gradient, the step to try, and L-BFGS's memory."""

    position: Array
    value: Array
    gradient: Array
    step: Array  # It is subtracted from the position.
    memory: trees.PyTree
    evaluations: Array


def minimise(
    function: Callable[[Array], tuple[Array, Array]],
    start: Array,
    max_step: Array,
    tolerance: Array,
    max_evaluations: Array | int,
) -> State:
    """Iterates until the predicted decrease is under `tolerance`, relative to the value.

    `function` gives the value and the gradient, and each iteration calls it once. A line search
    with a loop of its own would cost a GPU more synchronisation than arithmetic. No step moves a
    row of the position farther than its `max_step`.
    """
    import optax  # Late, since it is slow to import and only tracing needs it.

    lbfgs = optax.scale_by_lbfgs(memory_size=_MEMORY)
    empty = lbfgs.init(start)
    # With x64, optax makes these float64 whatever the parameters are.
    empty = empty._replace(weights_memory=empty.weights_memory.astype(start.dtype))

    def should_continue(state: State) -> Array:
        improving = jnp.vdot(state.gradient, state.step) > tolerance * state.value
        return (state.evaluations == 0) | (improving & (state.evaluations < max_evaluations))

    def iterate(state: State) -> State:
        position = state.position - state.step
        evaluations = state.evaluations + 1
        value, gradient = function(position)
        # Where the curvature is not positive, the pair would turn later steps uphill.
        positive_curvature = jnp.vdot(state.gradient - gradient, state.step) > 0
        with jax.numpy_dtype_promotion("standard"):  # optax mixes widths of integers.
            memory = trees.where(positive_curvature, state.memory, empty)
            step, memory = lbfgs.update(gradient, memory, position)
        step /= jnp.maximum(1, jnp.max(jnp.linalg.norm(step, axis=1, keepdims=True) / max_step))
        return trees.where(
            value <= state.value - 1e-4 * jnp.vdot(state.gradient, state.step),
            State(position, value, gradient, step, memory, evaluations),
            state._replace(step=state.step / 3, evaluations=evaluations),
        )

    zeros = jnp.zeros_like(start)
    infinity = jnp.full((), jnp.inf, start.dtype)
    first = State(start, infinity, zeros, zeros, empty, jnp.int32(0))
    return trees.loop(should_continue, iterate, first)
