"""Priors by input, groups of inputs, and networks from other libraries, through whole fits."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn.likelihoods import Categorical
from tests.cases import NEW, X, Y, error, fit, rmse, sample, truth


def test_a_prior_by_input_finds_the_relevant_inputs():
    x, y = sample(rows=200, inputs=12)
    x[:, 5] = 1
    new, model = sample(9, 500, 12)[0], fit(x, y, prior="input")
    assert model.alpha["layer1"].shape == (12,)
    assert model.relevance[:2].min() > 10 * model.relevance[2:].max()
    assert model.relevance[5] == 0
    # The true slopes are 3 cos(3 a) and 2 b.
    slopes = np.sqrt(np.mean([9 * np.cos(3 * x[:, 0]) ** 2, 4 * x[:, 1] ** 2], axis=1))
    np.testing.assert_allclose(model.relevance[:2], slopes * x.std(0)[:2] / y.std(), rtol=0.2)
    assert rmse(jbrnn.predict(model, new), truth(new)) < 0.12
    assert "relevance        column 0" in jbrnn.summary(model)


def test_each_group_has_its_own_units_and_an_irrelevant_one_is_switched_off():
    def table(x, seed):
        z = np.random.default_rng(seed).normal(5e4, 1e3, (len(x), 5))
        return pd.DataFrame(np.column_stack([z, x]), columns=list("vwxyzabc"))

    groups, neurons = {"real": list("abc"), "idle": slice(5)}, {"real": 4, "idle": 2}
    errors = []
    for seed in range(7):
        x, y = sample(seed)
        model = fit(table(x, 20 + seed), y, seed, groups=groups, neurons=neurons)
        one, other = (jbrnn.predict(model, table(NEW, seed)) for seed in (10, 11))
        errors.append((rmse(one, truth(NEW)), rmse(one, other)))
    assert (np.median(errors, axis=0) < [0.09, 0.005]).all()
    assert set(model.alpha) == {"real/layer1", "real/other", "idle/layer1", "idle/other", "other"}
    assert model.neurons == {"real": (4,), "idle": (2,)}
    np.testing.assert_allclose(rmse(jbrnn.predict(model, table(x, 20 + seed)), y), model.rmse)


class Small(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(5, param_dtype=x.dtype)(x))
        return nn.Dense(3, param_dtype=x.dtype)(hidden)


def test_a_flax_model_classifies_with_a_prior_by_input():
    edges, module = [0, 0.8], Small()
    network = jbrnn.Network(module.init, module.apply)
    settings = {"neurons": None, "likelihood": Categorical(3), "prior": "input"}
    model = fit(y=np.digitize(Y, edges), network=network, **settings)
    shapes = {name: alpha.shape for name, alpha in model.alpha.items()}
    assert shapes == {"params/Dense_0/kernel": (3,), "params/Dense_1/kernel": (), "other": ()}
    assert np.mean(jbrnn.predict(model, NEW) == np.digitize(truth(NEW), edges)) > 0.75
    assert model.relevance.argmin() == 2


def test_an_equinox_model_fits_with_a_pytree_of_labels():
    def build(key):
        return eqx.partition(eqx.nn.MLP(3, "scalar", 6, 1, jnp.tanh, key=key), eqx.is_array)

    arrays, rest = build(jax.random.key(0))
    network = jbrnn.Network(
        init=lambda key, x: build(key)[0],
        apply=lambda params, x: jax.vmap(eqx.combine(params, rest))(x),
    )
    labels = jax.tree.map(lambda a: "weights" if a.ndim == 2 else "biases", arrays)
    model = fit(neurons=None, network=network, prior=labels)
    assert set(model.alpha) == {"weights", "biases"}
    assert error(model) < 0.12
    outputs = eqx.combine(model.params, rest)(model.x_scaling.apply(X[0]))
    np.testing.assert_allclose(model.y_scaling.invert(outputs), jbrnn.predict(model, X[:1])[0])


FIXED = jbrnn.Network(lambda key, x: jnp.zeros(3), lambda w, x: x @ w)
BAD = {
    r"activation must be one of 'tanh'": {"activation": "tansig"},
    r"neurons must be a Python integer.*not 0": {"neurons": (4, 0)},
    r"Columns \[2\] of x are in no group": {"groups": {"a": [0], "b": [1]}},
    r"Group 'a' has 3, which is not": {"groups": {"a": [0, 1, 2, 3]}},
    r"Group 'b' has no columns": {"groups": {"a": range(3), "b": []}},
    r"groups must map names": {"groups": [[0], [1, 2]]},
    r"neurons must name the groups": {"groups": {"a": range(3)}, "neurons": {"b": 2}},
    r"needs `groups`": {"prior": "group"},
    r"prior must have the parameters' structure.*Layers": {"prior": {"weights": "a"}},
    r"must hold the groups' names": {"prior": jbrnn.Layers(1, 2)},
    r"x\.shape\[1\]": {"neurons": None, "network": FIXED, "prior": "input"},
    r"must give 3 outputs": {"neurons": None, "network": FIXED, "y": X},
    r"members can be at most 1,000": {"members": 10**6},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_models_are_refused(message):
    with pytest.raises(ValueError, match=message):
        fit(**BAD[message])
