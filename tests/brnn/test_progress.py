"""Fits that are watched, interrupted and continued."""

import signal

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import Status
from tests.cases import NEW, X, Y, error, fit


@pytest.mark.parametrize("settings", [{}, {"members": 3}], ids=str)
def test_a_watched_fit_is_the_same_fit(settings, capsys):
    plain, watched = fit(**settings), fit(**settings, progress=True)
    assert jax.tree.structure(watched) == jax.tree.structure(plain)
    np.testing.assert_array_equal(watched.epochs, plain.epochs)
    np.testing.assert_allclose(watched.history.log_evidence, plain.history.log_evidence, 1e-6)
    np.testing.assert_allclose(*(jbrnn.predictive(m, NEW).std for m in (watched, plain)), 1e-6)
    out, bar = capsys.readouterr()
    assert not out
    assert f"epoch {plain.epochs.max()} of at most 1000" in bar


@pytest.mark.parametrize("settings", [{}, {"members": 3}], ids=str)
def test_ctrl_c_keeps_the_fit_so_far_and_a_second_one_raises(settings):
    heard = []

    def press(epochs, evidence):
        heard.append((epochs, evidence))
        if epochs >= 3:
            signal.raise_signal(signal.SIGINT)

    model = fit(**settings, progress=press)
    assert np.all(model.status == Status.INTERRUPTED)
    assert np.all(model.epochs == heard[-1][0])
    expected = fit(**settings).history.log_evidence[..., heard[-1][0] - 1].mean()
    np.testing.assert_allclose(heard[-1][1], expected)
    assert "interrupted" in jbrnn.summary(model)
    with pytest.raises(KeyboardInterrupt):
        fit(**settings, progress=lambda *report: (press(*report), press(*report)))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_stopped_fit_can_be_saved_and_continued(tmp_path):
    jbrnn.save(tmp_path / "half.npz", fit(progress=lambda epochs, evidence: epochs >= 3))
    half = jbrnn.load(tmp_path / "half.npz")
    whole = jbrnn.fit(jax.random.key(0), X, Y, start=half)
    assert (half.status, whole.status) == (Status.INTERRUPTED, Status.CONVERGED)
    assert error(whole) < 1.2 * error(fit()) < error(half) / 2


def test_an_interruption_ends_a_selection():
    found = jbrnn.select(jax.random.key(0), X, Y, candidates=[4, 7], progress=lambda *_: True)
    assert found.model.neurons == (4,)
    assert np.isnan(found.scores).tolist() == [False, True]


def test_watched_folds_are_the_same_folds(capsys):
    plain, watched = (
        jbrnn.cross_validate(jax.random.key(0), X, Y, folds=3, neurons=(), progress=shown)
        for shown in (False, True)
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (watched, plain)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6)
    assert "3 folds" in capsys.readouterr().err


def test_progress_needs_the_host():
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda y: fit(y=y, progress=True))(Y)
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda: fit(progress=True))()
    with pytest.raises(ValueError, match="True, False or a function"):
        fit(progress="yes")
