"""A network of 100,000 parameters on 50,000 rows, by the iterative solver and by Adam.

The rows are a noisy function of 32 inputs. AdamW gets the same network, start and dtype, batches of
1,024 and a cosine schedule. Short trials choose its two best rates and weight decays by the test
error, which flatters it, and each of those then gets the fit's whole time. An error is the RMSE
against the function without its noise.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jbrnn
from experiments import harness, timing

INPUTS = 32


def flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=harness.within(1, 1000), default=50)
    parser.add_argument("--noise", type=float, default=0.1, help="as a share of the function's sd")
    parser.add_argument("--fast", action="store_true", help="mixed precision and acceleration")


def made_up(count: int, noise: float) -> tuple[np.ndarray, ...]:
    """x and y, and test rows without noise: waves and products along random directions."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(count + count // 5, INPUTS))
    a, b, c = np.split(x @ generator.normal(size=(INPUTS, 60)) / INPUTS**0.5, 3, axis=1)
    f = np.sum(np.sin(2 * a) + np.tanh(b) * c, axis=1)
    f = (f - f.mean()) / f.std()
    return x[:count], f[:count] + generator.normal(0, noise, count), x[count:], f[count:]


def apply(params: jbrnn.Layers, x: jax.Array) -> jax.Array:
    for weights, biases in zip(params.weights[:-1], params.biases, strict=False):
        x = jax.nn.gelu(x @ weights + biases)
    return (x @ params.weights[-1] + params.biases[-1])[:, 0]


@jax.jit
def adam(params: jbrnn.Layers, x, y, rate: float, decay: float, steps: int):
    def schedule(step: jax.Array) -> jax.Array:
        return rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2

    def step(index: jax.Array, carry: tuple) -> tuple:
        rows = jax.random.randint(jax.random.key(index), (1024,), 0, len(x))
        slope = jax.grad(lambda p: jnp.mean((apply(p, x[rows]) - y[rows]) ** 2))(carry[0])
        updates, state = optimizer.update(slope, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    optimizer = optax.adamw(schedule, weight_decay=decay)
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]


def measure(run: harness.Run) -> None:
    x, y, new, truth = jax.device_put(made_up(run.size(50_000, 100), run.flags.noise))
    settings = {"neurons": run.size((300, 300), 3), "activation": "gelu", "standardize": False}
    settings["solver"] = "iterative"

    def error(params: jbrnn.Layers) -> float:
        return float(jnp.sqrt(jnp.mean((apply(params, new) - truth) ** 2)))

    options = jbrnn.Options(
        epochs=run.size(run.flags.epochs, 2),
        mixed_precision=run.flags.fast,
        acceleration=run.flags.fast,
    )
    fit = functools.partial(jbrnn.fit, run.key(), x, **settings, options=options)
    compiling = timing.once(fit, y * jnp.nan)[1]  # It is refused, and so runs no epoch.
    model, seconds = timing.once(fit, y)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    row = {"Parameters": sum(a.size for a in jax.tree.leaves(model.params)), "Epochs": model.epochs}
    row |= {"Seconds an epoch": seconds / int(model.epochs), "Peak, GB": peak and peak / 1e9}
    row |= {"Gamma": model.gamma, "Error": error(model.params), "Seconds": seconds}
    p, noisy = (
        jbrnn.predictive(model, new),
        truth + np.random.default_rng(1).normal(0, run.flags.noise, len(truth)),
    )
    covered = np.mean(abs(noisy - p.mean) < 1.96 * p.std)
    row |= {"rmse": model.history.rmse, "gamma": model.history.gamma}
    run.record("jbrnn", row | {"95% intervals cover": covered, "Compile, s": compiling})

    first = jbrnn.brnn.init(run.key(), x, y, **settings).params
    trial = timing.warm(functools.partial(adam, first, x, y, 0.0, 0.0, run.size(2000, 2)), 1)
    steps = run.size(int(2000 * seconds / trial.seconds), 20)

    def by_adam(title: str, steps: int, rate: float, decay: float) -> float:
        params, own = timing.once(adam, first, x, y, rate, decay, steps)
        row = {"Rate": rate, "Weight decay": decay, "Steps": steps, "Error": error(params)}
        run.record(title, row | {"Seconds": own})
        return row["Error"]

    grid = run.some(itertools.product([3e-3, 1e-2], [0.03, 0.1, 0.3, 1.0]))
    for chosen in sorted(grid, key=lambda own: by_adam("Adam's trials", steps // 16, *own))[:2]:
        by_adam("Adam", steps, *chosen)
