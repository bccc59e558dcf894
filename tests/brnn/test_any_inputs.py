"""Networks of images, tokens and pytrees, and Flax NNX modules."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbrnn
from jbrnn.core.row_format import RowFormat
from jbrnn.networks import inputs
from tests.cases import LINEAR, X, Y

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
ROWS = {"image": RNG.normal(size=(30, 2, 2, 1)), "tokens": 2**40 + RNG.integers(0, 5, (30, 3))}
DESIGN = np.c_[ROWS["image"].reshape(30, 4), np.eye(5)[ROWS["tokens"] - 2**40].sum(axis=1)]
TARGETS = DESIGN @ RNG.normal(size=9) + RNG.normal(0, 0.1, 30)


def linear(w, x):
    return x["image"].reshape(-1, 4) @ w[:4] + w[4:][x["tokens"] - 2**40].sum(axis=1)


NETWORK = jbrnn.Network(lambda key, x: jnp.zeros(x["image"].size + 5), linear)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_every_dtype_comes_back_as_it_was_through_float32(place):
    kinds = "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"
    x = {kind: np.array([[np.iinfo(kind).min, 1], [np.iinfo(kind).max, 0]], kind) for kind in kinds}
    x["rest"] = [np.array([True, False]), np.complex64([1 + 2j, 3j]), np.ones((2, 3, 2), "f4")]
    row_format = RowFormat.of(x)
    packed = row_format.packed(jax.tree.map(place, x))
    assert packed.dtype == np.float32
    back = jax.jit(row_format.unpacked)(packed)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), back, x)


def test_laplace_on_a_pytree_is_bayesian_linear_regression_and_is_saved():
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / 0.01 + np.eye(9))
    w = covariance @ DESIGN.T @ TARGETS / 0.01
    model = jbrnn.laplace(linear, w, ROWS, TARGETS, alpha=0.5, beta=50, hold=True)
    file = io.BytesIO()
    jbrnn.save(file, model)
    model = jbrnn.load(io.BytesIO(file.getvalue()), network=NETWORK)
    f = jax.jit(lambda x: jbrnn.predictive(model, x, noise=False))(ROWS)
    np.testing.assert_allclose(f.mean, DESIGN @ w, 1e-9)
    np.testing.assert_allclose(f.std**2, np.diag(DESIGN @ covariance @ DESIGN.T), 1e-6)
    assert "30 rows, 7 inputs" in jbrnn.summary(model)

    def prediction(image):
        return jbrnn.predict(model, ROWS | {"image": image})[0]

    np.testing.assert_allclose(jax.grad(prediction)(ROWS["image"])[0].ravel(), w[:4], 1e-9)
    for x, words in [
        (ROWS["image"], "structure of the training rows"),
        (ROWS | {"image": ROWS["image"][0]}, r"x\['image'\] must have shape \(n, 2, 2, 1\)"),
        (ROWS | {"tokens": ROWS["tokens"] + 0.5}, "must hold values of int64"),
        (ROWS | {"tokens": ROWS["tokens"][:3]}, "same number of rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            jbrnn.predict(model, x)


def test_a_fit_takes_them_under_vmap_and_with_validation():
    def fitted(x, y):
        return jbrnn.predict(jbrnn.fit(KEY, x, y, network=NETWORK, validation=(x, y)), x)

    batch = jax.tree.map(lambda a: np.stack([a, a[::-1]]), (ROWS, TARGETS))
    np.testing.assert_allclose(jax.vmap(fitted)(*batch), batch[1], atol=0.3)


@pytest.mark.parametrize(
    ("apply", "are_codes"),
    [
        (lambda w, x: w[x].sum(axis=1), True),
        (lambda w, x: jnp.take(w, x[:, 0].astype(int) + 1), True),
        (lambda w, x: jax.nn.one_hot(x, 3).sum(axis=1) @ w, True),
        (lambda w, x: jax.vmap(lambda row: w[row[0]])(x), True),
        (lambda w, x: x.astype(float)[:, jnp.array([2, 0, 1])] @ w, False),
        (LINEAR.apply, False),
    ],
)
def test_integers_stay_integers_unless_the_network_only_computes_with_them(apply, are_codes):
    network = jbrnn.Network(lambda key, x: jnp.zeros(3), apply)
    _, row_format = inputs.as_they_are(network, RNG.integers(0, 3, (9, 3)), 9)
    assert (row_format is not None) == are_codes


def test_images_cannot_stand_beside_columns():
    with pytest.raises(ValueError, match="x must be a table"):
        jbrnn.fit(KEY, ROWS, TARGETS, network=NETWORK, kernel=jbrnn.kernels.Linear())


class Module(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(3, 4, rngs=rngs, param_dtype=float)
        self.norm = nnx.BatchNorm(4, rngs=rngs, param_dtype=float)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(4, 1, rngs=rngs, param_dtype=float)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.norm(self.first(x)))))


@jax.numpy_dtype_promotion("standard")
def test_a_module_is_evaluated_with_its_statistics_and_left_as_it_is():
    module = Module(nnx.Rngs(0))
    module.norm.mean[...] = np.float32([0.03, -0.02, 0.05, 0.01])  # Flax keeps these in float32.
    module.norm.var[...] = np.float32([0.9, 1.1, 1.2, 0.8])
    model = jbrnn.laplace(module, None, X, Y, subset="last")
    assert not module.dropout.deterministic
    module.eval()
    np.testing.assert_allclose(jbrnn.predict(model, X), module(X)[:, 0], 1e-6, 1e-7)
    assert model.size == 5

    fitted = jbrnn.fit(KEY, X, Y, network=module)
    assert fitted.rmse < 0.15
    file = io.BytesIO()
    jbrnn.save(file, fitted)
    loaded = jbrnn.load(io.BytesIO(file.getvalue()), network=module)
    np.testing.assert_array_equal(jbrnn.predict(loaded, X), jbrnn.predict(fitted, X))
