"""Data and networks that tests share. Tests that share shapes also share compilations."""

import contextlib
import json
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jbrnn
from jbrnn.networks.dense import Dense

ROOT = pathlib.Path(__file__).parent.parent

LINEAR = jbrnn.Network(init=lambda key, x: jnp.zeros(x.shape[1]), apply=lambda w, x: x @ w)


def as_general(dense: Dense):
    """The same network and start, with its structure hidden."""
    return jbrnn.Network(init=lambda key, x: dense.init(key, x[0]), apply=dense.apply)


def truth(x):
    return np.sin(3 * x[:, 0]) + x[:, 1] ** 2


def sample(seed=0, rows=100, inputs=3, noise=0.1, function=truth):
    generator = np.random.default_rng(seed)
    x = generator.uniform(-1, 1, (rows, inputs))
    return x, function(x) + noise * generator.standard_normal(rows)


X, Y = sample()
NEW = sample(seed=99, rows=500)[0]


def fit(x=X, y=Y, seed=0, **settings):
    return jbrnn.fit(jax.random.key(seed), x, y, **{"neurons": 4} | settings)


def rmse(a, b):
    return float(np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2)))


def error(model, x=NEW):
    return rmse(jbrnn.predict(model, x), truth(NEW))


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


@contextlib.contextmanager
def compilations():
    """A list that grows by one for each program compiled."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def python(code):
    """Runs code in a new interpreter, with JAX's default settings."""
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def script(code):
    """Runs code as `python` does, and sooner if it compiles much. JAX is imported first."""
    return python(f"from tests import overheads; overheads.run_script({code!r})")
