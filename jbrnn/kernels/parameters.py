"""A kernel's fields as a fit sees them.

parameters  The learned fields as one flat vector without bounds. See `fields.py`.
bulk        The same for the fields that are too many for a derivative of K each.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jbrnn.core import checks, parts, trees
from jbrnn.core.trees import PyTree, static
from jbrnn.kernels.fields import HELD, Declaration, Leaf

_MOST_PARAMETERS = 32  # Of one kernel, unless it has closed forms. Larger fields are its bulk.


class KernelFields(parts.TracedPart):
    """The base class of `Kernel`, which describes the fields that are declared here."""

    columns: Any = static(default=None, kw_only=True)
    variance: Array | float | None = dataclasses.field(default=None, kw_only=True, metadata=HELD)
    scaled: bool = dataclasses.field(default=True, kw_only=True, repr=False)
    hold: str | Sequence[str] = static(default=(), kw_only=True, repr=False)

    @property
    def learned_lengths(self) -> Any:
        """Any learned lengths of a distance, which are the first parameters."""
        return None

    @property
    def has_bulk(self) -> bool:
        """Whether a fit learns a bulk. Unlike the count, this is known before it starts."""
        return self.parameter_count(bulk=True) > 0

    def field_names(self) -> list[str]:
        """Returns those of the traced fields but the variance, in the parameters' order."""
        return sorted(set(parts.traced_names(type(self))) - {"variance"})

    def declaration(self, name: str) -> Declaration:
        """Returns what a fit does with a field. The smallest ones stay out of the bulk."""
        owner = type(self).__name__
        declared = {each.name: Declaration.of(owner, each) for each in dataclasses.fields(self)}
        learned = [each for each in self.field_names() if declared[each].is_learned]
        sizes = {each: _size(getattr(self, each)) for each in learned if each not in self.hold}
        if name not in sizes:
            return declared[name]._replace(is_learned=False)
        up_to_here = sum(size for size in sizes.values() if size <= sizes[name])
        return declared[name]._replace(in_bulk=up_to_here > _MOST_PARAMETERS)

    def map_leaves(self, change: Callable[[Any, Declaration], Any]) -> Self:
        """Changes each array in the fields, also in those of any kernel that a field holds."""
        return self.replace(**{name: self.map_field(name, change) for name in self.field_names()})

    def map_field(self, name: str, change: Callable[[Any, Declaration], Any]) -> PyTree:
        """Returns one field's content, with that change to each of its arrays."""
        return _map_content(change, getattr(self, name), self.declaration(name))

    def declared_leaves(self) -> list[Leaf]:
        """Returns the arrays that `map_leaves` changes, in its order."""
        leaves = []

        def note(value: Any, declaration: Declaration) -> Any:
            leaves.append(Leaf(value, declaration))
            return value

        self.map_leaves(note)
        return leaves

    def on_device(self, dtype: np.dtype) -> Self:
        """Returns the kernel with its fields on the device."""
        kernel = self.map_leaves(lambda value, declaration: declaration.placed(value, dtype))
        if self.variance is None:
            return kernel
        return kernel.replace(variance=checks.place(self.variance, dtype))

    def in_dtype(self, dtype: np.dtype) -> Self:
        """Returns a placed kernel in a fit's dtype."""
        kernel = self.map_leaves(lambda value, declaration: declaration.cast(value, dtype))
        return kernel.replace(variance=trees.cast(self.variance, dtype))

    def learned_leaves(self, *, bulk: bool = False) -> list[Leaf]:
        """Returns the leaves behind the parameters, or those behind the bulk."""
        return [leaf for leaf in self.declared_leaves() if _is_among(leaf.declaration, bulk)]

    def flat_parameters(self, *, bulk: bool = False) -> list[Array]:
        """Returns the parameters or the bulk, as a flat array for each leaf."""
        leaves = self.learned_leaves(bulk=bulk)
        return [declaration.parameter(value).ravel() for value, declaration in leaves]

    def parameter_count(self, *, bulk: bool = False) -> int:
        """Returns how many numbers the parameters or the bulk are."""
        return _size([leaf.value for leaf in self.learned_leaves(bulk=bulk)])

    def with_parameters(self, flat: Array, *, bulk: bool = False) -> Self:
        """Returns the kernel that has these parameters, or this bulk."""
        shapes = [np.shape(leaf.value) for leaf in self.learned_leaves(bulk=bulk)]
        parameters = iter(trees.split(flat, shapes))

        def replaced(value: Any, declaration: Declaration) -> Any:
            if _is_among(declaration, bulk):
                return declaration.value(next(parameters))
            return value

        return self.map_leaves(replaced)


def _map_content(
    change: Callable[[Any, Declaration], Any], content: PyTree, declaration: Declaration
) -> PyTree:
    """A kernel in a field brings its own declarations. Its variance is then a field like any."""

    def of_node(node: Any) -> Any:
        if not isinstance(node, KernelFields):
            return change(node, declaration)
        inner = node.map_leaves(lambda value, of_leaf: change(value, of_leaf.within(declaration)))
        if node.variance is None:
            return inner
        of_variance = Declaration(f"{type(node).__name__}'s variance").within(declaration)
        return inner.replace(variance=change(node.variance, of_variance))

    return jax.tree.map(of_node, content, is_leaf=lambda node: isinstance(node, KernelFields))


def _is_among(declaration: Declaration, bulk: bool) -> bool:
    return declaration.is_learned and declaration.in_bulk == bulk


def _size(tree: PyTree) -> int:
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))
