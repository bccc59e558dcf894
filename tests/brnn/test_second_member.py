"""The automatic model's second member, and the weight that held-out rows give it."""

import dataclasses
import functools
import io

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import jbrnn
from jbrnn import Status, kernels, likelihoods
from jbrnn.auto import stacking
from jbrnn.latent import Local
from tests.cases import rmse

KEY = jax.random.key(0)
FORM = Local(block=96, inducing=32, steps=25, batch=1, sample=64, exact=True)


def ridge(x):
    """A sharp step along a direction that is no input's."""
    return np.tanh(4 * x.sum(axis=1))


def table(seed, rows):
    """The noise is five times as large where the first input is positive."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 4))
    return x, ridge(x) + np.where(x[:, 0] > 0, 0.1, 0.02) * rng.standard_normal(rows)


X, Y = table(0, 600)
NEW, NEW_Y = table(1, 1000)


def fit(y, progress=lambda *_: None, **settings):
    """All fits are watched, and so share their programs."""
    return jbrnn.fit(KEY, X, y, kernel="auto", form=FORM, progress=progress, **settings)


@functools.cache
def fitted():
    return fit(Y)


def with_weight(model, weight):
    second = dataclasses.replace(model.second, weight=0 * model.second.weight + weight)
    return dataclasses.replace(model, second=second)


def test_the_second_member_learns_a_direction_and_a_noise_that_the_first_cannot():
    model = fitted()
    both, first = (jbrnn.predictive(m, NEW) for m in (model, with_weight(model, 0)))
    assert model.status == Status.CONVERGED
    assert model.second.weight > 0.5
    assert rmse(both.mean, ridge(NEW)) < 0.7 * rmse(first.mean, ridge(NEW))
    is_inside, is_noisy = abs(NEW_Y - both.mean) < 1.96 * both.std, NEW[:, 0] > 0
    assert min(is_inside[is_noisy].mean(), is_inside[~is_noisy].mean()) > 0.88
    assert 0.9 < is_inside.mean() < 0.98
    assert both.std[is_noisy].mean() > 1.4 * both.std[~is_noisy].mean()
    assert f"with {model.second.weight:.0%} of each prediction" in jbrnn.summary(model)


def test_the_mean_is_the_weighted_one_of_both_members():
    first, second, both = (jbrnn.predictive(with_weight(fitted(), w), NEW) for w in (0, 1, 0.3))
    np.testing.assert_allclose(both.mean, 0.7 * first.mean + 0.3 * second.mean)
    np.testing.assert_allclose(both.std**2, 0.7 * first.std**2 + 0.3 * second.std**2)
    np.testing.assert_allclose(jbrnn.predict(with_weight(fitted(), 0.3), NEW), both.mean)


def test_held_out_targets_play_no_part_in_learning_either_kernel():
    is_held_out = np.array(stacking.held_out(np.ones(600)))
    assert is_held_out.sum() == 120
    assert is_held_out.reshape(-1, 5).sum(axis=0).min() > 12  # No pattern in the rows is missed.
    y = Y.copy()
    y[is_held_out] = Y[is_held_out][::-1]  # This leaves y's units as they are.
    model = fit(y)
    for ours, theirs in (model, fitted()), (model.second.model, fitted().second.model):
        for a, b in zip(*map(jax.tree.leaves, (ours.terms, theirs.terms)), strict=True):
            np.testing.assert_allclose(a, b, 1e-4, 1e-5)


def test_where_a_plane_is_the_truth_the_second_member_does_no_harm():
    noise = 0.3 * np.random.default_rng(2).standard_normal(600)
    model = fit(X[:, 0] - X[:, 1] + noise)
    both, first = (jbrnn.predictive(m, NEW).mean for m in (model, with_weight(model, 0)))
    truth = NEW[:, 0] - NEW[:, 1]
    assert np.hypot(rmse(both, truth), 0.3) < 1.005 * np.hypot(rmse(first, truth), 0.3)


def test_progress_counts_on_through_the_second_member_and_can_stop_either():
    heard = []
    fit(Y, lambda epochs, _: heard.append(epochs))
    assert heard == sorted(heard)
    assert heard[-1] == 75
    early, late = (fit(Y, lambda epochs, _, after=after: epochs > after) for after in (0, 25))
    assert (early.status, early.second) == (Status.INTERRUPTED, None)
    assert late.status == Status.INTERRUPTED
    assert late.second.model.epochs < 50
    assert rmse(jbrnn.predictive(late, NEW).mean, ridge(NEW)) < 0.3


def test_a_file_holds_the_rows_once_and_gives_the_same_predictions():
    jbrnn.save(file := io.BytesIO(), fitted())
    names = np.load(io.BytesIO(file.getvalue())).files
    assert [name for name in names if name.endswith("/rows")] == ["process/rows"]
    loaded = jbrnn.predictive(jbrnn.load(io.BytesIO(file.getvalue())), NEW)
    np.testing.assert_allclose(loaded.std, jbrnn.predictive(fitted(), NEW).std, 1e-10)


@pytest.mark.slow
def test_all_that_is_read_off_a_model_takes_in_the_second_member():
    model = fitted()
    mean = jbrnn.predict(model, NEW[:50])
    parts = jbrnn.components(model, NEW[:50])
    assert set(parts) == {"linear", "smooth", "steps", "deep"}
    assert np.ptp(mean - sum(part.mean for part in parts.values())) < 1e-8
    draws = jbrnn.draw(KEY, model, NEW[:50], count=200)
    f = jbrnn.predictive(model, NEW[:50], noise=False)
    assert np.all(abs(draws.mean(axis=0) - mean) < 0.5 * f.std)
    left_out = jbrnn.leave_one_out(model, X, Y)
    assert rmse(left_out.mean, Y) == pytest.approx(rmse(jbrnn.predict(model, NEW), NEW_Y), rel=0.3)
    more = jbrnn.condition(model, NEW[:50], NEW_Y[:50])
    assert rmse(jbrnn.predict(more, NEW[:50]), NEW_Y[:50]) < 0.9 * rmse(mean, NEW_Y[:50])
    held = jbrnn.fit(KEY, X, Y, start=model, form=FORM, options=jbrnn.Options(hold=True))
    np.testing.assert_allclose(jbrnn.predict(held, NEW[:50]), mean, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, FORM], ids=["dense", "local"])
def test_learned_heights_find_the_threshold_that_decides_a_class(form):
    def labels(x, seed):
        chances = special.expit(np.where(x[:, 0] > 0.3, 8, -8) * np.where(x[:, 1] > -0.4, 1, -1))
        return np.random.default_rng(seed).binomial(1, chances)

    settings = {"kernel": "auto", "form": form, "likelihood": likelihoods.Bernoulli()}
    model = jbrnn.fit(KEY, X, labels(X, 0), **settings)
    both, first = (
        metrics.log_loss(labels(NEW, 1), jbrnn.predictive(m, NEW).probs)
        for m in (model, with_weight(model, 0))
    )
    assert both < 0.9 * first


@pytest.mark.slow
def test_piecewise_learns_its_heights_in_an_exact_fit():
    x = X[:150, :1]
    y = (x[:, 0] > 0.2) + 0.05 * np.random.default_rng(0).standard_normal(150)
    model = jbrnn.fit(KEY, x, y, kernel=kernels.Piecewise(pieces=16, learns_heights=True))
    kernel = model.kernel["kernel"]
    knots = model.x_scaling.invert(kernel.knots.T)[:, 0]
    tallest = kernel.factors[0].argmax()
    assert knots[tallest] - 0.05 < 0.2 < knots[tallest + 1] + 0.05
