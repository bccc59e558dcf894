"""A fork after JAX has started leaves the child without its threads."""

import os

import pytest

from tests.cases import python

FORKING = """
import os, signal, warnings
import numpy as np
import jbrnn
from jbrnn.sklearn import XCM, BRNNRegressor
warnings.simplefilter("ignore")
x = np.arange(20.0)[:, None]
calls = [
    lambda: jbrnn.least_squares(lambda p: p - 1, np.zeros(2)),
    lambda: jbrnn.fit(key, x, x[:, 0]),
    lambda: jbrnn.xcm.fit(key, x, 2),
    lambda: jbrnn.baselines.perceptron(x, x[:, 0] > 5),
    lambda: BRNNRegressor().fit(x, x[:, 0]),
    lambda: XCM(2).fit(x),
]

def in_a_child(call):
    if not os.fork():
        signal.alarm(1500)  # A child that hangs must not outlive the tests.
        try:
            call()
            print("ran", flush=True)
        except ValueError as error:
            print("spawn" * ("spawn" in str(error)), flush=True)
        os._exit(0)
    os.wait()

in_a_child(calls[0])
import jax
key = jax.random.key(0)
for call in calls:
    in_a_child(call)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
def test_a_forked_child_fits_only_if_its_parent_had_not_used_jax():
    assert python(FORKING).stdout.split() == ["ran", *["spawn"] * 6]
