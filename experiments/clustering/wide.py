"""Many wide rows in many clusters: the sum of squares against time, beside the fastest k-means.

The peers run where they are installed: flash-kmeans and flashlib on a GPU, and scikit-learn and
faiss on a CPU.
"""

import argparse
import contextlib
import functools
import importlib.util
import pathlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from experiments import data, harness, plots, results, timing
from jbrnn import Status, xcm
from jbrnn.runtime import device

X64 = False
QUICK, DEFAULT = xcm.Options.quick(), xcm.Options()
OURS = {
    ("jbrnn", "quick(rounds=1)"): xcm.Options.quick(rounds=1),
    ("jbrnn", "quick()"): QUICK,
    ("jbrnn", "quick(tolerance=2e-5)"): xcm.Options.quick(tolerance=2e-5),
    ("jbrnn, on a coreset", 'quick(search="split-merge")'): xcm.Options.quick(search="split-merge"),
    ("jbrnn", "rounds=3"): xcm.Options(rounds=3),
    ("jbrnn", "default"): DEFAULT,
    ("jbrnn, no smoothing", "stages=0"): xcm.Options(stages=0),
    ("jbrnn, no smoothing", "and patience=24"): xcm.Options(stages=0, patience=24),
}
REFERENCES = ("flash-kmeans", "200 steps"), ("scikit-learn", "one start")

Method = Callable[[int], object]  # From a seed to centres, which may still be on their device.


def inertia(centers: object, x: jax.Array) -> float:
    """Recomputed in float64."""
    centers = np.asarray(centers.cpu() if hasattr(centers, "cpu") else centers, float)
    with jax.enable_x64():
        parts = (x[start : start + 2**15] for start in range(0, len(x), 2**15))
        return sum(float(_inertia(centers[:, : x.shape[1]], part)) for part in parts)


@jax.jit
def _inertia(centers: jax.Array, x: jax.Array) -> jax.Array:
    x = x.astype(float)
    return jnp.sum(x**2) + (jnp.sum(centers**2, axis=1)[None] - 2 * x @ centers.T).min(1).sum()


def peers(x: np.ndarray, k: int) -> Iterator[tuple[tuple[str, str], Method]]:
    """Yields each installed peer's name and setting, and its method, which is warm already."""
    if jax.default_backend() == "cpu":
        from sklearn.cluster import KMeans

        yield REFERENCES[1], lambda seed: KMeans(k, random_state=seed).fit(x).cluster_centers_
        if importlib.util.find_spec("faiss"):
            for steps in (25, 100):
                yield ("faiss", f"{steps} steps"), functools.partial(_faiss, x, k, steps)
        return
    for name, module, method in (
        ("flash-kmeans", "flash_kmeans", _flash_kmeans),
        ("flashlib", "flashlib", _flashlib),
    ):
        if not importlib.util.find_spec(module):
            continue
        import torch

        # Their kernels want a power of 2 for the width, and columns of zeros change nothing.
        padding = 2 ** (x.shape[1] - 1).bit_length() - x.shape[1]
        padded = torch.from_numpy(np.pad(x, ((0, 0), (0, padding)))).cuda()
        for label, rows in (name, padded), (f"{name}, float16", padded.half()):
            method(rows, k, 2, 0)
            for steps in (10, 25, 200):
                yield (label, f"{steps} steps"), functools.partial(method, rows, k, steps)


def _faiss(x: np.ndarray, k: int, steps: int, seed: int) -> np.ndarray:
    import faiss

    model = faiss.Kmeans(x.shape[1], k, niter=steps, seed=seed)
    model.train(x)
    return model.centroids


def _flash_kmeans(rows: object, k: int, steps: int, seed: int) -> object:
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    torch.manual_seed(seed)
    centers = batch_kmeans_Euclid(rows[None], k, max_iters=steps)[1][0]
    torch.cuda.synchronize()
    return centers


def _flashlib(rows: object, k: int, steps: int, seed: int) -> object:
    import flashlib
    import torch

    torch.manual_seed(seed)
    _, centers, _ = flashlib.flash_kmeans(rows, n_clusters=k, max_iters=steps)
    torch.cuda.synchronize()
    return centers


def curves(run: harness.Run) -> None:
    """Medians over the seeds. The rows are on the device already, for every method."""
    if run.quick:
        tables, ks = {"embeddings": data.embeddings(300, 8)}, (9,)
    elif jax.default_backend() == "cpu":
        tables, ks = {"patches": data.patches(70_000, 10)}, (256,)
    else:
        tables = {"embeddings": data.embeddings(10**6), "patches": data.patches(10**6, 11)}
        ks = 256, 1024
    placed, ours = jax.device_put(tables), dict(run.some(OURS.items(), 2))

    def fit(name: str, k: int, options: xcm.Options, seed: int) -> jax.Array:
        return xcm.fit(jax.random.key(seed), placed[name], k, options=options).centers

    programs = {jax.tree.structure(options): options for options in ours.values()}.values()
    _together([functools.partial(fit, n, k, o, 0) for n in tables for k in ks for o in programs])
    for name, k in ((name, k) for name in tables for k in ks):
        own = ((label, functools.partial(fit, name, k, options)) for label, options in ours.items())
        found = {}
        for label, method in (*peers(tables[name], k), *own):
            runs = [timing.once(method, seed) for seed in run.seeds(run.flags.seeds)]
            found[label] = [inertia(c, placed[name]) for c, _ in runs], [s for _, s in runs]
        reference = np.median(found[next(a for a in (*REFERENCES, *found) if a in found)][0])
        for (method, setting), (sums, seconds) in found.items():
            low, middle, high = 100 * (np.quantile(sums, (0, 0.5, 1)) / reference - 1)
            row = {"Method": method, "Setting": setting, "s": np.median(seconds)}
            row |= {"Sum": np.median(sums), "Excess, %": middle, "Least": low, "Most": high}
            run.record(f"{name}, k = {k:,}", row)


