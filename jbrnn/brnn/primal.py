"""The primal form: m x m matrices, added up over chunks of rows so that J never exists whole."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn import gram
from jbrnn.brnn.curvature import Linear, Posterior
from jbrnn.brnn.likelihoods.base import Cuts, Misfit
from jbrnn.core import device, linalg, trees
from jbrnn.core.jacobian import Jacobian, inner
from jbrnn.core.rows import Rows, total
from jbrnn.core.trees import pytree, static


@pytree
class Primal:
    separate: bool = static()  # Whether each output's S'S is kept, for its share of gamma.
    mixed: bool = static(default=False)  # Whether S'S is float32, whatever S'e is.

    @staticmethod
    def working_size(jacobian: Jacobian, separate: bool) -> int:
        """About how many numbers a fit holds at once, besides its data."""
        n, q, m = jacobian.shape
        chunk = min(n, device.large_chunk_rows(8 * q * m))
        return (6 + 3 * q * separate) * m**2 + 3 * q * m * chunk

    def exact(self) -> "Primal":
        return Primal(separate=self.separate)

    def curvature(self, linearize: Callable[[Rows], Linear], rows: Rows) -> "PrimalCurvature":
        linearize = jax.jit(linearize)  # So that it is traced once, where there is one chunk.
        shapes = jax.eval_shape(linearize, rows)
        method = gram.choose(jax.eval_shape(_factors, shapes), self.separate)
        products = method.parts_by_output if self.separate else method.parts
        (_, q, m), dtype = shapes.jacobian.shape, rows.x.dtype

        def sums(chunk: Rows) -> tuple[list[Array], Array | None, Misfit, Cuts]:
            jacobian, sides, misfit, cuts = linear = linearize(chunk)
            if not self.mixed:
                return products(_factors(linear)), None, misfit, cuts
            with jax.default_matmul_precision("tensorfloat32"):
                parts = products(trees.cast(_factors(linear), jnp.float32))
            scores = jax.vmap(jacobian.transpose_times, 2)(sides)
            return trees.cast(parts, dtype), scores, misfit, cuts

        def whole(parts: list[Array]) -> Array:
            return _in_flat_order(method.assemble(parts), shapes.jacobian)

        narrow = jnp.dtype(jnp.float32) if self.mixed else dtype
        chunk = device.large_chunk_rows(q * method.row_width() * narrow.itemsize)
        parts, scores, misfit, cuts = total(sums, rows, chunk=chunk)
        parts = trees.cast(parts, narrow)
        each = jax.vmap(whole)(parts) if self.separate else None
        product = whole(parts) if each is None else each.sum(axis=0)
        return PrimalCurvature(
            information=product[:m, :m],
            by_output=None if each is None else each[:, :m, :m],
            scores=product[m:, :m] if scores is None else scores,
            misfit=misfit,
            cuts=cuts,
        )


def _lead(jacobian: Jacobian) -> int | None:
    """The largest dense layer: the one whose symmetries are worth using."""
    sizes = {i: block.size for i, block in enumerate(jacobian.blocks) if block.inputs is not None}
    return max(sizes, key=sizes.__getitem__, default=None)


def _factors(linear: Linear) -> gram.Factors:
    """[S e], with the lead layer first. Its Gram matrix holds S'e beside S'S."""
    blocks, lead, sides = list(linear.jacobian.blocks), _lead(linear.jacobian), linear.sides
    inputs, slopes = sides[:, 0, :0], sides[:, :, :0]
    if lead is not None:
        layer = blocks.pop(lead)
        assert layer.inputs is not None
        inputs, slopes = layer.inputs, layer.slopes
    return gram.Factors(inputs, slopes, jnp.concatenate([*(b.dense() for b in blocks), sides], 2))


def _in_flat_order(product: Array, jacobian: Jacobian) -> Array:
    """Moves the lead layer's rows and columns back to their place."""
    if not (lead := _lead(jacobian)):
        return product
    size, before = jacobian.blocks[lead].size, sum(b.size for b in jacobian.blocks[:lead])

    def move(a: Array, axis: int) -> Array:
        layer, earlier, later = jnp.split(a, [size, size + before], axis)
        return jnp.concatenate([earlier, layer, later], axis)

    return functools.reduce(move, (0, 1), product)


@pytree
class PrimalCurvature:
    information: Array  # S'S, which may have less precision than the others.
    by_output: Array | None
    scores: Array
    misfit: Misfit
    cuts: Cuts

    def solve(self, pulls: Array, damped: Array) -> Array:
        damped, sides = trees.cast((damped, self.scores - pulls), self.information.dtype)
        steps = linalg.solve(self.information, damped + self._jitter(), sides.T).T
        return steps.astype(pulls.dtype)

    def posterior(self, precision: Array) -> Posterior:
        # The jitter counts as prior, so that gamma leaves out what rounding has hidden.
        prior = precision.astype(self.information.dtype)
        root, effective, log_det = linalg.invert(self.information, prior, self._jitter())
        shares = effective.sum()
        if self.by_output is not None:
            shares = jnp.sum(self.by_output * (root.T @ root)[None], axis=(1, 2))
        found = Posterior(PrimalCovariance(root=root), effective, shares, log_det)
        return trees.cast(found, precision.dtype)

    def _jitter(self) -> Array:
        return linalg.jitter(jnp.diagonal(self.information))


@pytree
class PrimalCovariance:
    form: ClassVar[str] = "primal"
    root: Array  # H^-1 = root' root

    def of_outputs(self, jacobian: Jacobian) -> Array:
        whitened = jacobian.dense() @ self.root.T
        return inner(whitened, whitened)

    def times(self, vector: Array) -> Array:
        return (self.root @ vector) @ self.root

    def draw(self, key: Array) -> Array:
        return jax.random.normal(key, (len(self.root),), self.root.dtype) @ self.root

    def row_width(self) -> int:
        return 2 * self.root.shape[-1]
