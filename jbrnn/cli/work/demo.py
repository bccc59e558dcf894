"""A first fit on real data: the diabetes study of Efron, Hastie, Johnstone and Tibshirani."""

import functools
import time

import jax
import numpy as np
import typer
from sklearn.datasets import load_diabetes

import jbrnn
from jbrnn.cli.commands.demo import Demo
from jbrnn.runtime import compiling

FOLDS = 5


def demo(args: Demo) -> None:
    typer.echo(_run(args.seed))


def _run(seed: int) -> str:
    """Cross-validates a default fit and least squares on the same folds, and reports on both."""
    x, y = load_diabetes(return_X_y=True, scaled=False)
    folds = np.random.default_rng(seed).permutation(len(y)) % FOLDS
    key, design = compiling.key(seed), np.column_stack([np.ones(len(y)), x])
    network, low, high, linear, average = np.empty((5, len(y)))
    fit = functools.partial(jbrnn.fit, key, x, y, kernel="auto", standardize="robust")
    seconds = []
    for fold in range(FOLDS):
        test = folds == fold
        began = time.perf_counter()
        # Weight 0 leaves a row out without changing the shapes, so all folds share one program.
        model = jax.block_until_ready(fit(weights=~test))
        seconds.append(time.perf_counter() - began)
        p = jbrnn.predictive(model, x)
        network[test], low[test], high[test] = np.array([p.mean, *p.interval(0.95)])[:, test]
        linear[test] = design[test] @ np.linalg.lstsq(design[~test], y[~test])[0]
        average[test] = y[~test].mean()

    methods = {"jbrnn": network, "least squares": linear, "the training mean": average}
    errors = {name: np.sqrt(np.mean((y - predicted) ** 2)) for name, predicted in methods.items()}
    gaps = ((y - network) ** 2 - (y - linear) ** 2) / (errors["jbrnn"] + errors["least squares"])
    coverage = np.mean((low <= y) & (y <= high))
    return "\n".join(
        [
            f"Diabetes: {len(y)} patients, {x.shape[1]} measurements, and the disease's progress "
            "a year later.",
            f"\nHeld-out RMSE over {FOLDS} folds",
            *(f"  {name:<18} {error:.2f}" for name, error in errors.items()),
            f"The difference is {gaps.mean():+.2f}, with a standard error of "
            f"{gaps.std() / np.sqrt(len(y)):.2f}. This table is close to linear,\nso the test is "
            "whether a flexible model avoids overfitting it, with nothing tuned.",
            f"\n95% interval coverage of held-out patients: {coverage:.1%}",
            f"The first fit took {seconds[0]:.1f} s with compiling, and the others "
            f"{1e3 * np.mean(seconds[1:]):.0f} ms each.",
            f"\n{jbrnn.summary(fit(weights=np.full(len(y), True)))}",
        ]
    )
