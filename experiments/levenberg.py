"""A step of `least_squares` and an epoch of `fit`, beside a step of optimistix, on one network.

All start from the same weights and minimise the same F for 20 steps, with alpha and beta held. An
epoch also factorizes for gamma and the evidence. jbrnn tries again after a step that fails, which
optimistix counts as a step of its own.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import lineax
import optimistix
from jax.flatten_util import ravel_pytree

import jbrnn
from experiments import harness, plots, speed, timing
from experiments.ablations import variants

STEPS = 20
SOLVERS = {"optimistix, QR": lineax.QR(), "optimistix, Cholesky": lineax.Normal(lineax.Cholesky())}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", ["twoinput", "year-1000", "year-5000", "wheat"])


@functools.partial(jax.jit, static_argnames="solver")
def theirs(start: jbrnn.Model, x: jax.Array, y: jax.Array, solver: str) -> tuple[jbrnn.Layers, int]:
    first, unravel = ravel_pytree(start.params)

    def residuals(theta: jax.Array, _: None) -> jax.Array:
        errors = variants.apply(unravel(theta), x)[:, 0] - y
        return jnp.concatenate([start.beta**0.5 * errors, start.alpha["shared"] ** 0.5 * theta])

    method = optimistix.LevenbergMarquardt(rtol=0, atol=0, linear_solver=SOLVERS[solver])
    found = optimistix.least_squares(residuals, method, first, max_steps=STEPS, throw=False)
    return unravel(found.value), found.stats["num_steps"]


@functools.partial(jax.jit, static_argnames="acceleration")
def by_residuals(
    start: jbrnn.Model, x: jax.Array, y: jax.Array, acceleration: bool
) -> tuple[jbrnn.Layers, int]:
    def error(params: jbrnn.Layers, row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return start.beta**0.5 * (variants.apply(params, row[0][None])[0] - row[1])

    found = jbrnn.least_squares(
        {"rows": error, "prior": lambda p: start.alpha["shared"] ** 0.5 * ravel_pytree(p)[0]},
        start.params,
        rows={"rows": (x, y), "prior": None},
        steps=STEPS,
        acceleration=acceleration,
    )
    return found.params, found.steps


def by_fit(start: jbrnn.Model, x: jax.Array, y: jax.Array) -> tuple[jbrnn.Layers, int]:
    options = jbrnn.Options(epochs=STEPS, hold=True)
    model = jbrnn.fit(jax.random.key(0), x, y, start=start, options=options)
    return model.params, model.epochs


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        case = speed.CASES[name]
        x, y = jax.device_put(run.table(case.table).first(case.rows)[:2])
        start = variants.unfitted(
            run.key(), x, y, neurons=run.size(case.neurons, 4), prior="shared"
        )
        scaled = start.x_scaling.apply(x), start.y_scaling.apply(y)
        methods = {
            "least_squares": functools.partial(by_residuals, start, *scaled, False),
            "fit": functools.partial(by_fit, start, x, y),
        }
        methods |= {way: functools.partial(theirs, start, *scaled, way) for way in SOLVERS}
        methods["least_squares, accelerated"] = functools.partial(
            by_residuals, start, *scaled, True
        )
        for method, call in run.some(methods.items(), 3):
            (params, steps), compiling, seconds, _ = timing.warm(call, 1, run.size(0.3, 0))
            reached = jbrnn.brnn.objective(params, *scaled, alpha=start.alpha, beta=start.beta)
            row = {"Case": name, "Method": method, "ms a step": 1e3 * seconds / int(steps)}
            run.record("Steps", row | {"Steps": steps, "F": reached, "Compile, s": compiling})


def draw(tables, folder) -> None:
    path = folder / "levenberg.png"
    plots.bars(path, tables["Steps"], panel="Case", bar="Method", value="ms a step")
