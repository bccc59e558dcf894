"""The interface of a kernel, all that follows from its one method, and sums and products.

    k(a, b)   The covariance of a random function's values at two rows.
    K         The matrix of k between two sets of rows.
    features  What a kernel computes from each row before it compares rows. They depend on nothing
              that is learned, so a fit computes them once.

`parameters.py` has what a fit does with a kernel's fields.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbrnn import linalg
from jbrnn.core import checks, columns, numerics, parts, rows, trees
from jbrnn.core.checks import Data
from jbrnn.core.trees import PyTree
from jbrnn.kernels.fields import Declaration
from jbrnn.kernels.parameters import KernelFields
from jbrnn.runtime import device

_PRODUCT_DRAWS = 16


class Inputs(NamedTuple):
    """Rows as kernels take them, (n, p).

    Attributes:
        scaled: In scaled units.
        affine: The same, without the warp of standardize="robust".
        unscaled: In x's own units.
        secant: If it is given, a derivative at a step is the secant over this much on either side.
    """

    scaled: Array
    affine: Array
    unscaled: Array
    secant: float | None = None

    @classmethod
    def as_they_are(cls, x: Array) -> "Inputs":
        return cls(x, x, x)


@dataclasses.dataclass(frozen=True)
class Span:
    """A slice that can be hashed."""

    ends: tuple[int | None, ...]


class Kernel(KernelFields):
    """The covariance of a random function's values at two rows. A subclass gives `evaluate`.

    A fit learns the variance, and a subclass's fields that hold floats or arrays. Those are
    positive, unless `kernels.field` says otherwise. Kernels add and multiply, and a number times a
    kernel sets its variance.

    Attributes:
        columns: The columns of x that it reads: positions, names, a slice or a mask. The default
            is all that are not a `Factor`'s or a `Given`'s.
        variance: What multiplies it when a fit starts, in scaled units.
        scaled: With False it reads its columns in their own units, and so has its fields in those.
        hold: The names of any fields that a fit leaves as they are given.

    >>> class Cosine(Kernel):
    ...     period: float = 2.0
    ...     scaled = False
    ...     def evaluate(self, a, b):
    ...         return jnp.cos(2 * jnp.pi * jnp.sum(a - b) / self.period)
    >>> (3 * Cosine())([[0.0]], [[1.0], [2.0]]).round(4).tolist()
    [[-3.0, 3.0]]
    """

    __array_ufunc__ = None  # So that a NumPy number times a kernel reaches __rmul__.

    def __post_init__(self) -> None:
        given = self.columns
        if isinstance(given, slice):
            object.__setattr__(self, "columns", Span((given.start, given.stop, given.step)))
        elif not isinstance(given, tuple | Span | None):
            object.__setattr__(self, "columns", tuple(np.ravel(np.array(given, object)).tolist()))
        if isinstance(self.hold, str):
            object.__setattr__(self, "hold", (self.hold,))
        elif isinstance(self.hold, list):
            object.__setattr__(self, "hold", tuple(self.hold))

    @abc.abstractmethod
    def evaluate(self, a: Array, b: Array) -> Array:
        """Returns the covariance, a scalar, of two rows of its columns, (d,), before `variance`."""

    def __call__(self, a: Data, b: Data) -> Array:
        """Returns the covariances, (n, m), of rows (n, p) with rows (m, p), taken as they are."""
        a = checks.as_numbers("a", a)
        b = checks.as_numbers("b", b)
        dtype = checks.working_dtype(a, b)
        a = jnp.asarray(a, dtype).reshape(len(a), -1)
        b = jnp.asarray(b, dtype).reshape(len(b), -1)
        total = jnp.zeros((len(a), len(b)), dtype)
        for term in self.summands():
            term = term.with_column_positions(a.shape[1], None).on_device(dtype).in_dtype(dtype)
            features = [term.features_of(Inputs.as_they_are(x)) for x in (a, b)]
            matrix = term.covariance_matrix(*features)
            if term.variance is not None:
                matrix = term.variance * matrix
            total += matrix
        return total

    def between(self, a: Array, b: Array) -> Array:
        """Returns the covariance of two whole rows, (p,), for a kernel that builds on this one.

        Unlike `evaluate`, it picks its `columns` and includes its `variance`.
        """
        return self(a[None], b[None])[0, 0]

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

    def check_fields(self) -> None:
        owner = type(self).__name__
        checks.switch("scaled", self.scaled)
        names = [name for name in self.field_names() if not self.declaration(name).is_data]
        if not isinstance(self.hold, tuple) or not set(self.hold) <= set(names):
            raise ValueError(f"{owner} can hold some of its fields {names}, not {self.hold!r}.")
        if self.variance is not None:
            Declaration(f"{owner}'s variance").check(self.variance)
        for value, declaration in self.declared_leaves():
            declaration.check(value)
        for inner in self.inner_kernels():
            inner.check_inside(self)

    def inner_kernels(self) -> list["Kernel"]:
        """Returns the kernels in its fields that it evaluates itself, and a fit cannot start."""
        fields = [getattr(self, name) for name in self.field_names()]
        nodes = jax.tree.leaves(fields, is_leaf=lambda node: isinstance(node, Kernel))
        terms = [term for node in nodes if isinstance(node, Kernel) for term in node.summands()]
        return [factor for term in terms for factor in term.multiplicands()]

    def check_inside(self, outer: "Kernel") -> None:
        """Refuses settings that would have no effect in a field of another kernel."""
        self.check_fields()
        if outer.scaled and not self.scaled:
            raise ValueError(
                f"{type(self).__name__} reads x in its own units, so the {type(outer).__name__} "
                "that holds it needs scaled=False."
            )

    # Where a fit starts

    @property
    def lacks_length(self) -> bool:
        """Whether it has a length that is left to the fit."""
        return False

    @property
    def learns_more_once_started(self) -> bool:
        """Whether a fit may fill in a field and then learn it."""
        return False

    def with_random_start(self, key: Array, x: Inputs) -> Self:
        """Returns the kernel with all that it draws at random, for rows like these."""
        return self

    def started_on(self, x: Inputs, weights: Array) -> Self:
        """Returns the kernel with all that it takes from the training rows."""
        return self

    def with_length_times(self, factor: Array | float) -> Self:
        """Returns a started kernel that `lacks_length` before, with so many times the length."""
        raise NotImplementedError

    def step_damping(self, x: Inputs, weights: Array) -> Array | None:
        """Returns any curvature for each parameter that keeps a step from leaving its maximum."""
        return None

    # Its matrices

    def columns_of(self, x: Inputs, *, affine: bool = False) -> Array:
        """Returns its columns of these rows, in the units that it reads."""
        if not self.scaled:
            return columns.take(x.unscaled, self.columns)
        return columns.take(x.affine if affine else x.scaled, self.columns)

    def features_of(self, x: Inputs) -> PyTree:
        """Returns the features of these rows, which the methods below take."""
        return self.columns_of(x)

    def reusable_pairs(self, a: PyTree) -> PyTree:
        """Returns whatever part of `covariance_matrix(a, a)` is worth computing only once."""
        return None

    def covariance_matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        """Returns K between two sets of features, (n, m), given any `reusable_pairs`."""
        self._try_out(b)
        # A gradient evaluates the pairs again, since their differences are d times K's size.
        for_all_pairs = jax.checkpoint(jax.vmap(jax.vmap(self.evaluate, (None, 0)), (0, None)))
        chunk = device.chunk_rows(b.size * b.dtype.itemsize)
        return rows.each(lambda part: for_all_pairs(part, b).astype(b.dtype), a, chunk=chunk)

    def covariance_diagonal(self, a: PyTree) -> Array:
        """Returns each row's variance, (n,)."""
        self._try_out(a)
        return jax.vmap(self.evaluate)(a, a).astype(a.dtype)

    def coordinates(self, a: PyTree) -> Array:
        """Returns a point for each row, (n, k), such that rows with a large covariance lie close.

        They decide which rows share a local block. The default is the features themselves.
        """
        return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(a)])

    def noise_factors(self, a: PyTree) -> Array | None:
        """Returns what multiplies each row's noise variance, (n,), if the kernel has learned it."""
        return None

    def derivative_products(
        self, a: PyTree, pairs: PyTree, mask: Array | float, vectors: Array
    ) -> Array:
        """Returns (dK * mask) @ vectors for K's derivative dK in each parameter.

        Args:
            a, pairs: As in `covariance_matrix(a, a, pairs)`.
            mask: What multiplies dK elementwise, (n, n) or a number.
            vectors: (n, c).

        Returns:
            The products, (n, c, parameters).
        """
        if not self.parameter_count():
            return jnp.zeros_like(vectors, shape=(*vectors.shape, 0))
        parameters = jnp.concatenate(self.flat_parameters())

        def matrix(parameters: Array) -> Array:
            return self.with_parameters(parameters).covariance_matrix(a, a, pairs)

        def along(direction: Array) -> Array:
            _, derivative = jax.jvp(matrix, [parameters], [direction])
            # A square root's derivative is NaN at a distance of 0, where no length moves k.
            return (jnp.where(jnp.isnan(derivative), 0, derivative) * mask) @ vectors

        identity = jnp.eye(len(parameters), dtype=parameters.dtype)
        return jnp.moveaxis(lax.map(along, trees.varying_like(identity, parameters)), 0, 2)

    @property
    def draws_whole_functions(self) -> bool:
        """Whether one key gives `draw_function` one function, whatever rows it is drawn at."""
        return type(self).draw_function is not Kernel.draw_function

    def draw_function(self, key: Array, a: PyTree, anchors: PyTree) -> Array:
        """Returns a random function of this covariance at the rows, (n,).

        The default is a joint draw at just these rows, by the Cholesky factor of their K.

        Args:
            anchors: The features of some rows that are the same in every call.
        """
        stds = numerics.safe_sqrt(self.covariance_diagonal(a))
        correlations = numerics.safe_divide(self.covariance_matrix(a, a), jnp.outer(stds, stds))
        normals = jax.random.normal(key, stds.shape, stds.dtype)
        return stds * (linalg.semidefinite_cholesky(correlations) @ normals)

    def _try_out(self, a: Array) -> None:
        """Evaluates one pair, so that an error names the kernel and shows its fields' shapes."""
        name = f"{type(self).__name__}.evaluate"
        try:
            covariance = jax.eval_shape(lambda a: self.evaluate(a[0], a[0]), a)
        except (TypeError, ValueError) as error:
            shapes = {
                each: jax.tree.map(np.shape, getattr(self, each)) for each in self.field_names()
            }
            error.add_note(
                f"{name} got rows of shape {a.shape[1:]}, and fields of shapes {shapes}."
            )
            raise
        checks.shaped(name, covariance, ())


