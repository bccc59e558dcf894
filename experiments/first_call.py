"""What a user waits for: first calls in new processes with empty caches, and the warm calls after.

A clock starts once JAX has found its device, and so counts the import of jbrnn's own modules.
`--beside` names another checkout, such as the last release's, whose runs take turns with these.
"""

import argparse
import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

from experiments import harness

_ROOT = pathlib.Path(__file__).parent.parent
_SCRIPT = """
import time
import jax, numpy as np
{imports}
rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, ({rows}, {inputs}))
y = np.sin(3 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2 + rng.normal(0, 0.15, len(x))
key = jax.block_until_ready(jax.random.key(0))
times = []
while len(times) < 2 or sum(times[1:]) < {seconds}:
    began = time.perf_counter()
    jax.block_until_ready({call})
    times.append(time.perf_counter() - began)
print(times[0], np.median(times[1:]))
"""
_LIBRARY = "import jbrnn"
_ESTIMATOR = "from jbrnn.sklearn import BRNNRegressor"
_PEER = "from catboost import CatBoostRegressor as Regressor"
# Each case's rows, inputs, imports and call.
CASES = {
    "network": (1000, 8, _LIBRARY, "jbrnn.fit(key, x, y)"),
    "process": (400, 3, _LIBRARY, "jbrnn.fit(key, x, y, kernel=jbrnn.kernels.Matern52())"),
    "automatic-400": (400, 8, _LIBRARY, "jbrnn.fit(key, x, y, kernel='auto')"),
    "automatic": (1000, 8, _LIBRARY, "jbrnn.fit(key, x, y, kernel='auto')"),
    "estimator": (1000, 8, _ESTIMATOR, "BRNNRegressor().fit(x, y)"),
    "catboost": (1000, 8, _PEER, "Regressor(verbose=0, allow_writing_files=False).fit(x, y)"),
}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", CASES)
    parser.add_argument("--beside", help="the folder of another checkout")
    parser.add_argument("--repeats", type=harness.within(1, 20), default=3)


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        rows, inputs, imports, call = CASES[name]
        if imports == _PEER and not importlib.util.find_spec("catboost"):
            continue
        rows = run.size(rows, 30)
        script = _SCRIPT.format(
            imports=imports, rows=rows, inputs=inputs, call=call, seconds=run.size(0.5, 0)
        )
        checkouts = [_ROOT]
        if run.flags.beside and imports != _PEER:
            checkouts.append(pathlib.Path(run.flags.beside).resolve())
        repeats = range(run.size(run.flags.repeats, 1))
        times = [[_first_and_warm(script, checkout) for checkout in checkouts] for _ in repeats]
        ours, *others = np.median(times, axis=0)
        row = {"Case": name, "Rows": rows, "First call, s": ours[0], "Warm, s": ours[1]}
        for first, warm in others:
            row |= {"Beside: first, s": first, "Beside: warm, s": warm, "Ratio": ours[0] / first}
        run.record("First calls", row)


def _first_and_warm(script: str, checkout: pathlib.Path) -> list[float]:
    """Runs the script on this checkout's package, and returns the seconds that it prints."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": cache}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-c", script]
        printed = subprocess.check_output(command, cwd=checkout, env=environment)
    return [float(seconds) for seconds in printed.split()]
