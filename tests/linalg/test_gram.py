import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jbrnn.linalg import gram
from jbrnn.runtime import device


def check(method, n, p, s, rest, q=1):
    shapes = (n, p), (n, q, s), (n, q, rest)
    x, d, others = factors = gram.Factors(*map(np.random.default_rng(0).standard_normal, shapes))
    dense = np.concatenate([np.einsum("ni,nqk->nqik", x, d).reshape(n, q, -1), others], axis=2)
    way, expected = method(p, s, rest), np.einsum("nqa,nqb->qab", dense, dense)

    def both(factors):
        return way.assemble(way.parts(factors)), jax.vmap(way.assemble)(
            way.parts_by_output(factors)
        )

    for pair in zip(jax.jit(both)(factors), (expected.sum(axis=0), expected), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-12 * n)


@pytest.mark.parametrize("method", [gram.Plain, gram.Quarters, gram.Pairs])
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(n=st.integers(1, 9), p=st.integers(2, 12), s=st.integers(2, 7), rest=st.integers(1, 16))
@example(n=5, p=11, s=5, rest=3)
def test_each_method_gives_the_plain_product(method, n, p, s, rest):
    check(method, n, p, s, rest, q=1 + rest % 3)


@pytest.mark.parametrize("method", [gram.Plain, gram.Quarters])
def test_a_gpus_slices_lose_no_row(monkeypatch, method):
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    check(method, 10_001, 3, 2, 2, q=2)
