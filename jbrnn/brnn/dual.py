"""The dual form: matrices as wide as the rows' outputs, so that neither J nor m x m exists.

By Woodbury's identity, everything about H = S'S + A follows from C = I + S A^-1 S'. A dense
layer's share of S S' is (X X') * (D D') elementwise. Its weights have one alpha, and then a first
layer's X X' is computed once for the whole fit, or one for each input, which goes between the X's.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jbrnn.brnn.curvature import Linear, Posterior
from jbrnn.brnn.likelihoods.base import Cuts, Misfit
from jbrnn.core import linalg
from jbrnn.core.jacobian import Block, Jacobian, inner, stacked
from jbrnn.core.rows import Rows
from jbrnn.core.trees import pytree, static


@pytree
class Dual:
    input_grams: tuple[Array | None, ...]  # X X', for each block that can reuse it.
    separate: bool = static()  # Whether each output's share of gamma is wanted.

    @classmethod
    def prepare(cls, jacobian: Jacobian, separate: bool, by_input: bool) -> "Dual":
        grams = (
            b.inputs @ b.inputs.T if b.inputs is not None and b.first and not by_input else None
            for b in jacobian.blocks
        )
        return cls(input_grams=tuple(grams), separate=separate)

    @staticmethod
    def working_size(jacobian: Jacobian, separate: bool) -> int:
        """About how many numbers a fit holds at once, besides its data."""
        n, q, m = jacobian.shape
        slopes = sum(block.slopes.size for block in jacobian.blocks)
        return (5 + len(jacobian.blocks)) * (n * q) ** 2 + 5 * slopes + 10 * m

    def exact(self) -> "Dual":
        return self

    def curvature(self, linearize: Callable[[Rows], Linear], rows: Rows) -> "DualCurvature":
        jacobian, sides, misfit, cuts = linearize(rows)
        kernels = (
            None if b.inputs is None or (b.first and gram is None) else b.kernel(b, gram)
            for b, gram in zip(jacobian.blocks, self.input_grams, strict=True)
        )
        sides = jnp.moveaxis(sides, 2, 0)
        return DualCurvature(
            jacobian=jacobian,
            sides=sides,
            kernels=tuple(kernels),
            scores=_each(jacobian.transpose_times, sides),
            misfit=misfit,
            cuts=cuts,
            separate=self.separate,
        )


@pytree
class DualCurvature:
    jacobian: Jacobian
    sides: Array  # (1 + r, n, q)
    kernels: tuple[Array | None, ...]  # S S' of each layer that has one alpha.
    scores: Array
    misfit: Misfit
    cuts: Cuts
    separate: bool = static()

    def solve(self, pulls: Array, damped: Array) -> Array:
        shrink = -pulls / damped[None]  # The step that the prior alone would take.
        left = self.sides - _each(self.jacobian.times, shrink)
        kernel, jitter = self._kernel(damped)
        dual = linalg.solve(kernel, 1 + jitter, left.reshape(len(left), -1).T).T.reshape(left.shape)
        return shrink + _each(self.jacobian.transpose_times, dual) / damped[None]

    def posterior(self, precision: Array) -> Posterior:
        kernel, jitter = self._kernel(precision)
        root, leverages, log_det = linalg.invert(kernel, jnp.ones_like(jitter), jitter)
        pieces = zip(self.jacobian.split(precision), self.kernels, strict=True)
        effective = [_traces(root, block, kernel) / own for (block, own), kernel in pieces]
        layers = [i for i, kernel in enumerate(self.kernels) if kernel is not None]
        if len(layers) == 1:
            # Gamma is also the sum of the leverages. Giving the layer what the other parameters
            # leave of it saves forming C^-1.
            size = len(effective.pop(layers[0]))
            left = leverages.sum() - sum(part.sum() for part in effective)
            effective.insert(layers[0], jnp.full(size, left / size))
        by_row = leverages.reshape(self.jacobian.shape[:2])
        return Posterior(
            covariance=DualCovariance(root=root, jacobian=self.jacobian, precision=precision),
            effective=jnp.concatenate(effective),
            by_output=by_row.sum(axis=0 if self.separate else None),
            log_det=log_det,
        )

    def _kernel(self, precision: Array) -> tuple[Array, Array]:
        """S A^-1 S' for a diagonal precision A, and the jitter that it needs."""
        pieces = zip(self.jacobian.split(precision), self.kernels, strict=True)
        terms, diagonals = [], []
        for (block, own), kernel in pieces:
            if kernel is None:  # Read off the product, the diagonal would keep it from fusing.
                terms.append(block.over(own).kernel(block))
                diagonals.append(block.over(own).kernel_by_row(block).diagonal(0, 1, 2).ravel())
            else:
                terms.append(kernel / own[0])
                diagonals.append(jnp.diagonal(kernel) / own[0])
        return _sum(terms), linalg.jitter(_sum(diagonals))


def _traces(root: Array, block: Block, kernel: Array | None) -> Array:
    """The diagonal of S' C^-1 S for one block, averaged over the weights that share an alpha."""
    if block.inputs is None:
        return jnp.sum((root @ stacked(block.slopes)) ** 2, axis=0)
    inverse, (n, q, s) = root.T @ root, block.slopes.shape
    if kernel is not None:
        return jnp.full(block.size, jnp.sum(inverse * kernel) / block.size)
    slopes = stacked(block.slopes)
    by_row = (inverse * (slopes @ slopes.T)).reshape(n, q, n, q).sum(axis=(1, 3))
    return jnp.repeat(jnp.sum(block.inputs * (by_row @ block.inputs), axis=0) / s, s)


@pytree
class DualCovariance:
    form: ClassVar[str] = "dual"
    root: Array  # C^-1 = root' root
    jacobian: Jacobian  # S, of the training rows
    precision: Array

    def of_outputs(self, jacobian: Jacobian) -> Array:
        scaled = [block.over(own) for block, own in jacobian.split(self.precision)]
        prior = _sum(map(Block.kernel_by_row, scaled, jacobian.blocks))
        cross = _sum(map(Block.kernel, scaled, self.jacobian.blocks))
        explained = (cross @ self.root.T).reshape(*jacobian.shape[:2], len(self.root))
        return prior - inner(explained, explained)

    def times(self, vector: Array) -> Array:
        free = vector / self.precision
        return free - self._explained(self.jacobian.times(free))

    def draw(self, key: Array) -> Array:
        """Matheron's rule: a draw from the prior, less the fit to the noisy data it implies."""
        (n, q, m), dtype = self.jacobian.shape, self.root.dtype
        weights, noise = jnp.split(jax.random.normal(key, (m + n * q,), dtype), [m])
        free = weights / jnp.sqrt(self.precision)
        return free - self._explained(self.jacobian.times(free) + noise.reshape(n, q))

    def row_width(self) -> int:
        slopes = sum(block.slopes.shape[-1] for block in self.jacobian.blocks)
        return 3 * self.root.shape[-1] + slopes

    def _explained(self, values: Array) -> Array:
        """A^-1 S' C^-1 values."""
        dual = ((self.root @ values.ravel()) @ self.root).reshape(values.shape)
        return self.jacobian.transpose_times(dual) / self.precision


def _each(function: Callable[[Array], Array], rows: Array) -> Array:
    return function(rows[0])[None] if len(rows) == 1 else jax.vmap(function)(rows)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
