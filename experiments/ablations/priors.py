"""Each prior: an alpha for each layer, for all weights, for each input and for each group."""

import argparse
import functools

import jbrnn
from experiments import harness
from experiments.ablations import variants

draw = variants.drawing("priors")


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "sets", [*variants.NEURONS, "concrete+noise", "jersey-both"])


def in_halves(key, x, y, **settings) -> jbrnn.Model:
    """A network on the additive relationships, and one on those of dominance."""
    half = x.shape[1] // 2
    return jbrnn.fit(key, x, y, groups={"G": slice(half), "D": slice(half, None)}, **settings)


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.sets):
        fit, third = (in_halves, "group") if name == "jersey-both" else (jbrnn.fit, "input")
        priors = run.some(["layer", "shared", third], 2)
        variants.held_out(run, name, {a: functools.partial(fit, prior=a) for a in priors})
