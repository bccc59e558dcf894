"""Kernel terms on rows that are split over devices, or streamed."""

import functools

import numpy as np
import pytest

import jbrnn
from jbrnn import distributed, kernels
from tests.distributed.shared import KEY, X, Y, devices

BRIEF = {"kernel": kernels.Matern52(), "neurons": 2, "options": jbrnn.Options(epochs=7)}
INDUCING = BRIEF | {"inducing": 10, "standardize": "robust"}


@functools.cache
def alone():
    return jbrnn.fit(KEY, X, Y, **INDUCING)


def assert_same(actual, expected):
    assert actual.log_evidence == pytest.approx(float(expected.log_evidence), abs=1e-5)
    ours, theirs = (jbrnn.predictive(model, X) for model in (actual, expected))
    np.testing.assert_allclose([ours.mean, ours.std], [theirs.mean, theirs.std], atol=1e-6)


def test_inducing_rows_give_one_model_on_devices():
    assert_same(distributed.fit(KEY, X, Y, devices=devices(4), **INDUCING), alone())


def test_inducing_rows_give_one_model_from_a_stream():
    assert_same(distributed.fit(KEY, distributed.Stream(X, Y, batch=20), **INDUCING), alone())


def test_an_exact_fit_on_devices_goes_on_from_its_checkpoint(tmp_path):
    fit = functools.partial(distributed.fit, KEY, X, Y, devices=devices(2), **BRIEF)
    cut = fit(checkpoint=tmp_path / "fit.npz", progress=lambda *_: True)
    assert cut.status == jbrnn.Status.INTERRUPTED
    assert_same(fit(checkpoint=tmp_path / "fit.npz"), jbrnn.fit(KEY, X, Y, **BRIEF))
    with pytest.raises(ValueError, match="differs in its kernel"):
        fit(checkpoint=tmp_path / "fit.npz", kernel=kernels.Gaussian())
