"""Fits a model of each family, with nothing installed but the five dependencies."""

import importlib.util
import io

import jax
import jax.numpy as jnp
import numpy as np

import jbrnn

print("The newest JAX is", jax.__version__)
for extra in "pandas", "sklearn", "threadpoolctl", "tqdm":
    assert not importlib.util.find_spec(extra), f"{extra} is not part of the base install."

key = jax.random.key(0)
x = np.linspace(-2, 2, 60)[:, None]
y = np.sin(2 * x[:, 0]) + np.random.default_rng(0).normal(0, 0.05, 60)

for settings in {"neurons": 4}, {"kernel": jbrnn.kernels.Matern52()}:
    file = io.BytesIO()
    jbrnn.save(file, jbrnn.fit(key, x, y, **settings))
    file.seek(0)
    lower, upper = jbrnn.predictive(jbrnn.load(file), x).interval(0.95)
    assert np.mean((lower < y) & (y < upper)) > 0.85
    assert np.mean(upper - lower) < 0.5

rate = jbrnn.least_squares(lambda k: jnp.exp(k * x) - np.exp(0.7 * x), 0.1).params
assert abs(rate - 0.7) < 1e-4

clusters = jbrnn.xcm.fit(key, x, 2, options=jbrnn.xcm.Options.quick())
assert clusters.sizes.tolist() == [30, 30]
