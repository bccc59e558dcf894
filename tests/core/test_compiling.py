import jax
import numpy as np
import pytest

from jbrnn.core import compiling, device

HERE = device.platform(), *jax.__version_info__[:2]


def doubling(tuning):
    return compiling.program(tuning)(lambda x: 2 * x)


def test_options_reach_xla_only_where_they_were_measured_and_no_transform_is_under_way():
    nonsense, one = {"no_such_option": 1}, np.ones(())
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        doubling({HERE: nonsense})(one)
    assert doubling({(HERE[0], 0, 1): nonsense})(one) == 2
    assert jax.jit(lambda: doubling({HERE: nonsense})(one))() == 2
    assert jax.grad(doubling({HERE: nonsense}))(one) == 2
