"""NIST's 27 problems from both of their starts: the digits that agree with the certified values.

SciPy gets JAX's exact Jacobian. Further starts, drawn about NIST's, show how often each method
finds the minimum from a point that no default was chosen for.
"""

import argparse
import functools

import jax
import lineax
import numpy as np
import optimistix
import scipy.optimize

import jbrnn
from experiments import harness
from experiments.squares import certified


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "problems", certified.MODELS)


def by_jbrnn(problem: certified.Problem, start: np.ndarray, **settings) -> tuple:
    found = jbrnn.least_squares(problem.residuals, start, problem.args, **settings)
    return found.params, found.stderr


def by_scipy(problem: certified.Problem, start: np.ndarray, **settings) -> tuple:
    function, jacobian = _compiled(problem.residuals)
    with np.errstate(all="ignore"):
        found = scipy.optimize.least_squares(
            function, start, jacobian, args=problem.args, **settings
        )
        variance = 2 * found.cost / (len(found.fun) - len(start))
        return found.x, np.linalg.norm(np.linalg.pinv(found.jac, 0), axis=1) * variance**0.5


def by_optimistix(problem: certified.Problem, start: np.ndarray) -> tuple:
    return _optimistix(problem.residuals, start, problem.args), np.nan


METHODS = {
    "jbrnn": by_jbrnn,
    "SciPy": by_scipy,
    "optimistix, tolerances of 1e-12": by_optimistix,
    "SciPy, tolerances of 1e-15": functools.partial(
        by_scipy, ftol=1e-15, xtol=1e-15, gtol=1e-15, max_nfev=10_000
    ),
    "jbrnn, no acceleration": functools.partial(by_jbrnn, acceleration=False),
    "jbrnn, primal": functools.partial(by_jbrnn, solver="primal"),
}


def measure(run: harness.Run) -> None:
    problems = (
        [certified.stand_in()] if run.quick else [*map(certified.problem, run.flags.problems)]
    )
    for name, method in run.some(METHODS.items(), 2):
        generator, given, drawn = np.random.default_rng(run.flags.seed), [], []
        for problem in problems:
            for start in problem.starts:
                found = method(problem, start)
                given.append([*map(certified.digits, found, (problem.params, problem.stderr))])
                for factors in generator.lognormal(0, 0.1, (5, len(start))):
                    found = method(problem, factors * start)
                    drawn.append(certified.digits(found[0], problem.params) >= 4)
        params, errors = np.transpose(given)
        row = {"Method": name, "Starts": len(params), "6 digits": np.sum(params >= 6)}
        row |= {
            "Fewest digits": params.min(),
            "Standard errors to 3": np.sum(errors >= 3) if method is not by_optimistix else None,
        }
        run.record("NIST", row | {"Drawn starts solved, %": 100 * np.mean(drawn)})
        jax.clear_caches()


@functools.cache
def _compiled(residuals) -> tuple:
    return jax.jit(residuals), jax.jit(jax.jacfwd(residuals))


@functools.partial(jax.jit, static_argnums=0)
def _optimistix(residuals, start: jax.Array, args: tuple) -> jax.Array:
    method = optimistix.LevenbergMarquardt(rtol=1e-12, atol=1e-12, linear_solver=lineax.QR())
    found = optimistix.least_squares(
        lambda b, args: residuals(b, *args), method, start, args, max_steps=10_000, throw=False
    )
    return found.value
