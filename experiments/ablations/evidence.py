"""Evidence updates against a fixed alpha, and against no prior at all.

A fixed alpha is weight decay: one for all weights, with beta at 1, for up to 200 epochs.
"""

import dataclasses
import functools

import jax.numpy as jnp

import jbrnn
from experiments import harness
from experiments.ablations import variants

flags, draw = variants.flags, variants.drawing("evidence")


def fixed(alpha: float, key, x, y, **settings) -> jbrnn.Model:
    start = variants.unfitted(key, x, y, **settings)
    alphas = {name: jnp.full_like(old, alpha) for name, old in start.alpha.items()}
    options = jbrnn.Options(hold=True, epochs=200)
    return jbrnn.fit(key, x, y, start=dataclasses.replace(start, alpha=alphas), options=options)


VARIANTS = {
    "Evidence updates": jbrnn.fit,
    "The same, occam=0": functools.partial(jbrnn.fit, options=jbrnn.Options(occam=0)),
    "No prior (alpha = 1e-8)": functools.partial(fixed, 1e-8),
    **{f"alpha = {alpha:g}": functools.partial(fixed, alpha) for alpha in (0.01, 0.1, 1, 10, 100)},
}


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.sets):
        variants.held_out(run, name, VARIANTS)
