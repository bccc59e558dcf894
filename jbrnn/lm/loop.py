"""The loop on the device, and its log."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import trees
from jbrnn.core.status import Status
from jbrnn.core.trees import PyTree, Unravel, pytree, static

S = TypeVar("S", bound=Any)  # A `State`, or anything else with its `steps` and `status`.


def iterate(step: Callable[[S], S], state: S, until: Array | int) -> S:
    """Steps until the state has stopped, or has taken `until` steps in all."""
    return lax.while_loop(lambda s: (s.status == Status.RUNNING) & (s.steps < until), step, state)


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
