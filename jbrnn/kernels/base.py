"""The interface of a kernel, all that follows from its one method, and sums and products.

    k(a, b)   The covariance of a random function's values at two rows.
    K         The matrix of k between two sets of rows.
    features  What a kernel computes from each row before it compares rows. They depend on nothing
              that is learned, so a fit computes them once.

A fit learns a kernel's parameters through their logarithms.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import checks, columns, parts, rows, trees
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree, Unravel
from jbrnn.runtime import device

FIXED = {"learned": False}  # The metadata of a field that is traced, and that a fit leaves alone.

_PRODUCT_DRAWS = 16


class Inputs(NamedTuple):
    """Rows as kernels take them, (n, p).

    Attributes:
        scaled: In scaled units.
        affine: The same, without the warp of standardize="robust".
        secant: If it is given, a derivative at a step is the secant over this much on either side.
    """

    scaled: Array
    affine: Array
    secant: float | None = None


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
        given = self.columns
        if isinstance(given, slice):
            object.__setattr__(self, "columns", Span((given.start, given.stop, given.step)))
        elif not isinstance(given, tuple | Span | None):
            object.__setattr__(self, "columns", tuple(np.ravel(np.array(given, object)).tolist()))

    @abc.abstractmethod
    def evaluate(self, a: Array, b: Array) -> Array:
        """Returns the covariance, a scalar, of two rows of its columns, (d,), before `variance`."""

    def __call__(self, a: Data, b: Data) -> Array:
        """Returns the covariances, (n, m), of rows (n, p) with rows (m, p), taken as they are."""
        a = jnp.asarray(a, float).reshape(len(a), -1)
        b = jnp.asarray(b, float).reshape(len(b), -1)
        total = jnp.zeros((len(a), len(b)), a.dtype)
        for term in self.summands():
            term = term.with_column_positions(a.shape[1], None)
            features = [term.features_of(Inputs(x, x)) for x in (a, b)]
            matrix = term.covariance_matrix(*features)
            if term.variance is not None:
                matrix = term.variance * matrix
            total += matrix
        return total

    def __add__(self, other: "Kernel") -> "Kernel":
        if isinstance(other, Kernel):
            return Sum((*self.summands(), *other.summands()))
        if other == 0:  # That is where `sum` starts.
            return self
        return NotImplemented

    def __mul__(self, other: "Kernel | Array | float") -> "Kernel":
        if isinstance(other, Kernel):
            terms = [_product(a, b) for a in self.summands() for b in other.summands()]
        else:
            terms = [_scaled(term, other) for term in self.summands()]
        if len(terms) == 1:
            return terms[0]
        return Sum(tuple(terms))

    __radd__ = __add__
    __rmul__ = __mul__

    # The rest is what a fit asks. The built-in kernels have closed forms for it.

    def summands(self) -> tuple["Kernel", ...]:
        """Returns the kernels that this one is the sum of."""
        return (self,)

    def multiplicands(self) -> tuple["Kernel", ...]:
        """Returns the kernels that this one is the product of."""
        return (self,)

    def map_multiplicands(self, change: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Returns the kernel with a change made to each of its `multiplicands`."""
        return change(self)

    def with_column_positions(self, inputs: int, names: checks.Names) -> "Kernel":
        """Returns the kernel with its columns as positions among so many inputs."""
        given = self.columns
        if given is None:
            return self
        if isinstance(given, Span):
            given = slice(*given.ends)
        return self.replace(columns=columns.positions(type(self).__name__, given, inputs, names))

    def started_on(self, x: Inputs, weights: Array) -> Self:
        """Returns the kernel with all that it takes from the training rows."""
        return self

    def learned_fields(self) -> dict[str, Any]:
        """Returns the fields that a fit learns, apart from the variance, by name."""
        traced = {path[0].name for path, _ in jax.tree.leaves_with_path(self)}
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name in traced and field.metadata.get("learned", True)
        }

    def check_fields(self) -> None:
        for name, field in (self.learned_fields() | {"variance": self.variance}).items():
            on_host = [leaf for leaf in jax.tree.leaves(field) if not isinstance(leaf, Array)]
            for number in itertools.chain.from_iterable(map(np.ravel, on_host)):
                checks.within(f"{type(self).__name__}'s {name}", number.item(), 0, ends=False)

    def log_parameters(self) -> list[Array]:
        """Returns the logarithms of the learned fields, each flat."""
        return [jnp.log(leaf).ravel() for leaf in jax.tree.leaves(self.learned_fields())]

    def parameter_count(self) -> int:
        """Returns how many numbers the learned fields hold."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.learned_fields()))

    def with_log_parameters(self, logs: Array) -> Self:
        """Returns the kernel whose learned fields have these flat logarithms."""
        return self.replace(**Unravel.of(self.learned_fields())(jnp.exp(logs)))

    def features_of(self, x: Inputs) -> PyTree:
        """Returns the features of these rows, which the methods below take."""
        return columns.take(x.scaled, self.columns)

    def reusable_pairs(self, a: PyTree) -> PyTree:
        """Returns whatever part of `covariance_matrix(a, a)` is worth computing only once."""
        return None

    def covariance_matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        """Returns K between two sets of features, (n, m), given any `reusable_pairs`."""
        checks.shaped(f"{type(self).__name__}.evaluate", self.evaluate(b[0], b[0]), ())
        for_all_pairs = jax.vmap(jax.vmap(self.evaluate, (None, 0)), (0, None))
        chunk = device.chunk_rows(b.size * b.dtype.itemsize)
        return rows.each(lambda part: for_all_pairs(part, b).astype(b.dtype), a, chunk=chunk)

    def covariance_diagonal(self, a: PyTree) -> Array:
        """Returns each row's variance, (n,)."""
        return jax.vmap(self.evaluate)(a, a).astype(a.dtype)

    def derivative_products(
        self, a: PyTree, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        """Returns (dK * mask) @ vectors for K's derivative dK in each log parameter.

        Args:
            a, pairs: As in `covariance_matrix(a, a, pairs)`.
            mask: What multiplies dK elementwise, (n, n) or a number.
            vectors: (n, c).

        Returns:
            The products, (n, c, parameters).
        """
        if not self.parameter_count():
            return jnp.zeros_like(vectors, shape=(*vectors.shape, 0))
        logs = jnp.concatenate(self.log_parameters())

        def matrix(logs: Array) -> Array:
            return self.with_log_parameters(logs).covariance_matrix(a, a, pairs)

        def along(direction: Array) -> Array:
            _, derivative = jax.jvp(matrix, [logs], [direction])
            # A square root's derivative is NaN at a distance of 0, where no length moves k.
            return (jnp.where(jnp.isnan(derivative), 0, derivative) * mask) @ vectors

        directions = trees.varying_like(jnp.eye(len(logs), dtype=logs.dtype), logs)
        return jnp.moveaxis(lax.map(along, directions), 0, 2)

    def draw_function(self, key: Array, a: PyTree, anchors: PyTree) -> Array:
        """Returns a random function of this covariance at the rows, (n,).

        One key gives one function. This is Nystrom's approximation on the anchors, and what they
        leave open is independent from row to row.
        """
        matrix = self.covariance_matrix(anchors, anchors)
        jitter = 16 * linalg.jitter(self.covariance_diagonal(anchors))
        jitter += jnp.finfo(matrix.dtype).tiny ** 0.5
        whitening = linalg.invert(matrix, jitter, jitter).inverse_factor
        basis = self.covariance_matrix(a, anchors) @ whitening.T
        remaining = jnp.maximum(self.covariance_diagonal(a) - jnp.sum(basis**2, axis=1), 0)
        shared_key, row_key = jax.random.split(key)
        coefficients = jax.random.normal(shared_key, (len(matrix),), matrix.dtype)
        return basis @ coefficients + jnp.sqrt(remaining) * normal_by_row(row_key, a)


class Sum(Kernel):
    """What `+` gives. Each of the `parts` has a variance of its own."""

    parts: tuple[Kernel, ...]

    def evaluate(self, a: Array, b: Array) -> Array:
        return self(a[None], b[None])[0, 0]

    def summands(self) -> tuple[Kernel, ...]:
        return tuple(term for part in self.parts for term in part.summands())

    def check_fields(self) -> None:
        for part in self.parts:
            parts.require("kernel", part, Kernel, "jbrnn.kernels.Matern52()")


class Product(Kernel):
    """What `*` gives, with one variance for all `parts`. A product of sums is multiplied out."""

    parts: tuple[Kernel, ...]

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.replace(variance=None)(a[None], b[None])[0, 0]

    def multiplicands(self) -> tuple[Kernel, ...]:
        return self.parts

    def map_multiplicands(self, change: Callable[[Kernel], Kernel]) -> Kernel:
        return self.replace(parts=tuple(map(change, self.parts)))

    def with_column_positions(self, inputs: int, names: checks.Names) -> Kernel:
        return self.map_multiplicands(lambda part: part.with_column_positions(inputs, names))

    def check_fields(self) -> None:
        super().check_fields()
        for part in self.parts:
            part.check_fields()

    def learned_fields(self) -> dict[str, Any]:
        return {f"factor {i + 1}": part.learned_fields() for i, part in enumerate(self.parts)}

    def log_parameters(self) -> list[Array]:
        return [logs for part in self.parts for logs in part.log_parameters()]

    def with_log_parameters(self, logs: Array) -> Self:
        return self.replace(parts=with_log_parameters(self.parts, logs))

    def features_of(self, x: Inputs) -> PyTree:
        return tuple(part.features_of(x) for part in self.parts)

    def reusable_pairs(self, a: PyTree) -> PyTree:
        return tuple(part.reusable_pairs(a[i]) for i, part in enumerate(self.parts))

    def covariance_matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        return _multiplied(covariance_matrices(self.parts, a, b, pairs))

    def covariance_diagonal(self, a: PyTree) -> Array:
        return _multiplied([part.covariance_diagonal(a[i]) for i, part in enumerate(self.parts)])

    def derivative_products(
        self, a: PyTree, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        """By the product rule, each part's derivative is masked by the other parts' matrices."""
        matrices = covariance_matrices(self.parts, a, a, pairs)
        products = []
        for i, part in enumerate(self.parts):
            others = _multiplied(matrices[:i] + matrices[i + 1 :])
            products.append(part.derivative_products(a[i], pairs[i], mask * others, vectors))
        return jnp.concatenate(products, axis=2)

    def draw_function(self, key: Array, a: PyTree, anchors: PyTree) -> Array:
        """Products of independent draws have the right covariance, and a sum of many is normal."""

        def product_of_draws(keys: Array) -> Array:
            numbered = enumerate(self.parts)
            return _multiplied(
                [part.draw_function(keys[i], a[i], anchors[i]) for i, part in numbered]
            )

        keys = jax.random.split(key, (_PRODUCT_DRAWS, len(self.parts)))
        return jax.vmap(product_of_draws)(keys).sum(axis=0) / math.sqrt(_PRODUCT_DRAWS)


def covariance_matrices(
    kernels: Sequence[Kernel], a: PyTree, b: PyTree, pairs: PyTree = None
) -> list[Array]:
    """Returns each kernel's matrix, from each one's features and any pairs."""
    pairs = pairs or [None] * len(kernels)
    return [kernel.covariance_matrix(a[i], b[i], pairs[i]) for i, kernel in enumerate(kernels)]


def with_log_parameters(kernels: Sequence[Kernel], logs: Array) -> tuple[Kernel, ...]:
    """Returns the kernels with these log parameters, which are flat and in their order."""
    by_kernel = trees.split(logs, [(kernel.parameter_count(),) for kernel in kernels])
    return tuple(kernel.with_log_parameters(by_kernel[i]) for i, kernel in enumerate(kernels))


def normal_by_row(key: Array, a: Array) -> Array:
    """Returns a standard normal number for each row, which equal rows share."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows.fingerprints(a))
    return jax.vmap(lambda key: jax.random.normal(key, (), a.dtype))(keys)


def _scaled(kernel: Kernel, factor: Any) -> Kernel:
    if kernel.variance is None:
        return kernel.replace(variance=factor)
    return kernel.replace(variance=factor * kernel.variance)


def _product(first: Kernel, second: Kernel) -> Kernel:
    multiplicands = (*first.multiplicands(), *second.multiplicands())
    product: Kernel = Product(tuple(each.replace(variance=None) for each in multiplicands))
    for variance in (first.variance, second.variance):
        if variance is not None:
            product = _scaled(product, variance)
    return product


def _multiplied(arrays: list[Array]) -> Array:
    return functools.reduce(jnp.multiply, arrays)
