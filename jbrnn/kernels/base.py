"""The interface of a kernel, all that follows from its one method, and sums and products."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn.core import checks, columns, device, linalg, parts, rows, trees
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree

FIXED = {"learned": False}  # The metadata of a field that is traced, and that a fit leaves alone.


class Inputs(NamedTuple):
    """Rows in scaled units, (n, p)."""

    scaled: Array
    affine: Array  # The same, without the warp of standardize="robust".
    reach: float | None = None  # If given, derivatives at steps are secants over twice this.


@dataclasses.dataclass(frozen=True)
class Span:
    """A slice that can be hashed."""

    ends: tuple[int | None, ...]


class Kernel(parts.TracedPart):
    """The covariance of a random function's values at two rows. A subclass gives `evaluate`.

    A fit learns the variance, and a subclass's own fields that are floats or arrays, which must be
    positive. Kernels add and multiply, and a number times a kernel sets its variance.

    Attributes:
        columns: The columns of x that it reads: positions, names, a slice or a mask. The default
            is all that are not a `Factor`'s or a `Given`'s.
        variance: What multiplies it when a fit starts, in scaled units.

    >>> class Periodic(Kernel):
    ...     period: float = 2.0
    ...     def evaluate(self, a, b):
    ...         return jnp.exp(-jnp.sum(jnp.sin(jnp.pi * (a - b) / self.period) ** 2))
    >>> (3 * Periodic())([[0.0]], [[0.0], [2.0]]).round(4).tolist()
    [[3.0, 3.0]]
    """

    columns: Any = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    variance: Array | float | None = dataclasses.field(default=None, kw_only=True, metadata=FIXED)

    __array_ufunc__ = None  # So that a NumPy number times a kernel reaches __rmul__.

    def __post_init__(self) -> None:
        if isinstance(given := self.columns, slice):
            object.__setattr__(self, "columns", Span((given.start, given.stop, given.step)))
        elif not isinstance(given, tuple | Span | None):
            object.__setattr__(self, "columns", tuple(np.ravel(np.array(given, object)).tolist()))

    @abc.abstractmethod
    def evaluate(self, a: Array, b: Array) -> Array:
        """The covariance, a scalar, for two rows of its columns, (d,), before `variance`."""

    def __call__(self, a: Data, b: Data) -> Array:
        """The covariances, (n, m), of rows (n, p) with rows (m, p), which are taken as they are."""
        a, b = (jnp.asarray(x, float).reshape(len(x), -1) for x in (a, b))
        total = jnp.zeros((len(a), len(b)), a.dtype)
        for term in self._terms():
            term = term._each(lambda factor: factor._placed(a.shape[1], None))
            matrix = term._matrix(*(term._features(Inputs(x, x)) for x in (a, b)))
            total += matrix if term.variance is None else term.variance * matrix
        return total

    def __add__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return self if other == 0 else NotImplemented  # 0 is where `sum` starts.
        return Sum((*self._terms(), *other._terms()))

    def __mul__(self, other: "Kernel | Array | float") -> "Kernel":
        def times(a: Kernel, b: Any) -> Kernel:
            if not isinstance(b, Kernel):
                return a.replace(variance=b if a.variance is None else b * a.variance)
            factors = tuple(each.replace(variance=None) for each in (*a._factors(), *b._factors()))
            given = [each.variance for each in (a, b) if each.variance is not None]
            return Product(factors, variance=math.prod(given) if given else None)

        others = other._terms() if isinstance(other, Kernel) else (other,)
        terms = tuple(times(a, b) for a in self._terms() for b in others)
        return terms[0] if len(terms) == 1 else Sum(terms)

    __radd__, __rmul__ = __add__, __mul__

    # The rest works on many rows. The built-in kernels have closed forms.

    def _terms(self) -> tuple["Kernel", ...]:
        return (self,)

    def _factors(self) -> tuple["Kernel", ...]:
        return (self,)

    def _each(self, change: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """With a change made to each factor."""
        return change(self)

    def _placed(self, inputs: int, names: checks.Names) -> Self:
        """With its columns as positions."""
        if (given := self.columns) is None:
            return self
        given = slice(*given.ends) if isinstance(given, Span) else given
        return self.replace(columns=columns.positions(type(self).__name__, given, inputs, names))

    def _started(self, x: Inputs, weights: Array) -> Self:
        """With all that it takes from the training rows."""
        return self

    def _learned(self) -> dict[str, Any]:
        traced = {path[0].name for path, _ in jax.tree.leaves_with_path(self)}
        fields = (f for f in dataclasses.fields(self) if f.metadata.get("learned", True))
        return {f.name: getattr(self, f.name) for f in fields if f.name in traced}

    def _check(self) -> None:
        for name, values in (self._learned() | {"variance": self.variance}).items():
            for value in jax.tree.leaves(values):
                for number in () if isinstance(value, Array) else np.ravel(value):
                    checks.within(f"{type(self).__name__}'s {name}", number.item(), 0, ends=False)

    def _logs(self) -> list[Array]:
        """The logarithms of what it learns, each flat."""
        return [jnp.log(a).ravel() for a in jax.tree.leaves(self._learned())]

    def _size(self) -> int:
        return sum(a.size for a in jax.tree.leaves(self._learned()))

    def _at(self, logs: Array) -> Self:
        return self.replace(**trees.Unravel.of(self._learned())(jnp.exp(logs)))

    def _features(self, x: Inputs) -> PyTree:
        """What the other methods take for these rows. It depends on nothing that is learned."""
        return columns.take(x.scaled, self.columns)

    def _pairs(self, a: PyTree) -> PyTree:
        """Whatever part of `_matrix(a, a)` is worth computing only once."""
        return None

    def _matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        checks.shaped(f"{type(self).__name__}.evaluate", self.evaluate(b[0], b[0]), ())
        each = jax.vmap(jax.vmap(self.evaluate, (None, 0)), (0, None))
        chunk = device.chunk_rows(b.size * b.dtype.itemsize)
        return rows.each(lambda part: each(part, b).astype(b.dtype), a, chunk=chunk)

    def _diagonal(self, a: PyTree) -> Array:
        return jax.vmap(self.evaluate)(a, a).astype(a.dtype)

    def _slopes(self, a: PyTree, pairs: PyTree, mask: Array | float, vectors: Array) -> Array:
        """The derivative of (K * mask) @ vectors in the logs: (n, c) gives (n, c, logs)."""

        def along(direction: Array) -> Array:
            change = jax.jvp(lambda t: self._at(t)._matrix(a, a, pairs), [logs], [direction])[1]
            # A root's slope is NaN at a distance of 0, where no length moves the kernel.
            return (jnp.where(jnp.isnan(change), 0, change) * mask) @ vectors

        if not self._size():
            return jnp.zeros_like(vectors, shape=(*vectors.shape, 0))
        logs = jnp.concatenate(self._logs())
        directions = trees.varying_like(jnp.eye(len(logs), dtype=logs.dtype), logs)
        return jnp.moveaxis(jax.lax.map(along, directions), 0, 2)

    def _draw(self, key: Array, a: PyTree, anchors: PyTree) -> Array:
        """A random function of this covariance at the rows, (n,). One key gives one function.

        What the anchors leave open is independent from row to row.
        """
        matrix, diagonal = self._matrix(anchors, anchors), self._diagonal(anchors)
        least = 16 * linalg.jitter(diagonal) + jnp.finfo(matrix.dtype).tiny ** 0.5
        features = self._matrix(a, anchors) @ linalg.invert(matrix, least, least).root.T
        left = jnp.sqrt(jnp.maximum(self._diagonal(a) - jnp.sum(features**2, axis=1), 0))
        shared, own = jax.random.split(key)
        normals = jax.random.normal(shared, diagonal.shape, matrix.dtype)
        return features @ normals + left * normal_by_row(own, a)


class Sum(Kernel):
    """What `+` gives. Each of the `parts` has a variance of its own."""

    parts: tuple[Kernel, ...]

    def evaluate(self, a: Array, b: Array) -> Array:
        return self(a[None], b[None])[0, 0]

    def _terms(self) -> tuple[Kernel, ...]:
        return tuple(term for part in self.parts for term in part._terms())

    def _check(self) -> None:
        for part in self.parts:
            parts.require("kernel", part, Kernel, "jbrnn.kernels.Matern52()")


class Product(Kernel):
    """What `*` gives, with one variance for all `parts`. A product of sums is multiplied out."""

    parts: tuple[Kernel, ...]

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.replace(variance=None)(a[None], b[None])[0, 0]

    def _factors(self) -> tuple[Kernel, ...]:
        return self.parts

    def _each(self, change: Callable[[Kernel], Kernel]) -> Kernel:
        return self.replace(parts=tuple(map(change, self.parts)))

    def _check(self) -> None:
        super()._check()
        for part in self.parts:
            part._check()

    def _learned(self) -> dict[str, Any]:
        return {f"factor {i + 1}": part._learned() for i, part in enumerate(self.parts)}

    def _logs(self) -> list[Array]:
        return [logs for part in self.parts for logs in part._logs()]

    def _at(self, logs: Array) -> Self:
        own = trees.split(logs, [(part._size(),) for part in self.parts])
        return self.replace(parts=tuple(k._at(t) for k, t in zip(self.parts, own, strict=True)))

    def _features(self, x: Inputs) -> PyTree:
        return tuple(part._features(x) for part in self.parts)

    def _pairs(self, a: PyTree) -> PyTree:
        return tuple(part._pairs(own) for part, own in zip(self.parts, a, strict=True))

    def _matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        return _product(self._matrices(a, b, pairs))

    def _diagonal(self, a: PyTree) -> Array:
        return _product([part._diagonal(own) for part, own in zip(self.parts, a, strict=True)])

    def _slopes(self, a: PyTree, pairs: PyTree, mask: Array | float, vectors: Array) -> Array:
        matrices = self._matrices(a, a, pairs)
        masks = [mask * _product(matrices[:i] + matrices[i + 1 :]) for i in range(len(a))]
        each = zip(self.parts, a, pairs, masks, strict=True)
        return jnp.concatenate([k._slopes(f, p, m, vectors) for k, f, p, m in each], axis=2)

    def _draw(self, key: Array, a: PyTree, anchors: PyTree) -> Array:
        """Products of independent draws have the right covariance, and a sum of many is normal."""

        def one(keys: Array) -> Array:
            each = zip(self.parts, keys, a, anchors, strict=True)
            return _product([part._draw(*own) for part, *own in each])

        return jax.vmap(one)(jax.random.split(key, (16, len(a)))).sum(axis=0) / 4

    def _matrices(self, a: PyTree, b: PyTree, pairs: PyTree) -> list[Array]:
        each = zip(self.parts, a, b, pairs or [None] * len(a), strict=True)
        return [part._matrix(*own) for part, *own in each]


def normal_by_row(key: Array, a: Array) -> Array:
    """A standard normal number for each row, which equal rows share."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows.fingerprints(a))
    return jax.vmap(lambda key: jax.random.normal(key, (), a.dtype))(keys)


def _product(arrays: list[Array]) -> Array:
    return functools.reduce(jnp.multiply, arrays)
