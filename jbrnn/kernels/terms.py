"""A model's kernel terms, which make up the covariance of its latent Gaussian process.

cov(u_a(x), u_b(x')) = sum_t B_t[a, b] k_t(x, x')

k_t   The kernel of term t, of which there are T.
B_t   Its covariance between the q outputs. For independent outputs it is diagonal, and has c
      different variances: one for each output, or one for all.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbrnn import linalg
from jbrnn.core import checks, parts, rows, trees
from jbrnn.core.rows import Rows
from jbrnn.core.trees import PyTree, pytree, static
from jbrnn.core.warping import Units, Warped
from jbrnn.kernels import base, covariances
from jbrnn.kernels.base import Inputs, Kernel
from jbrnn.kernels.effects import Given, Indexed
from jbrnn.kernels.fields import Leaf
from jbrnn.kernels.groupings import FixedLevels, Slot
from jbrnn.kernels.stationary import Stationary
from jbrnn.linalg import by_output
from jbrnn.runtime import device

BARE = "kernel"  # The name of a kernel that has been given none.
RESERVED = ("noise", "network", "fixed")


@pytree
class Terms:
    """The terms. No kernel here is a sum: its parts are neighbours with one name.

    Attributes:
        kernels: Each k_t, without a variance.
        variances: The diagonal of each B_t, (T, c). It is None until a fit has started.
        correlations: Those of each B_t, (T, q, q), if the outputs are correlated.
        x_scaling: That of the rows, if it is not affine or if a kernel has to undo it.
        rank: That of the common part of each B_t, or None for independent outputs.
        absorbed: Any fixed effects of many levels, which the sparse form solves for with the terms.
    """

    kernels: tuple[Kernel, ...] = ()
    variances: Any = None
    correlations: Array | None = None
    x_scaling: Units | None = None
    names: tuple[str, ...] = static(default=())
    rank: int | None = static(default=None)
    absorbed: tuple[Slot, ...] = static(default=())

    @classmethod
    def of(
        cls, given: Any, inputs: int, columns: checks.Names, excluded: Collection[int] = ()
    ) -> "Terms":
        """Checks the `kernel` argument, and finds each kernel's columns.

        A kernel that names no columns reads all but the `excluded` ones and those of codes.
        """
        named = given if isinstance(given, Mapping) else {BARE: given}
        if not named or not all(isinstance(name, str) and name not in RESERVED for name in named):
            raise ValueError(
                'A dict of kernels needs names other than "noise", "network" and "fixed", as in '
                '{"markers": kernels.Linear()}.'
            )
        names = []
        kernels = []
        absorbed = tuple(each.slot for each in named.values() if isinstance(each, FixedLevels))
        for name, kernel in named.items():
            parts.require("kernel", kernel, Kernel, 'jbrnn.kernels.Matern52(), or "auto"')
            if isinstance(kernel, FixedLevels):
                continue
            for term in kernel.summands():
                names.append(name)
                kernels.append(term.with_column_positions(inputs, columns))
        terms = cls(kernels=tuple(kernels), names=tuple(names), absorbed=absorbed)
        unread = {*terms.codes, *excluded}
        if not unread:
            return terms
        others = tuple(j for j in range(inputs) if j not in unread)

        def on_the_others(kernel: Kernel) -> Kernel:
            if kernel.columns is not None:
                return kernel
            if not others:
                raise ValueError(f"x has no column left for {type(kernel).__name__}.")
            return kernel.replace(columns=others)

        return terms.map_multiplicands(on_the_others)

    @property
    def multiplicands(self) -> list[Kernel]:
        """All kernels, with those of a product one by one."""
        return [factor for kernel in self.kernels for factor in kernel.multiplicands()]

    @property
    def codes(self) -> tuple[int, ...]:
        """The columns that hold levels or subjects."""
        indexed = [kernel for kernel in self.multiplicands if isinstance(kernel, Indexed)]
        of_absorbed = {j for slot in self.absorbed for j in slot if j is not None}
        return tuple(sorted(of_absorbed.union(j for kernel in indexed for j in kernel.columns)))

    @property
    def parameter_count(self) -> int:
        """How many parameters the kernels have besides their variances, once a fit has started."""
        return sum(kernel.parameter_count() for kernel in self.kernels)

    @property
    def has_bulk(self) -> bool:
        return any(kernel.has_bulk for kernel in self.multiplicands)

    @property
    def learns_fields(self) -> bool:
        """Whether a fit that has started learns more than the variances."""
        return self.parameter_count > 0 or self.has_bulk

    @property
    def is_one_matrix(self) -> bool:
        """Whether a fit learns only what multiplies a single matrix."""
        learns_more = any(kernel.learns_more_once_started for kernel in self.multiplicands)
        return len(self.kernels) == 1 and not learns_more and not self.learns_fields

    @property
    def are_of_distances(self) -> bool:
        """Whether all kernels but those of codes are stationary, and so can ignore a far row."""
        others = [kernel for kernel in self.multiplicands if not isinstance(kernel, Indexed)]
        return bool(others) and all(isinstance(kernel, Stationary) for kernel in others)

    @property
    def covariances(self) -> Array:
        """Each B_t, (T, c, c)."""
        return covariances.joined(self.variances, self.correlations)

    def columns(self, inputs: int) -> tuple[int, ...]:
        """Returns all columns that some kernel reads."""
        read = {j for kernel in self.multiplicands for j in kernel.columns or range(inputs)}
        return tuple(sorted(read))

    def unscaled_columns(self, inputs: int) -> tuple[int, ...]:
        """Returns the columns that some kernel reads in their own units."""
        unscaled = tuple(kernel for kernel in self.multiplicands if not kernel.scaled)
        return Terms(kernels=unscaled).columns(inputs)

    def check_rows(self, x: Any, weights: Any = None) -> None:
        """Checks the codes in rows of the host, whose columns are in the model's order."""
        if isinstance(x, Array) or isinstance(weights, Array):
            return
        is_counted = weights is None or np.asarray(weights) > 0
        for kernel in self.multiplicands:
            if isinstance(kernel, Given):
                kernel.check_subjects(np.asarray(x, float).reshape(len(x), -1), is_counted)

    def by_name(self) -> dict[str, list[int]]:
        """Returns the positions of each name's kernels."""
        groups = itertools.groupby(range(len(self.names)), self.names.__getitem__)
        return {name: list(positions) for name, positions in groups}

    def only(self, *names: str) -> Self:
        """Returns the terms that have these names."""
        positions = [i for i, name in enumerate(self.names) if name in names]
        return dataclasses.replace(
            self,
            kernels=tuple(self.kernels[i] for i in positions),
            names=tuple(self.names[i] for i in positions),
            variances=self.variances[np.array(positions)],
            correlations=trees.take(self.correlations, np.array(positions)),
        )

    def map_multiplicands(self, change: Callable[[Kernel], Kernel]) -> Self:
        """Returns the terms with a change made to each of their `multiplicands`."""
        kernels = tuple(kernel.map_multiplicands(change) for kernel in self.kernels)
        return dataclasses.replace(self, kernels=kernels)

    def on_device(self, dtype: np.dtype) -> Self:
        """Returns the terms on the device."""
        kernels = tuple(kernel.on_device(dtype) for kernel in self.kernels)
        others = dataclasses.replace(self, kernels=())
        others = jax.tree.map(lambda leaf: checks.place(leaf, dtype), others)
        return dataclasses.replace(others, kernels=kernels)

    def in_dtype(self, dtype: np.dtype) -> Self:
        """Returns placed terms in a fit's dtype."""
        kernels = tuple(kernel.in_dtype(dtype) for kernel in self.kernels)
        others = trees.cast(dataclasses.replace(self, kernels=()), dtype)
        return dataclasses.replace(others, kernels=kernels)

    def for_rows_in(self, x_scaling: Units) -> Self:
        """Returns the terms for rows that have been scaled in this way."""
        if isinstance(x_scaling, Warped) or not all(k.scaled for k in self.multiplicands):
            return dataclasses.replace(self, x_scaling=x_scaling)
        return self

    def learned_leaves(self, *, bulk: bool = False) -> list[Leaf]:
        """Returns the leaves behind the kernels' parameters, or those behind their bulk."""
        return [leaf for kernel in self.kernels for leaf in kernel.learned_leaves(bulk=bulk)]

    def flat_parameters(self, *, bulk: bool = False) -> Array:
        """Returns the kernels' parameters or their bulk, flat."""
        by_leaf = [flat for kernel in self.kernels for flat in kernel.flat_parameters(bulk=bulk)]
        return jnp.concatenate([self.variances.ravel()[:0], *by_leaf])

    def with_parameters(self, flat: Array, *, bulk: bool = False) -> Self:
        """Undoes `flat_parameters`."""
        counts = [kernel.parameter_count(bulk=bulk) for kernel in self.kernels]
        chex.assert_shape(flat, (sum(counts),))
        by_kernel = trees.split(flat, [(count,) for count in counts])
        kernels = tuple(
            kernel.with_parameters(by_kernel[t], bulk=bulk) for t, kernel in enumerate(self.kernels)
        )
        return dataclasses.replace(self, kernels=kernels)

    def inputs(self, x: Array) -> Inputs:
        """Returns scaled rows as kernels take them."""
        chex.assert_rank(x, 2)
        if self.x_scaling is None:
            return Inputs.as_they_are(x)
        affine = self.x_scaling.affine(x) if isinstance(self.x_scaling, Warped) else x
        return Inputs(x, affine, self.x_scaling.invert(x))

    def features(self, x: Array, secant: float | None = None) -> PyTree:
        """Returns each kernel's features of scaled rows, (n, p). `secant` is as in `Inputs`."""
        inputs = self.inputs(x)._replace(secant=secant)
        return tuple(kernel.features_of(inputs) for kernel in self.kernels)

    def pairs(self, a: PyTree) -> PyTree:
        """Returns each kernel's `reusable_pairs`."""
        return tuple(kernel.reusable_pairs(a[t]) for t, kernel in enumerate(self.kernels))

    def matrices(self, a: PyTree, b: PyTree, pairs: PyTree = None) -> list[Array]:
        """Returns each k_t between two sets of features, (n, m)."""
        return base.covariance_matrices(self.kernels, a, b, pairs)

    def diagonals(self, a: PyTree) -> list[Array]:
        """Returns each k_t of each row with itself, (n,)."""
        return [kernel.covariance_diagonal(a[t]) for t, kernel in enumerate(self.kernels)]

    def coordinates(self, x: Array) -> Array:
        """Returns a point for each scaled row, (n, k), in which near rows have about K's metric.

        That metric is the prior variance of the difference between two rows' values.
        """
        features = self.features(x)
        deviations = jnp.sqrt(self.variances.mean(axis=1))
        points = [deviations[t] * k.coordinates(features[t]) for t, k in enumerate(self.kernels)]
        return jnp.hstack(points)

    def noise_factors(self, x: Array) -> Array | None:
        """Returns what multiplies each scaled row's noise variance, (n,), if a kernel says."""
        features = self.features(x)
        by_kernel = (kernel.noise_factors(features[t]) for t, kernel in enumerate(self.kernels))
        return next((factors for factors in by_kernel if factors is not None), None)

    def noise_variances(self, x: Array, beta: Array) -> Array:
        """Returns those of additive noise at scaled rows, (n, q) or one row for all."""
        variances = 1 / (2 * beta.reshape(1, -1))
        factors = self.noise_factors(x)
        if factors is None:
            return variances
        return factors[:, None] * variances

    def with_noise(self, data: Rows, beta: Array) -> Rows:
        """Returns scaled rows with the variances of their noise, if those depend on the inputs."""
        if data.noise is not None or self.noise_factors(data.x[:1]) is None:
            return data
        return data._replace(noise=self.noise_variances(data.x, beta))

    def total(self, by_term: list[Array]) -> Array:
        """Adds up an array for each term, weighted by each output's variances, as (c, ...)."""
        variances = self.variances.reshape(*self.variances.shape, *[1] * by_term[0].ndim)
        return trees.total(variances[t] * values[None] for t, values in enumerate(by_term))

    def times(self, matrices: list[Array], values: Array) -> Array:
        """Returns the covariance with these `matrices` times values (q, m, ...), as (n, q, ...)."""
        if self.correlations is None:
            return by_output.times(self.total(matrices), values)
        return trees.total(
            by_output.times(matrix[None], jnp.tensordot(covariance, values, 1))
            for matrix, covariance in zip(matrices, self.covariances, strict=True)
        )

    def weighted_sum(self, x: Array, centers: Array, weights: Array) -> Array:
        """Returns K(x, centers) times weights (q, M, ...), for some rows of x at a time."""
        chex.assert_axis_dimension(weights, 1, len(centers))
        center_features = self.features(centers)

        def of_chunk(part: Array) -> Array:
            return self.times(self.matrices(self.features(part), center_features), weights)

        chunk = device.chunk_rows(2 * weights.size * weights.dtype.itemsize)
        return rows.each(of_chunk, x, chunk=chunk)

    def draw(self, key: Array, a: PyTree, anchors: PyTree, outputs: int) -> Array:
        """Returns a function from the prior for each output, (q, n)."""
        keys = jax.random.split(key, (len(self.kernels), outputs))
        by_term = [
            jax.vmap(kernel.draw_function, (0, None, None))(keys[t], a[t], anchors[t])
            for t, kernel in enumerate(self.kernels)
        ]
        drawn = jnp.stack(by_term)
        if self.correlations is not None:
            drawn = linalg.cholesky_each(self.correlations) @ drawn
        return jnp.sum(jnp.sqrt(self.variances)[:, :, None] * drawn, axis=0)
