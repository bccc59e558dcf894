"""Where ridge regression beats a plain network, the model is that linear one."""

import functools
import io

import jax
import numpy as np
from sklearn.linear_model import BayesianRidge

import jbrnn

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
COMMON, DIFFERENCE, OTHER, NOISE = RNG.normal(size=(4, 200))
X = np.column_stack([COMMON, COMMON + DIFFERENCE / 1000, OTHER])
HIDDEN = DIFFERENCE + NOISE / 10  # It lies along a direction in which x hardly varies.
CURVED = np.sin(2 * COMMON) + NOISE / 10


@functools.cache
def linear():
    return jbrnn.fit(KEY, X, HIDDEN)


def reloaded(model):
    file = io.BytesIO()
    jbrnn.save(file, model)
    return jbrnn.load(io.BytesIO(file.getvalue()))


def assert_same_predictions(a, b):
    first, second = (jbrnn.predictive(model, X[:9]) for model in (a, b))
    np.testing.assert_allclose(first.mean, second.mean, atol=1e-7)
    np.testing.assert_allclose(first.std, second.std, 1e-6)


def test_the_model_is_bayesian_ridge_regression_and_says_so():
    model = linear()
    peer = BayesianRidge(lambda_init=1e-6, lambda_2=0)  # From its own start it misses the signal.
    mean, std = peer.fit(X, HIDDEN).predict(X[:9], return_std=True)
    predicted = jbrnn.predictive(model, X[:9])
    np.testing.assert_allclose(predicted.mean, mean, atol=2e-3)
    np.testing.assert_allclose(predicted.std, std, 0.02)
    assert model.neurons == ()
    assert [weights.shape for weights in model.params.weights] == [(3, 1)]
    np.testing.assert_allclose(jbrnn.effects(model).mean[:2], [-1000, 1000], 0.03)
    for text in jbrnn.summary(model), jbrnn.summary(reloaded(model)):
        assert text.startswith("Ridge regression")
        assert "tanh neurons missed" in text


def test_it_goes_on_as_a_linear_model():
    again = jbrnn.fit(KEY, X, HIDDEN, start=linear())
    assert again.neurons == ()
    assert again.rmse < 0.11


def test_under_a_transform_each_fit_predicts_with_its_winner():
    models = jax.vmap(lambda y: jbrnn.fit(KEY, X, y))(np.stack([HIDDEN, CURVED]))
    assert models.ridge.is_chosen.tolist() == [True, False]
    predicted = jax.vmap(lambda model: jbrnn.predict(model, X))(models)
    np.testing.assert_allclose(predicted[0], jbrnn.predict(linear(), X), atol=1e-7)
    assert np.std(predicted[1] - CURVED) < 0.11
    won, lost = (jax.tree.map(lambda leaf, i=i: leaf[i], models) for i in (0, 1))
    assert_same_predictions(reloaded(won), linear())
    assert_same_predictions(*(jbrnn.condition(m, X[:3], OTHER[:3]) for m in (won, linear())))
    assert jax.tree.structure(reloaded(lost)) == jax.tree.structure(lost)
    assert jbrnn.fit(KEY, X, HIDDEN, start=won).neurons == ()
    assert jbrnn.draw_params(KEY, won, count=2).weights[0].shape == (2, 3, 1)


def test_a_traced_winner_goes_on_as_the_linear_model_does_and_has_its_derivative():
    won = jax.jit(lambda y: jbrnn.fit(KEY, X, y))(HIDDEN)

    def predicted(y, start):
        model = jbrnn.fit(KEY, X, y, start=start, options=jbrnn.Options(hold=True))
        return jbrnn.predict(model, X[:1])[0], model

    (ours, model), gradient = jax.jit(jax.value_and_grad(predicted, has_aux=True))(CURVED, won)
    expected, plain = predicted(CURVED, linear())
    np.testing.assert_allclose(ours, expected, 1e-6)
    np.testing.assert_allclose(
        gradient @ (CURVED - HIDDEN), ours - predicted(HIDDEN, linear())[0], 1e-5
    )
    np.testing.assert_allclose(model.log_evidence, plain.log_evidence, 1e-6)
    assert jax.tree.structure(model) == jax.tree.structure(won)
