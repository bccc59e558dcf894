"""Products with J'J from `jvp` and `vjp`, a chunk of rows at a time, so that J never exists."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, device, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree, static
from jbrnn.lm.problem import Local, Problem

T = TypeVar("T")

BATCH = 8  # Vectors that pass through the rows together.


@pytree
class Products:
    problem: Problem
    params: Array
    mixed: bool = static(default=False)  # Whether `times` is in float32, and on a GPU in TF32.

    def sums(self) -> tuple[Any, ...]:
        """J' times each side, the loss and the border."""

        def term(local: Local, _: Any, pull: Callable[[Array], Array], __: Array) -> Any:
            return jax.vmap(pull, 2)(local.sides), local.loss, local.border

        return self._total(term, 1)

    def times(self, vectors: Array) -> Array:
        """J'J times each row of (k, m)."""

        def term(local: Local, push: Callable, pull: Callable, _: Array) -> Array:
            own = trees.varying_like(vectors, local.sides)
            return lax.map(lambda vector: pull(push(vector)), own, batch_size=BATCH)

        if not self.mixed:
            return self._total(term, len(vectors))
        with jax.default_matmul_precision("tensorfloat32"):
            narrow, own = trees.floats_as((self, vectors), jnp.float32)
            return dataclasses.replace(narrow, mixed=False).times(own).astype(vectors.dtype)

    def random(self, count: int) -> Array:
        """(count, m): J' times fixed random signs, and so vectors of covariance J'J."""

        def term(local: Local, _: Any, pull: Callable[[Array], Array], key: Array) -> Array:
            def one(key: Array) -> Array:
                signs = jax.random.rademacher(key, local.sides.shape[:2], local.sides.dtype)
                return pull(trees.varying_like(signs, local.sides))

            return lax.map(one, jax.random.split(key, count), batch_size=BATCH)

        return self._total(term, count)

    def _total(self, term: Callable[..., T], vectors: int) -> T:
        """Adds up `term(local, J times, J' times, key)` over the chunks of every set of rows."""

        def of_set(number: int, problem: Problem) -> T:
            data, key = problem.rows, jax.random.key(number)
            if data.axis is not None:
                key = jax.random.fold_in(key, axes.position(data.axis))

            def of_chunk(numbered: Rows) -> T:
                x, index = numbered.x
                local, push = self._pushed(problem, numbered._replace(x=x))
                pull = jax.vjp(push, trees.varying_like(local.point, numbered))[1]
                return term(local, push, lambda a: pull(a)[0], jax.random.fold_in(key, index[0]))

            index = jnp.arange(len(data.weights), dtype=jnp.int32)
            size = (1 + min(vectors, BATCH)) * self._row_bytes(problem)
            chunk = problem._chunk or device.chunk_rows(size)
            return rows.total(of_chunk, data._replace(x=(data.x, index)), chunk=chunk)

        each = (of_set(*numbered) for numbered in enumerate(self.problem._sets))
        return functools.reduce(trees.add, each)

    def _pushed(self, problem: Problem, part: Rows) -> tuple[Local, Callable[[Array], Array]]:
        local = problem._local(self.params, part)
        return local, jax.linearize(local.outputs, trees.varying_like(local.point, part))[1]

    def _row_bytes(self, problem: Problem) -> int:
        """What the linearization keeps for each row."""

        def kept(n: int) -> int:
            part = jax.tree.map(lambda a: jnp.repeat(a[:1], n, axis=0), problem.rows)
            found = jax.eval_shape(lambda: jax.tree.leaves(self._pushed(problem, part)[1]))
            return sum(a.size * a.dtype.itemsize for a in found)

        return max(kept(3) - kept(2), 8)
