"""The structured Jacobian against `jacrev` by row, which custom networks get, and `jacfwd`.

All three have one alpha and no Occam term, so they take the same 20 epochs.
"""

import argparse
import functools

import jax
import jax.numpy as jnp

import jbrnn
from experiments import harness, speed
from experiments.ablations import variants

draw = variants.drawing("jacobians")


@jax.custom_vjp
def by_jacfwd(params: jbrnn.Layers, x: jax.Array) -> jax.Array:
    """The same network, whose reverse derivative is read off its forward Jacobian."""
    return variants.apply(params, x)


by_jacfwd.defvjp(
    lambda params, x: (variants.apply(params, x), jax.jacfwd(variants.apply)(params, x)),
    lambda whole, bar: (jax.tree.map(lambda a: jnp.tensordot(bar, a, 2), whole), None),
)


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "cases", ["twoinput", "year-1000", "year-5000", "wheat"])


def measure(run: harness.Run) -> None:
    for name in run.some(run.flags.cases):
        case, options = speed.CASES[name], jbrnn.Options(epochs=20, occam=0)
        neurons, (x, y, *_) = run.size(case.neurons, 4), run.table(case.table).first(case.rows)
        given = run.key(), *jax.device_put((x, y))
        fit = functools.partial(jbrnn.fit, *given, prior="shared", options=options)
        ways, general = (
            {"Structured": functools.partial(fit, neurons=neurons)},
            variants.as_network(neurons),
        )
        networks = {"jacfwd": jbrnn.Network(general.init, by_jacfwd), "jacrev": general}
        ways |= {a: functools.partial(fit, network=own) for a, own in run.some(networks.items())}
        variants.per_epoch(run, name, ways)
