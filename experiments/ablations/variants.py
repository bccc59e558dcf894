"""Two ways to compare variants of a fit: on held-out rows, and by the time of an epoch."""

import argparse
import pathlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import jbrnn
from experiments import harness, plots, results, scores, timing

Fit: TypeAlias = Callable[..., jbrnn.Model]  # Called as `jbrnn.fit` is, with `neurons`.

# Few inputs with little noise and with more, many inputs with much noise, and wide data.
NEURONS = {"yacht": 8, "concrete": 8, "year-subsets": 4, "wheat": 4}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "sets", NEURONS)


def unfitted(key: jax.Array, x: Any, y: Any, **settings: Any) -> jbrnn.Model:
    """Where a fit starts. Change it, and pass it to `fit` as `start`."""
    return jbrnn.brnn.finish(jbrnn.brnn.init(key, x, y, **settings))


def as_network(neurons: int) -> jbrnn.Network:
    """The built-in network and its start, with its structure hidden."""

    def init(key: jax.Array, row: jax.Array) -> jbrnn.Layers:
        x = jnp.vstack([0 * row, 0 * row + 1])
        return jbrnn.brnn.init(key, x, x[:, 0], neurons=neurons).params

    return jbrnn.Network(init, apply)


def apply(params: jbrnn.Layers, x: jax.Array) -> jax.Array:
    (first, second), (hidden, output) = params
    return jnp.tanh(x @ first + hidden[None]) @ second + output[None]


def held_out(
    run: harness.Run, name: str, variants: dict[str, Fit], title: str = "Held out"
) -> None:
    """Ten splits. All variants have the same keys, and each is compared with the first."""
    parts, first = list(run.table(name).parts())[:10], None
    neurons = run.size(NEURONS.get(name, 4), 4)
    for variant, fit in variants.items():
        found = []
        for index, (x, y, new, truth) in enumerate(parts):
            p = jbrnn.predictive(model := fit(run.key(index), x, y, neurons=neurons), new)
            error, density = scores.rmse(truth, np.asarray(p.mean)), p.log_prob(truth).mean()
            found.append((error, density, model.gamma, model.epochs))
        errors, densities, gammas, epochs = np.array(found, float).T
        first = errors if first is None else first
        row = {
            "Set": name,
            "Variant": variant,
            "RMSE": errors.mean(),
            "Against the first, %": 100 * (errors.mean() / first.mean() - 1),
            "Its standard error": 100 * scipy.stats.sem(errors - first) / first.mean(),
            "Log-likelihood": densities.mean(),
            "Gamma": gammas.mean(),
            "Epochs": np.median(epochs),
        }
        run.record(title, row | {"By split": errors})


def per_epoch(run: harness.Run, case: str, variants: dict[str, Callable[[], jbrnn.Model]]) -> None:
    """A whole warm fit, divided by its epochs. The evidence shows whether the fits are the same."""
    for variant, fit in variants.items():
        model, _, seconds, _ = timing.warm(fit, 1, run.size(0.5, 0))
        row = {"Case": case, "Variant": variant, "ms an epoch": 1e3 * seconds / int(model.epochs)}
        run.record("Per epoch", row | {"Epochs": model.epochs, "Log evidence": model.log_evidence})


def drawing(name: str) -> Callable[[results.Tables, pathlib.Path], None]:
    def draw(tables: results.Tables, folder: pathlib.Path) -> None:
        if rows := tables.get("Held out"):
            plots.bars(folder / f"{name}.png", rows, panel="Set", bar="Variant", value="RMSE")
        if rows := tables.get("Per epoch"):
            path = folder / f"{name}-times.png"
            plots.bars(path, rows, panel="Case", bar="Variant", value="ms an epoch")

    return draw
