"""The time of whole jobs in float64: cross-validation, ensembles and derivatives."""

import time
from collections.abc import Callable

import jax
import numpy as np

import jbrnn
from experiments import data, report


def timed(name: str, job: Callable[[], object]) -> None:
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(job())
        seconds.append(time.perf_counter() - began)
    report.row(name, f"{min(seconds[1:]):.3g}", f"{seconds[0] - np.median(seconds[1:]):.0f}")


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    key, wheat, (x, y, _) = jax.random.key(0), data.wheat(), data.uci("concrete")

    def prediction(y: jax.Array) -> jax.Array:
        return jbrnn.predict(jbrnn.fit(key, x, y, neurons=16), x[:1])[0]

    report.header("Job", "Warm, s", "Compile, s")
    timed("wheat: ten folds", lambda: jbrnn.cross_validate(key, *wheat[:2], folds=wheat.folds()))
    timed("concrete, 16 neurons: one fit", lambda: jbrnn.fit(key, x, y, neurons=16))
    timed("the same: 8 members", lambda: jbrnn.fit(key, x, y, neurons=16, members=8))
    gradient = jax.jit(jax.grad(prediction))
    timed("the same: one fit and its gradient", lambda: gradient(y))
    print(f"\n{report.hardware()}")


if __name__ == "__main__":
    main()
