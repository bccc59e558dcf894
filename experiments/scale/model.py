"""A model of an epoch on several GPUs, from the times on one.

It adds the measured time of an epoch on one shard to that of a ring all-reduce of the counted
bytes, over links whose figures are assumed.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

import jbrnn
from experiments import harness, timing

X64 = False
LINKS = {"NVLink": (300e9, 20e-6), "100 Gbit/s": (10e9, 100e-6)}  # Bytes a second, and latency.
CASES = [(10_000, 90, 4), (10_000_000, 90, 8)]
EPOCHS = 8


def exchanges(jaxpr) -> list[int]:
    """The bytes of each `psum`."""
    found = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "psum":
            found.append(sum(v.aval.size * v.aval.dtype.itemsize for v in eqn.invars))
        found += [size for inner in jaxprs_in_params(eqn.params) for size in exchanges(inner)]
    return found


def epoch(key: jax.Array, rows: int, inputs: int, neurons: int) -> tuple[float, list[int]]:
    """The seconds of an epoch on these rows, and what it exchanges if it has one trial step."""
    x = jax.random.normal(key, (rows, inputs))
    y = (
        jnp.sin(x[:, 0])
        + jnp.tanh(x[:, 1])
        + 0.1 * jax.random.normal(jax.random.fold_in(key, 1), (rows,))
    )
    state = jbrnn.brnn.init(key, x, y, neurons=neurons, solver="primal")

    @jax.jit
    def run(state):
        return jax.lax.scan(lambda s, _: jbrnn.brnn.step(s), state, length=EPOCHS)[1]

    def shard(x, y):
        return jbrnn.brnn.init(key, x, y, neurons=neurons, solver="primal", axis_name="rows")

    trace = {"axis_env": [("rows", 2)]}
    split = jax.make_jaxpr(shard, return_shape=True, **trace)(x, y)[1]
    sizes = exchanges(jax.make_jaxpr(jbrnn.brnn.step, **trace)(split).jaxpr)[:2]
    return timing.warm(lambda: run(state)).seconds / EPOCHS, sizes


def measure(run: harness.Run) -> None:
    for rows, inputs, neurons in run.size(CASES, [(60, 2, 4)]):
        one, sizes = epoch(run.key(), rows, inputs, neurons)
        row = {"Rows": rows, "Neurons": neurons, "Bytes": " + ".join(f"{a:,}" for a in sizes)}
        row["One device"] = 1000 * one
        for count in run.size((2, 8), (1,)):
            shard = epoch(run.key(), rows // count, inputs, neurons)[0]
            for link, (rate, latency) in LINKS.items():
                ring = sum(latency + 2 * (count - 1) / count * size / rate for size in sizes)
                row[f"{count}, {link}"] = 1000 * (shard + ring)
        run.record("An epoch in ms: measured on one device, and modelled on more", row)


if __name__ == "__main__":
    harness.main("scale.model")
