"""The structured Jacobian against `jacrev` by row, which custom networks get, and `jacfwd`.

Nothing else differs, so all three take the same 20 epochs.
"""

import argparse
import dataclasses
from collections.abc import Callable

import jax
from jax.flatten_util import ravel_pytree

import jbrnn
from experiments import harness, speed
from experiments.ablations import variants
from jbrnn.brnn import arguments
from jbrnn.core.jacobian import Block, Jacobian
from jbrnn.networks.dense import Dense

draw = variants.drawing("jacobians")


@dataclasses.dataclass(frozen=True)
class Unstructured(Dense):
    derivative: Callable = jax.jacfwd

    def linearize(self, params: jbrnn.Layers, x: jax.Array) -> tuple[jax.Array, Jacobian]:
        theta, unravel = ravel_pytree(params)
        by_row = self.derivative(lambda theta, row: self.apply(unravel(theta), row[None])[0])
        whole = jax.vmap(by_row, (None, 0))(theta, x)
        return self.apply(params, x), Jacobian((Block(slopes=whole),))


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", ["twoinput", "year-1000", "year-5000", "wheat"])


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        case, options = speed.CASES[name], run.size(jbrnn.Options(epochs=20), jbrnn.Options())
        neurons, (x, y, *_) = run.size(case.neurons, 4), run.table(case.table).first(case.rows)
        job = arguments.job(run.key(), x, y, neurons=neurons, options=options)
        ways = {"Structured": job.run}
        for derivative in run.some([jax.jacfwd, jax.jacrev]):
            network = Unstructured((neurons,), derivative=derivative)
            plan = dataclasses.replace(job.plan, network=network)
            ways[derivative.__name__] = job._replace(plan=plan).run
        variants.per_epoch(run, name, ways)
