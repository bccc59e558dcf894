import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jbrnn.brnn import gram
from jbrnn.core import device
from jbrnn.core.jacobian import Jacobian


def check(method, n, p, s, rest):
    x, d, others = (
        np.random.default_rng(k).normal(size=(n, w)) for k, w in enumerate((p, s, rest))
    )
    dense = np.hstack([np.einsum("ni,nk->nik", x, d).reshape(n, -1), others])
    way = method(p, s, rest)
    found = jax.jit(lambda jacobian: way.assemble(way.parts(jacobian)))(Jacobian(x, d, others))
    np.testing.assert_allclose(found, dense.T @ dense, atol=1e-12 * n)


@pytest.mark.parametrize("method", [gram.Plain, gram.Quarters, gram.Pairs])
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(n=st.integers(1, 9), p=st.integers(2, 12), s=st.integers(2, 7), rest=st.integers(1, 16))
@example(n=5, p=11, s=5, rest=3)
def test_each_method_gives_the_plain_product(method, n, p, s, rest):
    check(method, n, p, s, rest)


@pytest.mark.parametrize("method", [gram.Plain, gram.Quarters])
def test_a_gpus_lanes_lose_no_row(monkeypatch, method):
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    check(method, 10_001, 3, 2, 2)
