"""A model's terms: its kernels, by name, each with a variance for every output or one for all."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, linalg, parts, trees
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.kernels import covariances
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.effects import Given, Indexed
from jbrnn.kernels.stationary import Stationary

BARE = "kernel"
RESERVED = ("noise", "network", "fixed")


@pytree
class Terms:
    """No kernel here is a sum: its parts are neighbours with one name."""

    kernels: tuple[Kernel, ...]
    variances: Array | None = None  # (terms, c), where c is 1 or the number of outputs.
    correlations: Array | None = None  # Between the outputs, (terms, q, q).
    names: tuple[str, ...] = static()
    automatic: bool = static(default=False)  # Whether they are the automatic model's terms.
    beside_effects: bool = static(default=False)  # Whether they are those terms and random effects.
    rank: int = static(default=0)  # Of the covariances' common part, or 0 for independent outputs.

    @classmethod
    def of(
        cls, given: Any, inputs: int, columns: checks.Names, fixed: Collection[int] = ()
    ) -> "Terms":
        """Checks the `kernel` argument, and finds each kernel's columns."""
        named = given if isinstance(given, Mapping) else {BARE: given}
        if not named or not all(isinstance(n, str) and n not in RESERVED for n in named):
            raise ValueError(
                'A dict of kernels needs names other than "noise", "network" and "fixed", as in '
                '{"markers": kernels.Linear()}.'
            )
        names, kernels = [], []
        for name, kernel in named.items():
            parts.require("kernel", kernel, Kernel, 'jbrnn.kernels.Matern52(), or "auto"')
            for term in kernel._terms():
                names.append(name)
                kernels.append(term._each(lambda factor: factor._placed(inputs, columns)))
        found = cls(kernels=tuple(kernels), names=tuple(names))
        if not (apart := {*found.codes, *fixed}):
            return found
        rest = tuple(j for j in range(inputs) if j not in apart)

        def on_the_rest(factor: Kernel) -> Kernel:
            if factor.columns is None and not rest:
                raise ValueError(f"x has no column left for {type(factor).__name__}.")
            return factor.replace(columns=rest) if factor.columns is None else factor

        return dataclasses.replace(found, kernels=tuple(k._each(on_the_rest) for k in kernels))

    @property
    def factors(self) -> list[Kernel]:
        return [factor for kernel in self.kernels for factor in kernel._factors()]

    @property
    def are_calibrated(self) -> bool:
        """Whether the library has chosen the terms on the inputs, and so answers for the errors."""
        return self.automatic or self.beside_effects

    @property
    def codes(self) -> tuple[int, ...]:
        """The columns that hold levels or subjects."""
        return tuple(sorted({j for k in self.factors if isinstance(k, Indexed) for j in k.columns}))

    @property
    def is_one_matrix(self) -> bool:
        """Whether a fit learns only what multiplies a single matrix."""
        # Until a fit has started, a length that is left to it is not among the learned fields.
        has_lengths = any(isinstance(factor, Stationary) for factor in self.factors)
        return len(self.kernels) == 1 and not has_lengths and not self.kernels[0]._size()

    @property
    def are_of_distances(self) -> bool:
        """Whether all kernels but those of codes are stationary, and so can ignore a far row."""
        others = [factor for factor in self.factors if not isinstance(factor, Indexed)]
        return bool(others) and all(isinstance(factor, Stationary) for factor in others)

    def columns(self, inputs: int) -> tuple[int, ...]:
        """All that some kernel reads."""
        return tuple(sorted({j for k in self.factors for j in k.columns or range(inputs)}))

    def check_rows(self, x: Any, weights: Any = None) -> None:
        """Checks the codes in rows of the host, which are in the model's order."""
        given = [factor for factor in self.factors if isinstance(factor, Given)]
        for factor in () if isinstance(x, Array) or isinstance(weights, Array) else given:
            counted = weights is None or np.asarray(weights) > 0
            factor._check_subjects(np.asarray(x, float).reshape(len(x), -1), counted)

    def by_name(self) -> dict[str, list[int]]:
        positions = itertools.groupby(range(len(self.names)), self.names.__getitem__)
        return {name: list(own) for name, own in positions}

    def only(self, *names: str) -> Self:
        own = [i for i, name in enumerate(self.names) if name in names]
        return dataclasses.replace(
            self,
            kernels=tuple(self.kernels[i] for i in own),
            names=tuple(self.names[i] for i in own),
            variances=self.scales[np.array(own)],
            correlations=trees.take(self.correlations, np.array(own)),
        )

    @property
    def scales(self) -> Array:
        """The variances, once a fit has given them."""
        assert self.variances is not None
        return self.variances

    @property
    def covariances(self) -> Array:
        """(terms, c, c)"""
        return covariances.joined(self.scales, self.correlations)

    def logs(self) -> Array:
        """The logarithms of all that is learned: the variances, and then each kernel's own."""
        own = (logs for kernel in self.kernels for logs in kernel._logs())
        return jnp.concatenate([jnp.log(self.scales).ravel(), *own])

    def at(self, logs: Array) -> Self:
        shapes = [self.scales.shape, *((kernel._size(),) for kernel in self.kernels)]
        variances, *own = trees.split(logs, shapes)
        kernels = tuple(kernel._at(t) for kernel, t in zip(self.kernels, own, strict=True))
        return dataclasses.replace(self, kernels=kernels, variances=jnp.exp(variances))

    def features(self, x: Inputs) -> PyTree:
        return tuple(kernel._features(x) for kernel in self.kernels)

    def pairs(self, a: PyTree) -> PyTree:
        return tuple(kernel._pairs(own) for kernel, own in zip(self.kernels, a, strict=True))

    def each(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> list[Array]:
        """Each kernel's matrix, (n, m), before its variance."""
        each = zip(self.kernels, a, b, pairs or [None] * len(a), strict=True)
        return [kernel._matrix(*own) for kernel, *own in each]

    def diagonals(self, a: PyTree) -> list[Array]:
        return [kernel._diagonal(own) for kernel, own in zip(self.kernels, a, strict=True)]

    def matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        """Each output's, (c, n, m)."""
        return self.total(self.each(a, b, pairs))

    def times(self, matrices: list[Array], values: Array) -> Array:
        """The terms' covariance, from `each`, times values (q, m, ...). It gives (n, q, ...)."""
        if self.correlations is None:
            return times(self.total(matrices), values)
        pairs = zip(matrices, self.covariances, strict=True)
        return functools.reduce(
            jnp.add, (times(k[None], jnp.tensordot(b, values, 1)) for k, b in pairs)
        )

    def draw(self, key: Array, a: PyTree, anchors: PyTree, outputs: int) -> Array:
        """A random function for each output, (q, n)."""
        keys = jax.random.split(key, (len(a), outputs))
        each = zip(self.kernels, keys, a, anchors, strict=True)
        drawn = jnp.stack([jax.vmap(kernel._draw, (0, None, None))(*own) for kernel, *own in each])
        if self.correlations is not None:
            drawn = linalg.square_root(self.correlations) @ drawn
        return jnp.sum(jnp.sqrt(self.scales)[:, :, None] * drawn, axis=0)

    def slopes(self, a: PyTree, pairs: PyTree, vectors: Array, mask: Array) -> tuple[Array, Array]:
        """How K moves with the logs, for `vectors` (q, n) and a `mask` like `matrix`'s result.

        Returns the derivatives of each output's K @ vector, (q, n, logs), and of sum(K * mask).
        """
        c, ones = self.scales.shape[1], jnp.ones_like(vectors[:1].T)
        owner = jnp.eye(c, dtype=vectors.dtype)[:, None]
        by_variance, by_own = [], []
        for kernel, own, pair, scale in zip(self.kernels, a, pairs, self.scales, strict=True):
            matrix, scale = kernel._matrix(own, own, pair), scale[:, None, None]
            product = scale * owner * (vectors @ matrix)[:, :, None]
            by_variance.append((product, jnp.sum(scale * mask * matrix[None], axis=(1, 2))))
            product = scale * kernel._slopes(own, pair, 1.0, vectors.T).swapaxes(0, 1)
            total = kernel._slopes(own, pair, jnp.sum(scale * mask, axis=0), ones)
            by_own.append((product, total.sum(axis=(0, 1))))
        products, totals = zip(*by_variance, *by_own, strict=True)
        return jnp.concatenate(products, axis=2), jnp.concatenate(totals)

    def total(self, arrays: list[Array]) -> Array:
        """The sum of one array for each kernel, by each output's variances."""
        scales = self.scales.reshape(*self.scales.shape, *[1] * arrays[0].ndim)
        return functools.reduce(jnp.add, (s * a[None] for s, a in zip(scales, arrays, strict=True)))


def times(cross: Array, values: Array) -> Array:
    """Each output's matrix, or the one for all, (c, n, M), times its values, (q, M, ...)."""
    if len(cross) > 1:
        return jnp.einsum("qnm,qm...->nq...", cross, values)
    return jnp.einsum("nm,qm...->nq...", cross[0], values)
