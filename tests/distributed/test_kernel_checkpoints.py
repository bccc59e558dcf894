"""The release's checkpoints of each kernel form go on to the release's results."""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import distributed
from tests.distributed.kernel_checkpoints import FITS, X

SAMPLES = pathlib.Path(__file__).parent / "format1" / "kernels"
PREDICTIONS = json.loads((SAMPLES / "predictions.json").read_text())


@pytest.mark.parametrize("name", FITS)
def test_a_released_checkpoint_goes_on_to_its_result(name, tmp_path):
    y, settings, cut_at = FITS[name]
    path = shutil.copy(SAMPLES / f"{name}.npz", tmp_path)
    heard = []

    def fit(path=path):
        kept = {"checkpoint": path, "devices": 1, "progress": lambda done, _: heard.append(done)}
        return distributed.fit(jax.random.key(0), X, y, **kept, **settings)

    model = fit()
    assert heard[0] >= cut_at
    mean = jbrnn.predictive(model, X[:5]).mean
    expected = PREDICTIONS[name]
    # That release never learned the traits' length, and stopped short of the ordered classes' end.
    if name in ("traits", "ordinal"):
        expected = jbrnn.predictive(fit(tmp_path / "unbroken.npz"), X[:5]).mean
    np.testing.assert_allclose(mean, expected, atol=5e-3)
    np.testing.assert_array_equal(fit().log_evidence, model.log_evidence)  # From this one's file.
