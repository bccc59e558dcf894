"""The manual's Kalman filter gives the dense form's models, in all that a model can do."""

import io

import jax
import numpy as np
import pytest

import jbrnn
from jbrnn import kernels, latent
from jbrnn.likelihoods import Poisson
from tests.markov import Markov

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
TIMES = RNG.uniform(0, 6, 40)
SIGNAL = np.sin(2 * TIMES) + RNG.normal(0, 0.3, 40)
NEW = np.array([0.5, 3.1, 7.0])
ROUGH = kernels.Laplace()


def both(y, **settings):
    return [jbrnn.fit(KEY, TIMES, y, kernel=ROUGH, form=f, **settings) for f in (Markov(), None)]


def assert_alike(read, models):
    ours, dense = (jax.tree.leaves(read(model)) for model in models)
    for pair in zip(ours, dense, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-7)


def fitted(model):
    return model.log_evidence, model.gamma, model.variances, jbrnn.predictive(model, NEW)


def test_its_fit_and_all_that_follows_are_the_dense_forms():
    models = both(SIGNAL, weights=np.arange(40.0) % 3)
    assert_alike(fitted, models)
    assert_alike(lambda model: model.variance_errors, models)
    assert_alike(lambda model: jbrnn.draw(KEY, model, NEW, count=2), models)
    assert_alike(lambda model: fitted(jbrnn.condition(model, [3.0], [1.0])), models)
    assert "factorized by Filter" in jbrnn.summary(models[0])
    file = io.BytesIO()
    jbrnn.save(file, models[0])
    assert_alike(fitted, [jbrnn.load(io.BytesIO(file.getvalue())), models[1]])


def test_it_takes_more_rows_in_float32():
    with jax.enable_x64(False):
        more = [
            jbrnn.condition(model, [3.0, 5.0], [1.0, 2.0])
            for model in both(np.sin(TIMES) + SIGNAL / 10)
        ]
        np.testing.assert_allclose(*(jbrnn.predict(model, NEW) for model in more), atol=2e-2)


def test_it_serves_another_likelihood_beside_a_network():
    counts = np.random.default_rng(1).poisson(np.exp(1 + SIGNAL))
    options = jbrnn.Options(epochs=10)
    assert_alike(fitted, both(counts, likelihood=Poisson(), neurons=2, options=options))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": Markov()}, "Pass a kernel"),
        ({"form": Markov, "kernel": ROUGH}, "form must be a Latent"),
        ({"form": Markov(), "kernel": ROUGH, "inducing": 5}, "Leave out inducing"),
        ({"form": latent.Traits(), "kernel": ROUGH}, "Leave out form"),
        ({"form": Markov(), "kernel": kernels.Matern52()}, "one Laplace kernel"),
    ],
)
def test_what_it_cannot_serve_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        jbrnn.fit(KEY, TIMES, SIGNAL, **settings)
