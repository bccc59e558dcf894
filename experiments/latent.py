"""The first call and a warm one for each form of the latent term, on made-up float32 data.

The Gaussian process on 400 rows comes first, so its first call is that of a new process.
"""

import argparse
import functools

import numpy as np

import jbrnn
from experiments import harness, timing
from jbrnn import kernels, likelihoods

X64 = False


def table(rng: np.random.Generator, rows: int, inputs: int = 8) -> tuple[np.ndarray, np.ndarray]:
    x = rng.uniform(-1, 1, (rows, inputs))
    return x, np.sin(3 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2 + rng.normal(0, 0.15, rows)


def cases(rng: np.random.Generator, scale: int):
    """Yields each case's name, x, y and settings."""
    yield "A Gaussian process", *table(rng, 400, 3), {"kernel": kernels.Matern52()}
    yield "With 8 lengths", *table(rng, 1000 * scale), {"kernel": kernels.Matern52(ard=True)}

    x, y = table(rng, 500 * scale)
    settings = {"kernel": kernels.Matern52(), "likelihood": likelihoods.Bernoulli()}
    yield "Two classes", x, y + rng.normal(0, 0.3, len(y)) > 0.3, settings

    x, y = table(rng, 5000 * scale)
    levels = rng.integers(0, 400 * scale, len(y))
    y += rng.normal(size=400 * scale)[levels]
    settings = {"kernel": kernels.Factor(column=1), "fixed": [0]}
    yield "Repeated rows", np.c_[x[:, 0], levels], y, settings

    x, y = table(rng, 600 * scale)
    both = np.c_[y, x[:, 3] - y + rng.normal(0, 0.3, len(y))]
    terms = {"a": kernels.Linear(columns=[0, 1, 2]), "b": kernels.Linear(columns=[3, 4])}
    yield "Two traits, two terms", x, both, {"kernel": terms}

    x, _ = table(rng, 1000 * scale, 2000)
    both = x @ rng.normal(0, 0.04, (2000, 2)) + rng.normal(size=(len(x), 2))
    yield "Two traits, one term", x, both, {"kernel": kernels.Linear()}

    yield "The automatic model", *table(rng, 1000), {"kernel": "auto"}
    yield "With inducing rows", *table(rng, 10_000 * scale**2), {"kernel": "auto", "inducing": 1536}
    yield "A network alone", *table(rng, 2000 * scale**2), {"neurons": 16}


def measure(run: harness.Run) -> None:
    for name, x, y, settings in run.some(cases(np.random.default_rng(0), run.flags.scale)):
        fit = functools.partial(jbrnn.fit, run.key(), x, y, **settings)
        model, compiling, seconds, _ = timing.warm(fit, run.size(3, 1), run.size(1, 0))
        row = {"Case": name, "Rows": len(x), "First call, s": compiling + seconds}
        fitted = {"Epochs": model.epochs, "Log evidence": model.log_evidence}
        run.record("Forms", row | {"Warm, s": seconds} | fitted)


def flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=harness.within(1, 5), default=1, help="for more rows")
