"""Mixed models on wheat, mice and a large made-up herd, beside rrBLUP and BGLR where R has them.

The predictive abilities are those that `jbrnn cv` reports for the data as files.
"""

import argparse
import contextlib
import functools
import io
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

import jbrnn
from experiments import data, harness, peers, timing
from jbrnn import kernels
from jbrnn.core import packed_calls
from jbrnn.genetics import herds, markers

_ITERATIONS = 12_000  # BGLR's
_BOTH = {"additive": kernels.Linear(), "gaussian": kernels.Gaussian()}
_ABILITIES = {
    "wheat, GBLUP": (data.wheat_lines, "--kernel linear"),
    "wheat": (data.wheat_lines, ""),
    "wheat with the pedigree": (data.wheat_lines, "--relationship pedigree.csv"),
    "mice with sex, GBLUP": (data.caged_mice, "--fixed sex --kernel linear"),
    "mice with sex": (data.caged_mice, "--fixed sex"),
    "mice with sex and cages, GBLUP": (
        data.caged_mice,
        "--fixed sex --random cage --kernel linear",
    ),
    "mice with sex and cages": (data.caged_mice, "--fixed sex --random cage"),
}


def gblup(run: harness.Run) -> None:
    """The variances, the genetic values and their PEV, with the time of the kernel counted."""
    for name, load in run.some({"wheat": data.wheat_lines, "mice": data.caged_mice}.items()):
        herd = data.made_up_herd(60, 20)[0] if run.quick else load()
        x, y = herd.markers, herd.records[herd.traits[0]].to_numpy(float)
        timed = timing.warm(functools.partial(jbrnn.fit, run.key(), x, y, kernel=kernels.Linear()))
        value, pev = jbrnn.components(timed.result, x)["kernel"]
        variances = np.array([timed.result.variances[term] for term in ("kernel", "noise")])
        row = {"Data": name, "Seconds": timed.seconds, "Compiling": timed.compiling}
        row |= {"Genetic": variances[0], "Noise": variances[1], "Mean PEV": pev.mean()}
        if peers.has_r("rrBLUP") and not run.quick:
            seconds, theirs = peers.r_mixed("rrBLUP", y, markers=x)
            row |= {"rrBLUP's seconds": seconds, "Times faster": seconds / timed.seconds}
            pairs = zip((variances, value, pev), np.split(theirs, [2, 2 + len(y)]), strict=True)
            for what, (a, b) in zip(("variances", "values", "PEV"), pairs, strict=True):
                row[f"Largest difference in the {what}"] = np.max(abs(a - b)) / np.max(abs(b))
        run.record("GBLUP", row)


def ability(run: harness.Run) -> None:
    for name, (load, flags) in _ABILITIES.items():
        with _as_files(herd := load()):
            found = [
                _cv(f"--target {trait} {flags}")["mean"]["correlation"] for trait in herd.traits
            ]
        run.record("New animals", {"Case": name, "Correlation": np.mean(found)})


def traits(run: harness.Run) -> None:
    """Four environments of wheat, with two kernels."""
    herd = data.wheat_lines()
    y, calls = herd.records[herd.traits].to_numpy(), _calls(herd)
    row: dict[str, Any] = {}
    fits = {
        "the command's": functools.partial(_as_the_command, run.key(), calls, y),
        "a learned": functools.partial(jbrnn.fit, run.key(), herd.markers, y, kernel=_BOTH),
    }
    for name, fit in fits.items():
        timed = timing.warm(fit)
        row |= {f"Seconds, {name} length": timed.seconds, f"Compiling, {name}": timed.compiling}
    if peers.has_r("BGLR"):
        row["BGLR's seconds"] = peers.r_mixed("BGLR", y, _ITERATIONS, **_matrices(calls))[0]
    run.record("Four traits", row)


def other_traits(run: harness.Run) -> None:
    with _as_files(herd := data.wheat_lines()):
        found = _cv(" ".join(f"--target {trait}" for trait in herd.traits))
    row = {"New lines": np.mean(found["mean"]["correlation"])}
    row["Other traits known"] = np.mean(found["other_traits_known"]["mean"]["correlation"])
    if peers.has_r("BGLR"):
        y, matrices, each = herd.records[herd.traits].to_numpy(), _matrices(_calls(herd)), []
        folds = (herd.records.fold.to_numpy()[:, None] + 3 * np.arange(4)) % 10
        for hidden in (folds == fold for fold in range(10)):
            known = np.where(hidden, np.nan, y)
            guess = peers.r_mixed("BGLR", known, _ITERATIONS, **matrices)[1].reshape(y.shape)
            each += [
                np.corrcoef(a[h], b[h])[0, 1]
                for a, b, h in zip(y.T, guess.T, hidden.T, strict=True)
            ]
        row["BGLR's"] = np.mean(each)
    run.record("Four traits, cross-validated", row)


