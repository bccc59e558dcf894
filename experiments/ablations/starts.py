"""Nguyen and Widrow's starting weights against plain random ones, with the same first alphas."""

import dataclasses
import functools

import jax
from jax.flatten_util import ravel_pytree

import jbrnn
from experiments import harness
from experiments.ablations import variants

flags, draw = variants.flags, variants.drawing("starts")


def uniform(reach: float, key, x, y, **settings) -> jbrnn.Model:
    start = variants.unfitted(key, x, y, **settings)
    theta, unravel = ravel_pytree(start.params)
    params = unravel(jax.random.uniform(key, theta.shape, theta.dtype, -reach, reach))
    return jbrnn.fit(key, x, y, start=dataclasses.replace(start, params=params))


def measure(run: harness.Run) -> None:
    plain = {f"Uniform within {a}": functools.partial(uniform, a) for a in (0.01, 0.1, 0.5, 2)}
    for name in run.some(run.flags.sets):
        variants.held_out(run, name, {"Nguyen-Widrow": jbrnn.fit} | plain)
