"""A model of an epoch on several GPUs, from one: python -m experiments.scale.model.

It adds the measured time of an epoch on one shard to that of a ring all-reduce of the counted
bytes, over links whose figures are assumed.
"""

import statistics
import time

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

import jbrnn
from experiments import report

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


def epoch(rows: int, inputs: int, neurons: int) -> tuple[float, list[int]]:
    """The seconds of an epoch on these rows, and what it exchanges if it has one trial step."""
    key = jax.random.key(0)
    x = jax.random.normal(key, (rows, inputs))
    y = jnp.sin(x[:, 0]) + jnp.tanh(x[:, 1]) + 0.1 * jax.random.normal(jax.random.key(1), (rows,))
    state = jbrnn.brnn.init(key, x, y, neurons=neurons, solver="primal")

    @jax.jit
    def run(state):
        return jax.lax.scan(lambda s, _: jbrnn.brnn.step(s), state, length=EPOCHS)[1]

    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(run(state))
        seconds.append((time.perf_counter() - began) / EPOCHS)

    def shard(x, y):
        return jbrnn.brnn.init(key, x, y, neurons=neurons, solver="primal", axis_name="rows")

    trace = {"axis_env": [("rows", 2)]}
    state = jax.make_jaxpr(shard, return_shape=True, **trace)(x, y)[1]
    sizes = exchanges(jax.make_jaxpr(jbrnn.brnn.step, **trace)(state).jaxpr)
    return statistics.median(seconds[1:]), sizes


def main() -> None:
    print(f"{report.hardware()}, float32. An epoch in ms: measured on 1, modelled on more.\n")
    counts = (2, 8)
    names = [f"{count}, {link}" for link in LINKS for count in counts]
    report.header("Rows x inputs", "Neurons", "Bytes added up", "1 GPU", *names)
    for rows, inputs, neurons in CASES:
        one, sizes = epoch(rows, inputs, neurons)
        shards = {count: epoch(rows // count, inputs, neurons)[0] for count in counts}
        modelled = [
            shards[count] + sum(latency + 2 * (count - 1) / count * size / rate for size in sizes)
            for rate, latency in LINKS.values()
            for count in counts
        ]
        sent = " + ".join(f"{size:,}" for size in sizes)
        times = (f"{1000 * each:.3g}" for each in (one, *modelled))
        report.row(f"{rows:,} x {inputs}", neurons, sent, *times)


if __name__ == "__main__":
    main()
