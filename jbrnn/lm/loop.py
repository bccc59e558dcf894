"""The loop on the device, and its log."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, Unravel, pytree, static

S = TypeVar("S", bound=Any)  # A `State`, or anything else with its `steps` and `status`.


def iterate(step: Callable[[S], S], state: S, until: Array | int) -> S:
    """Steps until the state has stopped, or has taken `until` steps in all."""
    return lax.while_loop(lambda now: is_running(now, until), step, state)


def is_running(state: Any, until: Array | int) -> Array:
    """Returns whether the state has neither stopped nor taken `until` steps."""
    return (state.status == Status.RUNNING) & (state.steps < until)


@pytree
class Log:
    """A record for each step, as one row of one array. A write for each field would be slow."""

    rows: Array
    unravel: Unravel = static()
    dtypes: tuple[Any, ...] = static()

    @classmethod
    def like(cls, record: PyTree, length: int) -> "Log":
        """Returns a log for such records, whose first leaf is a float.

        Any records beyond its length overwrite the last.
        """
        unravel = Unravel.of(record)
        dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(record))
        zeros = jnp.zeros((length, unravel.size), dtypes[0])
        return cls(rows=zeros, unravel=unravel, dtypes=dtypes)

    def write(self, index: Array, record: PyTree) -> "Log":
        """Returns the log with this record in it."""
        row = jnp.hstack(trees.cast(jax.tree.leaves(record), self.rows.dtype))
        written = lax.dynamic_update_index_in_dim(self.rows, row, index, axis=0)
        return dataclasses.replace(self, rows=written)

    def read(self, count: Array) -> PyTree:
        """Returns the first `count` records stacked, and then the last of them repeated."""
        indices = jnp.minimum(jnp.arange(len(self.rows), dtype=jnp.int32), count - 1)
        return self._records(self.rows[indices])

    def last(self, count: Array) -> PyTree:
        """Returns the last of `count` records."""
        return self._records(lax.dynamic_index_in_dim(self.rows, count - 1, keepdims=False))

    def _records(self, flat: Array) -> PyTree:
        dtypes = jax.tree.unflatten(self.unravel.structure, self.dtypes)
        return jax.tree.map(jnp.astype, self.unravel(flat), dtypes)


class Recording(NamedTuple):
    """A state with a record of each step so far, of which there are `count`."""

    count: Array  # type: ignore[assignment]
    state: Any
    last: Any
    log: Log

    @classmethod
    def of(cls, state: Any, like: PyTree, length: int) -> "Recording":
        """Returns the recording before the first of at most `length` steps with such records."""
        return cls(jnp.zeros((), jnp.int32), state, like, Log.like(like, length))

    def records(self) -> PyTree:
        """Returns all records stacked. Those after the last step repeat it."""
        return self.log.read(self.count)


def record(
    step: Callable[[S], tuple[S, PyTree]], recording: Recording, until: Array | int
) -> Recording:
    """Steps until the state has stopped, or until there are `until` records.

    Under `vmap`, JAX would copy the whole log at every step to keep the rows of problems that have
    stopped. So the batch shares one loop and one index.
    """

    def advance(now: Recording) -> Recording:
        is_running = now.state.status == Status.RUNNING
        state, last = trees.where(is_running, step(now.state), (now.state, now.last))
        return Recording(now.count + 1, state, last, now.log.write(now.count, last))

    def goes_on(now: Recording) -> Array:
        return trees.in_any(now.state.status == Status.RUNNING) & (now.count < until)

    return trees.loop(goes_on, advance, recording)
