import jax
import numpy as np
import pytest
import threadpoolctl

from jbrnn.networks.dense import Dense
from jbrnn.runtime import blas, device


def threads():
    """By a library that finds SciPy's OpenBLAS in another way."""
    found = [a for a in threadpoolctl.threadpool_info() if "scipy.libs" in a["filepath"]]
    return found[0]["num_threads"] if found else pytest.skip("SciPy has another BLAS.")


@pytest.mark.skipif(not device.on_cpu(), reason="Only a CPU uses OpenBLAS.")
def test_a_narrow_fit_has_one_thread_and_leaves_the_setting_as_it_was():
    blas.run(list, 0)
    with threadpoolctl.threadpool_limits(3):
        assert blas.run(lambda: (blas.run(threads, 10), threads()), 10) == (1, 1)
        assert blas.run(threads, 10_000) == 3
        with pytest.raises(ZeroDivisionError):
            blas.run(lambda: 1 / 0, 10)
        assert threads() == 3


@pytest.mark.parametrize("network", [Dense(()), Dense((4, 3), 2), Dense((5,), output_bias=False)])
def test_a_networks_size_is_that_of_its_parameters(network):
    params = jax.eval_shape(network.init, jax.random.key(0), np.ones(7))
    assert network.size(7) == sum(a.size for a in jax.tree.leaves(params))
