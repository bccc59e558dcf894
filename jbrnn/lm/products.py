"""Products with J'J from `jvp` and `vjp`, a chunk of rows at a time, so that J never exists."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbrnn.core import axes, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree, static
from jbrnn.lm.problem import Problem
from jbrnn.lm.residuals import Border, Loss, MatrixFreeResiduals
from jbrnn.runtime import device

T = TypeVar("T")

BATCH = 8  # Vectors that pass through the rows together.


class _Chunk(NamedTuple):
    """Some rows' residuals, the products with their J and J', and a key that is theirs alone."""

    residuals: MatrixFreeResiduals
    times: Callable[[Array], Array]
    transpose_times: Callable[[Array], Array]
    key: Array


@pytree
class Products:
    """The products at `params`. With `mixed_precision`, `times` is in float32 or in TF32."""

    problem: Problem
    params: Array
    mixed_precision: bool = static(default=False)

    def sums(self) -> tuple[Array, Loss, Border | None]:
        """Returns J' times each right-hand side, the loss and the border."""

        def term(chunk: _Chunk) -> tuple[Array, Loss, Border | None]:
            scores = jax.vmap(chunk.transpose_times, 2)(chunk.residuals.rhs)
            return scores, chunk.residuals.loss, chunk.residuals.border

        return self._total(term, 1)

    def times(self, vectors: Array) -> Array:
        """Returns J'J times each row of `vectors`, (k, m)."""

        def term(chunk: _Chunk) -> Array:
            def product(vector: Array) -> Array:
                return chunk.transpose_times(chunk.times(vector))

            varying = trees.varying_like(vectors, chunk.residuals.rhs)
            return lax.map(product, varying, batch_size=BATCH)

        if not self.mixed_precision:
            return self._total(term, len(vectors))
        rounded = dataclasses.replace(trees.floats_as(self, jnp.float32), mixed_precision=False)
        with jax.default_matmul_precision("tensorfloat32"):
            return rounded.times(vectors.astype(jnp.float32)).astype(vectors.dtype)

    def random(self, count: int) -> Array:
        """Returns J' times fixed random signs, (count, m). These have the covariance J'J."""

        def term(chunk: _Chunk) -> Array:
            rhs = chunk.residuals.rhs

            def draw(key: Array) -> Array:
                signs = jax.random.rademacher(key, rhs.shape[:2], rhs.dtype)
                return chunk.transpose_times(trees.varying_like(signs, rhs))

            return lax.map(draw, jax.random.split(chunk.key, count), batch_size=BATCH)

        return self._total(term, count)

    def _total(self, term: Callable[[_Chunk], T], vectors: int) -> T:
        """Adds up a term, which works on so many vectors, over the chunks of every set of rows."""

        def of_set(number: int, problem: Problem) -> T:
            data = problem.rows
            key = jax.random.key(number)
            if data.axis is not None:
                key = jax.random.fold_in(key, axes.position(data.axis))

            def of_chunk(numbered: Rows) -> T:
                x, index = numbered.x
                residuals, times = self._linearized(problem, numbered._replace(x=x))
                _, pullback = jax.vjp(times, trees.varying_like(residuals.point, numbered))
                chunk_key = jax.random.fold_in(key, index[0])
                return term(_Chunk(residuals, times, lambda a: pullback(a)[0], chunk_key))

            index = jnp.arange(len(data.weights), dtype=jnp.int32)
            row_bytes = (1 + min(vectors, BATCH)) * self._row_bytes(problem)
            chunk = problem.rows_per_chunk or device.chunk_rows(row_bytes)
            return rows.total(of_chunk, data._replace(x=(data.x, index)), chunk=chunk)

        return trees.total(itertools.starmap(of_set, enumerate(self.problem.row_sets)))

    def _linearized(
        self, problem: Problem, part: Rows
    ) -> tuple[MatrixFreeResiduals, Callable[[Array], Array]]:
        residuals = problem.matrix_free_residuals(self.params, part)
        _, times = jax.linearize(residuals.outputs, trees.varying_like(residuals.point, part))
        return residuals, times

    def _row_bytes(self, problem: Problem) -> int:
        """Returns how much the linearization keeps for each row."""

        def kept_bytes(n: int) -> int:
            part = jax.tree.map(lambda a: jnp.repeat(a[:1], n, axis=0), problem.rows)
            kept = jax.eval_shape(lambda: jax.tree.leaves(self._linearized(problem, part)[1]))
            return sum(array.size * array.dtype.itemsize for array in kept)

        return max(kept_bytes(3) - kept_bytes(2), 8)