class Sum(Kernel):
    """What `+` gives. Each of the `parts` has a variance of its own."""

    parts: tuple[Kernel, ...]

    def evaluate(self, a: Array, b: Array) -> Array:
        return self(a[None], b[None])[0, 0]

    def summands(self) -> tuple[Kernel, ...]:
        return tuple(term for part in self.parts for term in part.summands())

    def check_fields(self) -> None:
        _require_settings_in_parts(self)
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
        _require_settings_in_parts(self)
        for part in self.parts:
            part.check_fields()
        super().check_fields()

    def inner_kernels(self) -> list[Kernel]:
        return []

    def declaration(self, name: str) -> Declaration:
        """Each part has a bulk of its own."""
        return super().declaration(name)._replace(in_bulk=False)

    def features_of(self, x: Inputs) -> PyTree:
        return tuple(part.features_of(x) for part in self.parts)

    def reusable_pairs(self, a: PyTree) -> PyTree:
        return tuple(part.reusable_pairs(a[i]) for i, part in enumerate(self.parts))

    def covariance_matrix(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> Array:
        return _multiplied(covariance_matrices(self.parts, a, b, pairs))

    def covariance_diagonal(self, a: PyTree) -> Array:
        return _multiplied([part.covariance_diagonal(a[i]) for i, part in enumerate(self.parts)])

    def coordinates(self, a: PyTree) -> Array:
        return jnp.hstack([part.coordinates(a[i]) for i, part in enumerate(self.parts)])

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

    @property
    def draws_whole_functions(self) -> bool:
        return all(part.draws_whole_functions for part in self.parts)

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


def normal_by_row(key: Array, a: Array) -> Array:
    """Returns a standard normal number for each row, which equal rows share."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows.fingerprints(a))
    return jax.vmap(lambda key: jax.random.normal(key, (), a.dtype))(keys)


def _require_settings_in_parts(kernel: Kernel) -> None:
    if kernel.hold or not kernel.scaled:
        raise ValueError(f"Give hold and scaled to the parts of a {type(kernel).__name__}.")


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