def first(run: harness.Run) -> None:
    """The first call beside the second, each fit in a new process with no cache."""
    sizes = run.size((10**6, 128, 1024), (300, 8, 9))
    for name, options in run.some({"quick()": QUICK, "default": DEFAULT}.items()):
        if run.quick:
            timed = _first_call(*sizes, options)
        else:
            timed = timing.apart(_first_call, *sizes, options, JAX_ENABLE_COMPILATION_CACHE=False)
        row = {"Setting": name, "First call, s": timed.compiling + timed.seconds}
        run.record("The first call", row | {"Later calls, s": timed.seconds})


def _first_call(n: int, d: int, k: int, options: xcm.Options) -> timing.Timed:
    x = jax.block_until_ready(jax.device_put(data.embeddings(n, d)))
    fit = functools.partial(xcm.fit, jax.random.key(0), x, k, options=options)
    return timing.warm(fit, repeats=5)._replace(result=None)


def forms(run: harness.Run) -> None:
    """`quick()` on other dtypes, widths and metrics, without the kernel, and on many problems."""
    n, k = run.size((10**6, 1024), (300, 9))
    x = jax.device_put(data.embeddings(n, run.size(128, 8)))
    fit = functools.partial(xcm.fit, run.key(), options=QUICK)
    parts = jnp.stack(jnp.split(x[: n // 4], x.shape[1] // 8, axis=1))
    cases = {
        "float32": functools.partial(fit, x, k),
        "bfloat16": functools.partial(fit, x.astype(jnp.bfloat16), k),
        "cosine": functools.partial(fit, x, k, metric="cosine"),
        "2 columns": functools.partial(fit, x[:, :2], k),
        "an eighth of the rows, 8 times as wide": functools.partial(
            fit, x[: n - n % 8].reshape(n // 8, -1), k
        ),
        "a quarter of the rows, k / 4, vmap over 8 columns each": functools.partial(
            jax.jit(jax.vmap(lambda own: fit(own, k // 4))), parts
        ),
    }
    cases = dict(run.some(cases.items()))
    _together(cases.values())
    for name, call in cases.items():
        run.record("Forms", {"Case": name, "s": timing.warm(call).seconds})
    with _without_kernel() if device.on_hopper() else contextlib.nullcontext():
        found = timing.warm(cases["float32"])
    run.record("Forms", {"Case": "float32, plain XLA", "s": found.seconds})


def largest(run: harness.Run) -> None:
    """The peak is the whole process's, so run it alone. The rows are made on the device."""
    n, d, k = run.size((10**7, 128, 16_384), (300, 8, 9))

    @jax.jit
    def made_up(key: jax.Array) -> jax.Array:
        middles, spectrum = jax.random.normal(key, (3 * k, d)), jnp.arange(1.0, d + 1) ** -0.5

        def block(key: jax.Array) -> jax.Array:
            groups = (3 * k * jax.random.uniform(key, (n // 100,)) ** 2).astype(jnp.int32)
            noise = jax.random.normal(jax.random.fold_in(key, 1), (n // 100, d))
            return (middles[groups] + 0.7 * noise) * spectrum[None]

        return jax.lax.map(block, jax.random.split(key, 100)).reshape(n, d)

    x = made_up(run.key())
    for name, options in run.some({"quick()": QUICK, "default": DEFAULT}.items()):
        found = timing.warm(functools.partial(xcm.fit, run.key(), x, k, options=options), 1)
        peak = timing.peak_memory(x.nbytes)
        row = {"Setting": name, "s": found.seconds, "Compile, s": found.compiling}
        row |= {"Inertia per row": found.result.inertia / n, "Peak, copies of x": peak}
        run.record("The largest", row | {"Status": Status(int(found.result.status)).name})


def _together(calls: object) -> None:
    """Makes first calls side by side, since compiling takes far longer than they do."""
    with ThreadPoolExecutor() as pool:
        jax.block_until_ready([*pool.map(lambda call: call(), calls)])


@contextlib.contextmanager
def _without_kernel() -> Iterator[None]:
    with mock.patch.object(device, "on_hopper", return_value=False):
        jax.clear_caches()
        yield
    jax.clear_caches()


PARTS = {part.__name__: part for part in (largest, first, curves, forms)}


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "parts", PARTS, ["curves"])
    parser.add_argument("--seeds", type=harness.within(1, 1000), default=5)


def measure(run: harness.Run) -> None:
    for name in PARTS if run.quick else run.flags.parts:
        PARTS[name](run)


def draw(tables: results.Tables, folder: pathlib.Path) -> None:
    cases = {
        f"{title}, {where}": own
        for title, rows in tables.items()
        if "Excess, %" in rows[0]
        for where, own in results.grouped(rows, "Device").items()
    }
    if not cases:
        return
    names = sorted({row["Method"] for rows in cases.values() for row in rows})
    with plots.panels(folder / "sum-against-time.png", len(cases)) as grid:
        for axes, (title, rows) in zip(grid, cases.items(), strict=True):
            for name, own in results.grouped(rows, "Method").items():
                latest = {row["Setting"]: (row["s"], row["Excess, %"]) for row in own}
                style = {"color": f"C{names.index(name)}", "label": name, "markersize": 3.5}
                axes.semilogx(*zip(*sorted(latest.values()), strict=True), "o-", **style)
            axes.set(title=title, xlabel="Warm time, s", ylabel="Excess sum of squares, %")
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.xaxis.set_minor_formatter("")
            axes.grid(alpha=0.3)


if __name__ == "__main__":
    harness.main("clustering.wide")
