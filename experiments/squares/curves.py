"""10,000 curve fits at once: a peak's height, place and width, and a baseline, from 64 points.

SciPy fits the first 500 in a loop, with the Jacobian written out, and its time is scaled up. A fit
counts as solved if its cost is within a millionth of the least that any method found.
"""

import functools

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import scipy.optimize

import jbrnn
from experiments import harness, timing

X, START = np.linspace(-4, 4, 64), np.array([1.0, 0, 1, 0])


def residuals(p, y, xp=jnp):
    return p[0] * xp.exp(-(((X - p[1]) / p[2]) ** 2) / 2) + p[3] - y


def jacobian(p: np.ndarray, _: np.ndarray) -> np.ndarray:
    peak = np.exp(-((z := (X - p[1]) / p[2]) ** 2) / 2)
    return np.c_[peak, p[0] * peak * z / p[2], p[0] * peak * z**2 / p[2], np.ones_like(z)]


def spectra(seed: int, count: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    truth = generator.uniform([1, -1, 0.5, -0.5], [3, 1, 1.5, 0.5], (count, 4))
    return residuals(truth.T[:, :, None], generator.normal(0, 0.1, (count, len(X))), np)


def by_jbrnn(y: jax.Array) -> tuple[jax.Array, jax.Array]:
    found = jbrnn.least_squares(residuals, START, args=(y,))
    return found.params, found.stderr


def by_optimistix(solver: lineax.AbstractLinearSolver, y: jax.Array) -> tuple[jax.Array]:
    method = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8, linear_solver=solver)
    return (optimistix.least_squares(residuals, method, jnp.array(START), y, throw=False).value,)


def by_scipy(ys: np.ndarray) -> tuple[np.ndarray]:
    function = functools.partial(residuals, xp=np)
    fits = (
        scipy.optimize.least_squares(function, START, jacobian, method="lm", args=(y,)) for y in ys
    )
    return (np.array([fit.x for fit in fits]),)


BATCHED = {
    "jbrnn": by_jbrnn,
    "optimistix, Cholesky": functools.partial(by_optimistix, lineax.Normal(lineax.Cholesky())),
    "optimistix, QR": functools.partial(by_optimistix, lineax.QR()),
}


def measure(run: harness.Run) -> None:
    ys = spectra(run.flags.seed, count := run.size(10_000, 8))
    timed = {"SciPy": timing.warm(functools.partial(by_scipy, ys[:500]), 1)}
    for name, method in run.some(BATCHED.items()):
        call = functools.partial(jax.jit(jax.vmap(method)), jax.device_put(ys))
        timed[name] = timing.warm(call, run.size(3, 1))
    costs = {}
    for name, ((params, *_), *_) in timed.items():
        own = np.sum(residuals(np.asarray(params).T[:, :, None], ys[: len(params)], np) ** 2, 1)
        costs[name] = np.pad(own, (0, count - len(own)), constant_values=np.nan)
    least = np.fmin.reduce(list(costs.values()))
    seconds = {name: own.seconds * count / len(own.result[0]) for name, own in timed.items()}
    for name, own in timed.items():
        solved = np.sum(costs[name] <= (1 + 1e-6) * least) / len(own.result[0])
        row = {
            "Method": name,
            "Seconds": seconds[name],
            "SciPy / this": seconds["SciPy"] / seconds[name],
        }
        compiling = own.compiling if name in BATCHED else None
        run.record("Curves", row | {"Solved, %": 100 * solved, "Compile, s": compiling})
