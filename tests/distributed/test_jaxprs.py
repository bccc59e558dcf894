"""The one module that depends on how JAX represents a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jbrnn import distributed
from jbrnn.distributed import jaxprs
from tests.cases import python
from tests.distributed.shared import KEY, X, Y

ROW = jax.ShapeDtypeStruct((3,), float)


def test_a_program_is_read_by_kind_and_a_part_of_it_runs_alone():
    def function(x):
        local = lax.fori_loop(0, 2, lambda _, a: 2 * a, x + X[0])
        return lax.scan(lambda a, b: (lax.psum(a * b, "rows"), a), local, x)[0], 7.0

    program, _ = jaxprs.trace(function, ROW, axis=("rows", 2))
    *plain, last = program.equations
    assert ({each.kind for each in plain}, last.kind, last.counts) == ({"plain"}, "scan", (0, 1, 3))
    assert program.constants[program.outputs[1]] == 7
    part = jaxprs.select(program, plain, [*program.constants, *program.inputs], last.inputs[:1])
    operands = [program.constants.get(variable, X[1]) for variable in part.inputs]
    np.testing.assert_allclose(jaxprs.evaluate(part, operands)[0], 4 * (X[0] + X[1]))


def test_a_sum_inside_an_unknown_construct_is_refused():
    with pytest.raises(ValueError, match="cannot add up its rows inside"):
        jaxprs.trace(jax.checkpoint(lambda x: lax.psum(x, "rows")), ROW, axis=("rows", 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delitem(jaxprs._COLLECTIVES, "psum"),
        lambda patch: patch.delitem(jaxprs._COLLECTIVES, "pmax"),
        lambda patch: patch.delitem(jaxprs._CONTROLS, "jit"),
        lambda patch: patch.setitem(jaxprs._CONTROLS, "while", ("while", "test", "body")),
        lambda patch: patch.delattr("jax.extend.core.jaxprs_in_params"),
        lambda patch: patch.setattr(jax.core, "eval_jaxpr", None),
    ],
)
def test_a_jax_that_differs_is_a_clear_error(monkeypatch, change):
    change(monkeypatch)
    jaxprs.require_support.cache_clear()
    stream = distributed.Stream(X, Y, batch=7)
    for call in lambda: distributed.fit(KEY, stream), lambda: distributed.spread(jnp.sum)(X):
        with pytest.raises(RuntimeError, match=r"cannot read those of JAX.*0\.10 to 0\.12"):
            call()


def test_the_package_is_imported_without_those_internals():
    code = "import chex, optax, jax.extend.core as c; del c.Literal, c.Var, c.Jaxpr; import jbrnn"
    assert python(code).returncode == 0
