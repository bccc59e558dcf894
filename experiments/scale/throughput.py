"""How fast a stream passes through a GPU."""

import argparse
import functools
import tempfile
from unittest import mock

import jax
import numpy as np

import jbrnn
from experiments import data, harness, timing
from jbrnn import distributed
from jbrnn.distributed.interpreter import Column
from jbrnn.distributed.streams import Batches

X64 = False
FITS = ["4 neurons", "8 neurons", "25 clusters"]


def bandwidth(values: np.ndarray, memory: str | None) -> float:
    """GB/s of one copy to the device, from NumPy or from this kind of JAX's host memory."""
    kind = functools.partial(jax.sharding.make_single_device_sharding, jax.devices()[0])
    source = values if memory is None else jax.device_put(values, kind(memory_kind=memory))
    copy = functools.partial(jax.device_put, source, kind(memory_kind="device"))
    return values.nbytes / 1e9 / timing.warm(copy, 7).seconds


def passes(fit) -> tuple[float, list[tuple[float, float]]]:
    """A fit's seconds, and the gigabytes and seconds of each of its sums over the stream."""
    found, fold = [], Batches.reduce

    def timed(self, joins, values):
        columns = {leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, Column)}
        size = sum(c.aval.size * c.aval.dtype.itemsize for c in columns) * sum(self.counts)
        totals, seconds = timing.once(fold, self, joins, values)
        found.append((size / 1e9, seconds))
        return totals

    with mock.patch.object(Batches, "reduce", timed):
        return timing.once(fit)[1], found


def flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("gigabytes", nargs="?", type=float, default=12)
    harness.choose(parser, "fits", FITS)


def measure(run: harness.Run) -> None:
    def fit(name: str, pin: bool):
        size, kind = name.split()
        if kind == "clusters":
            stream = distributed.Stream(x, pin=pin)
            return distributed.cluster(run.key(), stream, int(size), devices=1)
        settings = {"neurons": int(size), "options": jbrnn.Options(epochs=10), "devices": 1}
        return distributed.fit(run.key(), distributed.Stream(x, y, pin=pin), **settings)

    with tempfile.TemporaryDirectory() as folder:
        data.write_large(folder, run.size(run.flags.gigabytes, 0.0005))
        x, y = data.mapped_large(folder)
        plain, pinned = (bandwidth(np.array(x[:3_000_000]), m) for m in (None, "pinned_host"))
        run.record("One copy, GB/s", {"From pinned memory": pinned, "From NumPy": plain})
        for name in run.some(run.flags.fits):
            fit(name, False)  # Compiles.
            for pin in run.some([False, True]):
                seconds, found = passes(functools.partial(fit, name, pin))
                rate = sum(size for size, _ in found) / sum(each for _, each in found)
                row = {"Fit": name, "Data, GB": x.nbytes / 1e9, "Pinned": pin, "Passes": len(found)}
                row |= {
                    "GB/s": rate,
                    "Of the link, %": 100 * rate / pinned,
                    "Whole fit, s": seconds,
                }
                run.record("Streams", row)


if __name__ == "__main__":
    harness.main("scale.throughput")
