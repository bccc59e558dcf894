"""Differential equations, solved by networks that have the boundary conditions built in.

Poisson's equation on the unit square has the solution sin(pi x) sin(pi y). Burgers' equation, with
viscosity 0.01 / pi on [-1, 1] and up to t = 1, starts from -sin(pi x) and forms a shock at x = 0.
An error is the relative L2 error on an even grid, against the exact solution.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

import jbrnn
from experiments import harness, timing

VISCOSITY = 0.01 / np.pi


def layers(key: jax.Array, sizes: tuple[int, ...]) -> list[tuple[jax.Array, jax.Array]]:
    pairs = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
    draws = (jax.random.normal(key, (a + 1, b)) / a**0.5 for key, (a, b) in pairs)
    return [(each[:-1], each[-1] / 2) for each in draws]


def network(params: list, *inputs: jax.Array) -> jax.Array:
    values = jnp.stack(inputs)
    for weights, biases in params[:-1]:
        values = jnp.tanh(values @ weights + biases)
    return (values @ params[-1][0] + params[-1][1])[0]


def derivatives(function: Callable, at: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The value, and the first two derivatives."""
    one = jnp.ones_like(at)
    (value, first), (_, second) = jax.jvp(lambda a: jax.jvp(function, [a], [one]), [at], [one])
    return value, first, second


def potential(params: list, x: jax.Array, y: jax.Array) -> jax.Array:
    return 16 * x * (1 - x) * y * (1 - y) * network(params, 2 * x - 1, 2 * y - 1)


def poisson(params: list, point: jax.Array) -> jax.Array:
    x, y = point
    along_x = derivatives(lambda x: potential(params, x, y), x)[2]
    along_y = derivatives(lambda y: potential(params, x, y), y)[2]
    return along_x + along_y + 2 * jnp.pi**2 * jnp.sin(jnp.pi * x) * jnp.sin(jnp.pi * y)


def velocity(params: list, x: jax.Array, t: jax.Array) -> jax.Array:
    return -jnp.sin(jnp.pi * x) + t * (1 - x**2) * network(params, x, 2 * t - 1)


def burgers(params: list, point: jax.Array) -> jax.Array:
    x, t = point
    u, slope, bend = derivatives(lambda x: velocity(params, x, t), x)
    return derivatives(lambda t: velocity(params, x, t), t)[1] + u * slope - VISCOSITY * bend


def cole_hopf(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Burgers' exact solution, by the trapezoidal rule."""
    z = np.linspace(-16, 16, 801)
    origin = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t)[:, None] * z)
    logs = -np.cos(origin) / (2 * np.pi * VISCOSITY) - z**2
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))
    return -np.sum(weights * np.sin(origin), axis=1) / weights.sum(axis=1)


def near_the_shock(points: np.ndarray) -> np.ndarray:
    """From the unit square, with half of the points within 0.1 of the shock."""
    return np.c_[np.sinh(4.5 * (2 * points[:, 0] - 1)) / np.sinh(4.5), points[:, 1]]


class Equation(NamedTuple):
    residual: Callable
    solution: Callable
    exact: Callable
    sizes: tuple[int, ...]
    points: int
    placed: Callable[[np.ndarray], np.ndarray]
    steps: tuple[int, ...]


EQUATIONS = {
    "poisson": Equation(
        poisson,
        potential,
        lambda x, y: np.sin(np.pi * x) * np.sin(np.pi * y),
        (2, 20, 20, 1),
        1500,
        lambda points: points,
        (200,),
    ),
    "burgers": Equation(
        burgers, velocity, cole_hopf, (2, 20, 20, 20, 20, 1), 9000, near_the_shock, (1000,)
    ),
}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "equations", EQUATIONS)
    harness.choose(parser, "--acceleration", ["on", "off"])
    parser.add_argument("--steps", nargs="*", type=harness.within(1, 10**6), help="the budgets")
    parser.add_argument("--starts", type=harness.within(1, 100), default=3)


def error(equation: Equation, params: list, size: int = 256) -> float:
    ends = equation.placed(np.array([[0.0, 0], [1, 1]]))
    grid = np.reshape(np.meshgrid(*map(np.linspace, *ends, (size, size // 2))), (2, -1))
    found = jax.jit(jax.vmap(equation.solution, (None, 0, 0)))(params, *grid)
    return float(np.linalg.norm(found - (exact := equation.exact(*grid))) / np.linalg.norm(exact))


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.equations):
        equation = EQUATIONS[name]
        points = equation.placed(qmc.Halton(2, seed=0).random(run.size(equation.points, 50)))
        points, sizes = jax.device_put(points), run.size(equation.sizes, (2, 3, 1))
        starts = [layers(jax.random.key(seed), sizes) for seed in run.seeds(run.flags.starts)]
        for steps, acceleration in run.some(
            itertools.product(run.flags.steps or equation.steps, run.flags.acceleration)
        ):
            settings = {"steps": steps, "acceleration": acceleration == "on"}
            solve = functools.partial(
                jbrnn.least_squares, equation.residual, rows=points, **settings
            )
            first = timing.once(solve, starts[0], stopping=jbrnn.lm.Tolerance(gtol=np.inf))[1]
            found, seconds = zip(*(timing.once(solve, start) for start in starts), strict=True)
            errors = [error(equation, each.params, run.size(256, 8)) for each in found]
            row = {"Equation": name, "Steps": steps, "Acceleration": acceleration}
            row |= {"Median error": np.median(errors), "Worst": max(errors)}
            run.record("Equations", row | {"Seconds": np.median(seconds), "Compile, s": first})