def folds(run: harness.Run) -> None:
    """Ten of wheat, as one program, with a Gaussian kernel whose length is learned."""
    herd = data.wheat_lines()
    for names in herd.traits[0], herd.traits:
        given = run.key(), herd.markers, herd.records[names].to_numpy()
        settings = {"folds": herd.records.fold.to_numpy(), "kernel": _BOTH}
        timed = timing.warm(functools.partial(jbrnn.cross_validate, *given, **settings))
        row = {"Traits": np.size(names), "Seconds": timed.seconds, "Compiling": timed.compiling}
        run.record("Ten folds", row | {"Correlation": timed.result.scores["correlation"].mean()})


def large(run: harness.Run) -> None:
    """GBLUP with every animal's reliability, from genotypes on the host."""
    herd, truth = data.made_up_herd(run.flags.animals, run.flags.markers)

    def from_markers() -> jbrnn.genetics.Values:
        model = jbrnn.fit(run.key(), herd.markers, y, kernel=kernels.Linear())
        return jbrnn.genetics.values(model, herd.markers, "kernel")

    def by_blocks() -> jbrnn.genetics.Values:
        model = _as_the_command(run.key(), calls, y, ("additive",))
        return jbrnn.genetics.values(model, np.arange(len(y)), "additive")

    y, calls = herd.records.y.to_numpy(), _calls(herd)
    for name, call in ("the command's, by blocks", by_blocks), ("kernels.Linear", from_markers):
        timed = timing.warm(call, 1)
        row = {"Kernel": name, "Seconds": timed.seconds, "Compiling": timed.compiling}
        row["Mean reliability"] = timed.result.reliability.mean()
        row["Squared accuracy"] = np.corrcoef(timed.result.value, truth)[0, 1] ** 2
        if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
            row["Most memory so far, GB"] = peak / 1e9
        run.record("A large herd", row)


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (gblup, ability, traits, other_traits, folds, large)
}


def _calls(herd: data.Herd) -> np.ndarray:
    """As the command's readers give them."""
    return np.ascontiguousarray(herd.markers.T).view("u1") * packed_calls.STEPS


def _matrices(calls: np.ndarray) -> dict[str, jax.Array]:
    return markers.Reference.of(calls, np.ones(calls.shape[1], bool), (), 0)[1]


def _as_the_command(
    key: jax.Array, calls: np.ndarray, y: np.ndarray, terms: tuple[str, ...] = tuple(_BOTH)
) -> jbrnn.Model:
    matrices = _matrices(calls)
    given = herds.given({name: matrices[name] for name in terms}, column=0)
    return jbrnn.fit(key, np.arange(len(y)), y, kernel=given, inducing=False)


@contextlib.contextmanager
def _as_files(herd: data.Herd) -> Iterator[None]:
    import bed_reader

    names = [f"a{i}" for i in range(len(herd.records))]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        bed_reader.to_bed(pathlib.Path("herd.bed"), herd.markers, properties={"iid": names})
        herd.records.assign(IID=names).to_csv("records.csv", index=False)
        if herd.pedigree is not None:
            pd.DataFrame(herd.pedigree, names, names).to_csv("pedigree.csv")
        yield


def _cv(flags: str) -> dict[str, Any]:
    from jbrnn.cli import app

    with contextlib.redirect_stdout(printed := io.StringIO()):
        app.run(f"cv herd.bed records.csv --folds fold --json {flags}".split())
    return json.loads(printed.getvalue())


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--cases", CASES, list(CASES)[:4])
    parser.add_argument("--animals", type=harness.within(100, 100_000), default=20_000)
    parser.add_argument("--markers", type=harness.within(10, 10**7), default=50_000)


def measure(run: harness.Run) -> None:
    for case in ["gblup"] if run.quick else run.flags.cases:
        CASES[case](run)


if __name__ == "__main__":
    harness.main("genomic")
