"""Evidence updates against a fixed alpha, and against no prior at all.

A fixed alpha is weight decay: one for all weights, with beta at 1, for up to 200 epochs.
"""

import functools

import jbrnn
from experiments import harness
from experiments.ablations import variants

flags, draw = variants.flags, variants.drawing("evidence")
fixed = functools.partial(jbrnn.fit, beta=1, options=jbrnn.Options(hold=True, epochs=200))

VARIANTS = {
    "Evidence updates": jbrnn.fit,
    "The same, occam=0": functools.partial(jbrnn.fit, options=jbrnn.Options(occam=0)),
    "No prior": functools.partial(fixed, prior="none"),
    **{
        f"alpha = {alpha:g}": functools.partial(fixed, alpha=alpha)
        for alpha in (0.01, 0.1, 1, 10, 100)
    },
}


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.sets):
        variants.held_out(run, name, VARIANTS)
