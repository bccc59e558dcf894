"""Backpropagation beside the Bayesian classifier, and beside the same loop in NumPy."""

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
import threadpoolctl

import jbrnn
from experiments import data, harness, timing
from jbrnn import baselines
from jbrnn.likelihoods import Bernoulli

FLOOR = 0.01  # Linear outputs are no probabilities, so they are kept this far inside 0 and 1.


def _backprop(**settings: object) -> tuple[Callable, Callable]:
    def probability(model: baselines.Backprop, x: np.ndarray) -> np.ndarray:
        return np.clip(baselines.predict(model, x)[:, 1], FLOOR, 1 - FLOOR)

    def fit(key: jax.Array, x: np.ndarray, y: np.ndarray) -> baselines.Backprop:
        return baselines.backprop(key, x, np.eye(2)[y], neurons=64, **settings)

    return fit, probability


METHODS = {
    "Gradient descent, 1,000 epochs": _backprop(),
    "Gradient descent, up to 20,000": _backprop(epochs=20_000),
    "Adam, up to 20,000": _backprop(epochs=20_000, optimizer=optax.adam(0.001)),
    "jbrnn.fit": (
        functools.partial(jbrnn.fit, likelihood=Bernoulli()),
        lambda model, x: np.asarray(jbrnn.predictive(model, x).probs[:, 1]),
    ),
}


def clinical(run: harness.Run) -> None:
    """Ten folds. Each fit sees all of the other rows, or 87 drawn from them."""
    table, generator, size = run.table("breast-cancer"), np.random.default_rng(0), run.size(87, 30)
    few = [(generator.choice(train, size, replace=False), test) for train, test in table.splits()]
    for name, splits in run.some([(str(size), few), ("all", table.splits())]):
        for method, (fit, probability) in run.some(METHODS.items()):
            own, fits = np.empty(len(table.y)), []
            for index, (train, test) in enumerate(splits):
                call = functools.partial(fit, run.key(index), table.x[train], table.y[train])
                model, _, seconds, _ = timing.warm(call, repeats=1)
                ones = probability(model, table.x[test])
                own[test] = np.where(table.y[test] == 1, ones, 1 - ones)
                fits.append((model.epochs, model.status == jbrnn.Status.CONVERGED, seconds))
            epochs, converged, seconds = np.array(fits, float).T
            row = {
                "Rows": name,
                "Method": method,
                "Accuracy, %": 100 * np.mean(own > 0.5),
                "Log loss": -np.log(own).mean(),
                "Its standard error": np.log(own).std() / len(own) ** 0.5,
                "Epochs": np.median(epochs),
                "Converged": f"{converged.sum():.0f} of {len(fits)}",
                "Warm fit, ms": 1000 * np.median(seconds),
            }
            run.record("Breast cancer", row)


def numpy_loop(
    start: jbrnn.Layers, x: np.ndarray, y: np.ndarray, rate: float, epochs: int, block: int
) -> tuple[float, int]:
    """The matrix rules, with each epoch's loss and count of rows missed. Gives the last of both."""
    arrays = first, second, first_bias, second_bias = [np.array(a) for a in jax.tree.leaves(start)]
    for _ in range(epochs + 1):
        loss, missed, sums = 0.0, 0, [np.zeros_like(a) for a in arrays]
        for at in range(0, len(x), block):
            inputs = x[at : at + block]
            hidden = 1 / (1 + np.exp(-(inputs @ first + first_bias)))
            errors = hidden @ second + second_bias - y[at : at + block]
            deltas = errors @ second.T * hidden * (1 - hidden)
            terms = inputs.T @ deltas, hidden.T @ errors, deltas.sum(axis=0), errors.sum(axis=0)
            sums = [done + term for done, term in zip(sums, terms, strict=True)]
            loss += float(np.vdot(errors, errors)) / (2 * len(x))
            missed += int((abs(errors) > 0.1).any(axis=1).sum())
        for array, total in zip(arrays, sums, strict=True):
            array -= rate / len(x) * total
    return loss, missed


def speed(run: harness.Run) -> None:
    """16-64-2 on made-up rows, from host arrays. NumPy gets its best block and threads."""
    many = 30 if jax.default_backend() == "cpu" else 1000
    for rows, epochs, numpy_epochs in run.size(
        [(87, 1000, 1000), (100_000, many, 10)], [(87, 5, 5)]
    ):
        table = data.made_up(rows, 16)
        for dtype in run.some(["float32", "float64"]):
            x, y = table.x.astype(dtype), np.eye(2, dtype=dtype)[(table.y > 0).astype(int)]
            fit = functools.partial(
                baselines.backprop, run.key(), x, y, neurons=64, standardize=False
            )
            start = fit(epochs=0).params
            call = functools.partial(fit, start=start, rate=0.05, epochs=epochs)
            (model, compiling, ours, _), theirs = timing.warm(call), []
            for threads in 1, None:
                for block in {min(rows, size) for size in (512, 2048, 8192, rows)}:
                    loop = functools.partial(numpy_loop, start, x, y, 0.05, numpy_epochs, block)
                    with threadpoolctl.threadpool_limits(threads):
                        (loss, _), _, seconds, _ = timing.warm(loop, repeats=1)
                    theirs.append(seconds / (numpy_epochs + 1))
            ours /= int(model.epochs) + 1
            row = {
                "Rows": rows,
                "dtype": dtype,
                "NumPy, ms": 1000 * min(theirs),
                "jbrnn, ms": 1000 * ours,
                "Ratio": min(theirs) / ours,
                "Compile, s": compiling,
                "Loss gap": abs(float(model.history.loss[numpy_epochs]) / loss - 1),
            }
            run.record("An epoch", row)


PARTS = {"clinical": clinical, "speed": speed}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--parts", PARTS)


def measure(run: harness.Run) -> None:
    for name in run.flags.parts:
        PARTS[name](run)


if __name__ == "__main__":
    harness.main("baselines")
