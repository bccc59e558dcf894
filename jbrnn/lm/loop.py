"""The loop on the device, and its log."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jbrnn.core import trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, Unravel, pytree, static

T = TypeVar("T")
S = TypeVar("S", bound=Any)  # A `State`, or anything else with its `steps` and `status`.


def iterate(step: Callable[[S], S], state: S, until: Array | int) -> S:
    """Steps until the state has stopped, or has taken `until` steps in all."""
    return lax.while_loop(lambda s: (s.status == Status.RUNNING) & (s.steps < until), step, state)


def record(step: Callable[[S], tuple[S, T]], state: S, until: int, like: T) -> tuple[S, T]:
    """`iterate`, with each step's record. Those after the last step repeat it.

    Under `vmap`, JAX would copy the whole log at every step to keep the rows of problems that have
    stopped. So the batch shares one loop and one index.
    """

    def advance(carry: tuple[Array, S, T, Log]) -> tuple[Array, S, T, Log]:
        index, state, last, log = carry
        state, last = trees.where(state.status == Status.RUNNING, step(state), (state, last))
        return index + 1, state, last, log.write(index, last)

    def goes_on(carry: tuple[Array, S, T, Log]) -> Array:
        return _any_in_batch(carry[1].status == Status.RUNNING) & (carry[0] < until)

    first = jnp.zeros((), jnp.int32), state, like, Log.like(like, until)
    count, state, _, log = trees.loop(goes_on, advance, first)
    return state, log.read(count)


@custom_vmap
def _any_in_batch(condition: Array) -> Array:
    return condition


_any_in_batch.def_vmap(lambda _, __, condition: (_any_in_batch(condition.any()), False))


@pytree
class Log:
    """A record for each step, as one row of one array: a write for each field would be slow."""

    rows: Array
    unravel: Unravel = static()
    dtypes: tuple[Any, ...] = static()

    @classmethod
    def like(cls, record: PyTree, length: int) -> "Log":
        """Room for records like this, whose first leaf is a float. Any more overwrite the last."""
        unravel, dtypes = Unravel.of(record), tuple(a.dtype for a in jax.tree.leaves(record))
        return cls(
            rows=jnp.zeros((length, unravel.size), dtypes[0]), unravel=unravel, dtypes=dtypes
        )

    def write(self, index: Array, record: PyTree) -> "Log":
        row = jnp.hstack(trees.cast(jax.tree.leaves(record), self.rows.dtype))
        rows = lax.dynamic_update_index_in_dim(self.rows, row, index, axis=0)
        return dataclasses.replace(self, rows=rows)

    def read(self, count: Array) -> PyTree:
        """The first `count` records stacked, and then the last of them repeated."""
        rows = self.rows[jnp.minimum(jnp.arange(len(self.rows), dtype=jnp.int32), count - 1)]
        dtypes = jax.tree.unflatten(self.unravel.structure, self.dtypes)
        return jax.tree.map(jnp.astype, self.unravel(rows), dtypes)
