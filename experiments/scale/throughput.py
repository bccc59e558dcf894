"""How fast a stream passes through a GPU: python -m experiments.scale.throughput [GB [FIT...]]."""

import functools
import statistics
import sys
import tempfile
import time
from unittest import mock

import jax
import numpy as np

import jbrnn
from experiments import report
from experiments.scale import tables
from jbrnn import distributed
from jbrnn.distributed.interpreter import Column
from jbrnn.distributed.streams import Batches


def bandwidth(values: np.ndarray, memory: str | None) -> float:
    """GB/s of one copy to the device, from NumPy or from this kind of JAX's host memory."""
    kind = functools.partial(jax.sharding.make_single_device_sharding, jax.devices()[0])
    source = values if memory is None else jax.device_put(values, kind(memory_kind=memory))
    seconds = []
    for _ in range(7):
        began = time.perf_counter()
        jax.device_put(source, kind(memory_kind="device")).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return values.nbytes / 1e9 / statistics.median(seconds)


def passes(fit) -> tuple[float, list[tuple[float, float]]]:
    """A fit's seconds, and the gigabytes and seconds of each of its sums over the stream."""
    found, fold = [], Batches.fold

    def timed(self, joins, values):
        columns = {leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, Column)}
        size = sum(c.aval.size * c.aval.dtype.itemsize for c in columns) * sum(self.counts)
        began = time.perf_counter()
        totals = jax.block_until_ready(fold(self, joins, values))
        found.append((size / 1e9, time.perf_counter() - began))
        return totals

    with mock.patch.object(Batches, "fold", timed):
        began = time.perf_counter()
        jax.block_until_ready(fit())
        return time.perf_counter() - began, found


def main(gigabytes: str = "12", *chosen: str) -> None:
    key, options = jax.random.key(0), jbrnn.Options(epochs=10)

    def network(neurons, pin):
        stream = distributed.Stream(x, y, pin=pin)
        return distributed.fit(key, stream, neurons=neurons, options=options, devices=1)

    def clusters(k, pin):
        return distributed.cluster(key, distributed.Stream(x, pin=pin), k, devices=1)

    jobs = {
        "4 neurons": functools.partial(network, 4),
        "8 neurons": functools.partial(network, 8),
        "25 clusters": functools.partial(clusters, 25),
    }
    with tempfile.TemporaryDirectory() as folder:
        tables.write(folder, float(gigabytes))
        x, y = tables.mapped(folder)
        plain, pinned = (bandwidth(np.array(x[:3_000_000]), m) for m in (None, "pinned_host"))
        print(f"{report.hardware()}: {len(x):,} x {x.shape[1]}, {x.nbytes / 1e9:.1f} GB")
        print(f"One copy: {pinned:.1f} GB/s from pinned memory, {plain:.1f} GB/s from NumPy\n")
        report.header("Fit", "Source", "Passes", "GB/s in them", "Of the link", "Whole fit, s")
        for name in chosen or jobs:
            (job := jobs[name])(False)  # Compiles.
            for pin in (False, True):
                seconds, found = passes(functools.partial(job, pin))
                rate = sum(size for size, _ in found) / sum(each for _, each in found)
                source, share = "pinned" if pin else "mapped file", f"{rate / pinned:.0%}"
                report.row(name, source, len(found), f"{rate:.1f}", share, f"{seconds:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
