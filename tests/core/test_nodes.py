"""Dataclasses that differ only in their class never share a compiled program."""

import dataclasses

import jax
import numpy as np
import pytest

from jbrnn import kernels, least_squares, lm
from jbrnn.core import trees
from jbrnn.core.row_format import RowFormat
from jbrnn.runtime import compiling


def our_class(times):
    @trees.pytree
    class Scaled:
        x: float
        name: str = trees.static(default="a")
        factor = times

    return Scaled


def users_class(times):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scaled:
        x: float
        factor = times

    return Scaled


def test_each_of_many_classes_runs_its_own_code():
    """A cache confuses two equal keys only where their hashes collide, so this needs many."""
    product = jax.jit(lambda node: node.factor * node.x)
    assert [product(our_class(times)(x=1.0)) for times in range(100)] == list(range(100))


def test_a_program_tells_many_of_a_users_classes_apart():
    product = compiling.Program(lambda node: node.factor * node.x)
    assert [product(users_class(times)(1.0)) for times in range(100)] == list(range(100))


def test_parts_with_the_same_fields_have_different_structures():
    class Other(lm.Nielsen):
        pass

    assert jax.tree.structure(Other()) != jax.tree.structure(lm.Nielsen())
    assert jax.tree.structure(kernels.Matern32()) != jax.tree.structure(kernels.Matern52())
    assert jax.tree.structure(kernels.Matern32()) == jax.tree.structure(kernels.Matern32())


def test_a_node_keeps_its_static_fields_and_names_the_others():
    node = our_class(1)(x=1.0, name="b")
    assert jax.tree.map(lambda x: 2 * x, node) == dataclasses.replace(node, x=2.0)
    assert jax.tree.leaves_with_path(node) == [((jax.tree_util.GetAttrKey("x"),), 1.0)]


def test_least_squares_calls_the_class_that_is_in_its_args():
    def residual(p, node):
        return p - node.factor * node.x

    for times in (1, 2):
        fit = least_squares(residual, 0.0, args=(users_class(times)(np.ones(1)),))
        assert fit.params == pytest.approx(times)


def test_formats_of_rows_differ_by_class():
    first, second = users_class(1), users_class(2)
    assert RowFormat.of(first(np.ones(3))) == RowFormat.of(first(np.ones(5)))
    assert RowFormat.of(first(np.ones(3))) != RowFormat.of(second(np.ones(3)))
