"""Fits on local blocks. The tables are small, and so are the blocks."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jbrnn
from jbrnn import Status, kernels, likelihoods
from jbrnn.brnn import arguments
from jbrnn.inference import local_blocks
from jbrnn.latent import Inducing, Local
from jbrnn.runtime import device
from tests.cases import rmse

KEY = jax.random.key(0)
SMALL = Local(block=64, inducing=16, steps=60, batch=2, sample=32)


def waves(x):
    return 3 + np.sin(6 * x[:, 0]) * np.cos(5 * x[:, 1])


def table(seed, rows):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 2))
    return x, waves(x) + 0.1 * rng.standard_normal(rows)


X, Y = table(0, 1000)
NEW, NEW_Y = table(1, 500)


@functools.cache
def fitted():
    """The waves are too short for the sample of 32 rows to show them."""
    return jbrnn.fit(KEY, X, Y, kernel=kernels.Matern52(), form=SMALL)


def test_blocks_find_the_detail_that_a_sample_misses_and_their_intervals_hold():
    model = fitted()
    predicted = jbrnn.predictive(model, NEW)
    assert (model.status, model.epochs) == (Status.CONVERGED, 60)
    assert rmse(predicted.mean, waves(NEW)) < 0.15  # The waves' own deviation is 0.5.
    assert np.sqrt(model.variances["noise"]) == pytest.approx(0.1, rel=0.25)
    assert 0.91 < np.mean(abs(NEW_Y - predicted.mean) < 1.96 * predicted.std) < 0.99
    assert "16 inducing rows and 16 local blocks of 63, an approximation" in jbrnn.summary(model)


def test_a_file_keeps_the_model_and_grows_as_the_rows_do():
    jbrnn.save(file := io.BytesIO(), fitted())
    assert len(file.getvalue()) < 200_000  # One matrix between the rows would take 8,000,000.
    loaded = jbrnn.load(io.BytesIO(file.getvalue()))
    for model_of_file, model in zip(*map(jax.tree.leaves, (loaded, fitted())), strict=True):
        np.testing.assert_allclose(model_of_file, model, 1e-12, 1e-12)


def test_draws_have_the_posteriors_mean_and_about_its_deviation():
    draws = jbrnn.draw(KEY, fitted(), NEW[:20], count=200)
    f = jbrnn.predictive(fitted(), NEW[:20], noise=False)
    assert np.all(abs(draws.mean(axis=0) - f.mean) < 0.35 * f.std)
    assert np.median(draws.std(axis=0) / f.std) == pytest.approx(1, abs=0.15)


def test_more_rows_are_taken_in_within_a_capacity():
    far = np.array([[5.0, 5]])
    roomy = jbrnn.condition(fitted(), np.tile(far, (4, 1)), np.full(4, 7.0), capacity=24)
    assert roomy.room == 20
    assert roomy.latent.training_x.shape == (1024, 2)
    predicted = jbrnn.predictive(roomy, np.r_[far, NEW[1:]])
    assert predicted.mean[0] == pytest.approx(7, abs=0.1)
    assert rmse(predicted.mean[1:], waves(NEW[1:])) < 0.15


def test_rows_split_over_devices_give_the_same_model():
    form = SMALL.replace(steps=4, batch=3)
    settings = {"kernel": kernels.Matern52(), "form": form}
    whole = jbrnn.fit(KEY, X[:250], Y[:250], **settings)
    split = jbrnn.distributed.fit(KEY, X[:250], Y[:250], devices=jax.devices("cpu")[:2], **settings)
    np.testing.assert_allclose(split.log_evidence, whole.log_evidence, 1e-6)
    np.testing.assert_allclose(*(m.latent.block_weights.of_rows for m in (split, whole)), atol=1e-4)


def test_a_block_is_random_rows_and_then_neighbours_from_the_outside_in():
    points, is_counted = np.arange(500.0)[:, None], np.arange(500) % 5 > 0
    blocks = np.array(
        jax.jit(local_blocks.drawn, static_argnums=(3, 4))(KEY, points, is_counted, 40, 6)
    )
    for block in blocks:
        assert len(set(block)) == 40
        assert is_counted[block].all()
        assert np.ptp(block[:10]) > 200
        assert np.ptp(block[10:]) < 45
        assert np.ptp(block[-10:]) < np.ptp(block[10:20])


def planned(rows, *, outputs=1, **settings):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 2)), rng.normal(size=(rows, outputs))
    return arguments.parse(KEY, x, y, **{"kernel": "auto"} | settings)[0]


@pytest.mark.parametrize(
    ("on_cpu", "rows", "outputs", "is_exact"),
    [
        (True, 15_000, 1, True),
        (True, 15_000, 2, False),
        (True, 36_000, 1, False),
        (False, 36_000, 1, True),
        (False, 50_000, 1, False),
    ],
)
def test_the_mean_is_exact_as_far_as_the_device_makes_it_quick(
    monkeypatch, on_cpu, rows, outputs, is_exact
):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr(device, "memory", lambda: 60 * 10**9)
    parsed = planned(rows, outputs=outputs)
    assert parsed.form.exact == parsed.second.form.exact == is_exact


def test_less_memory_gives_up_the_exact_mean_and_then_the_blocks(monkeypatch):
    monkeypatch.setattr(device, "memory", lambda: 10**9)
    assert not planned(10_000).form.exact
    assert isinstance(planned(100_000).form, Inducing)
    with pytest.raises(ValueError, match=r"The exact mean of 30,000 rows.* needs about"):
        jbrnn.fit(KEY, *table(0, 30_000), kernel="auto", form=Local(exact=True))


@pytest.mark.parametrize(
    "settings", [{"inducing": 300}, {"neurons": 3}, {"validation": (NEW, NEW_Y[:, None])}]
)
def test_inducing_rows_remain_for_those_who_ask_and_where_blocks_cannot_serve(settings):
    parsed = planned(3000, **settings)
    assert isinstance(parsed.form, Inducing)
    assert parsed.second is None


def test_a_users_kernel_gets_blocks_and_only_the_automatic_model_a_second_member():
    parsed = planned(6000, kernel=kernels.Laplace())
    assert isinstance(parsed.form, Local)
    assert parsed.second is None
    assert planned(400).second is None
    assert planned(600).second is not None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": kernels.Linear()}, "Linear terms alone"),
        ({"neurons": 2}, "a network beside"),
        ({"form": Local(block=2)}, "block must be"),
    ],
)
def test_what_blocks_cannot_serve_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        planned(100, **{"form": SMALL} | settings)


def test_a_derivative_through_blocks_raises():
    with pytest.raises((TypeError, ValueError), match="local blocks"):
        jax.grad(lambda y: jbrnn.fit(KEY, X, y, kernel=kernels.Laplace(), form=SMALL).gamma)(
            jnp.asarray(Y)
        )


@pytest.mark.slow
def test_steps_on_blocks_keep_a_period():
    rng = np.random.default_rng(0)
    days = np.sort(rng.uniform(0, 700, 1500))
    y = np.sin(2 * np.pi * days / 7.02) + 0.3 * rng.standard_normal(1500)
    form = SMALL.replace(sample=256, inducing=32)
    model = jbrnn.fit(KEY, days, y, kernel=kernels.Periodic(period=7.015), form=form)
    assert model.kernel["kernel"].period == pytest.approx(7.02, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_counts_and_ordered_classes_are_learned_on_blocks(dtype):
    rng, f = np.random.default_rng(0), np.sin(2 * X[:, 0]) + X[:, 1] / 2
    truth = np.sin(2 * NEW[:, 0]) + NEW[:, 1] / 2
    settings = {"kernel": kernels.Matern52(), "form": SMALL.replace(sample=128, exact=True)}
    x, new = X.astype(dtype), NEW.astype(dtype)
    counts = rng.poisson(np.exp(1 + f)).astype(dtype)
    model = jbrnn.fit(KEY, x, counts, likelihood=likelihoods.Poisson(), **settings)
    assert rmse(np.log(jbrnn.predict(model, new)), 1 + truth) < 0.15
    grades = np.digitize(2 * f + rng.standard_normal(len(f)), [-1, 1])
    model = jbrnn.fit(KEY, x, grades, likelihood=likelihoods.Ordinal(), **settings)
    assert rmse(jbrnn.predictive(model, new).probs[:, 0], special.ndtr(-1 - 2 * truth)) < 0.06


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_in_float32_the_jitter_is_in_neither_the_training_error_nor_the_calibration():
    """Equal rows need a jitter that is larger than the noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3)).astype("f4")
    x[:1500] = 0
    y = (np.sin(x[:, 0]) + x[:, 1] + 0.1 * rng.standard_normal(2000)).astype("f4")
    model = jbrnn.fit(KEY, x, y, kernel="auto")
    predicted = jbrnn.predictive(model, x)
    assert model.rmse == pytest.approx(rmse(predicted.mean, y), rel=0.05)
    assert predicted.std[0] == pytest.approx(0.1, rel=0.05)
