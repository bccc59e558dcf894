"""Formulas on sparse equations: beside lme4, and on herds of up to millions of animals."""

import argparse
import functools
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np
import pandas as pd

import jbrnn
from experiments import dairy, data, harness, peers, timing
from jbrnn import mixed
from jbrnn.pipeline.formula import fitting
from jbrnn.pipeline.formula.kinship import Kinship

EXAMPLES = {
    "InstEval.rda": "y ~ service + (1 | s) + (1 | d)",
    "sleepstudy.rda": "Reaction ~ Days + (1 + Days | Subject)",
    "john.alpha.txt": "yield ~ rep + (1 | gen) + (1 | rep:block)",
}


def lme4(run: harness.Run) -> None:
    """Whole calls from a data frame, on both sides."""
    for name, formula in EXAMPLES.items():
        frame = jbrnn.tables.read(data.path(f"mixed/{name}"))
        timed = timing.warm(functools.partial(mixed.fit, formula, frame))
        model = timed.result
        row = {"Data": name, "Seconds": timed.seconds, "Compiling": timed.compiling}
        row["Rounds"] = model.epochs
        if peers.has_r("lme4"):
            seconds, log_likelihood, *theirs = _in_r(formula, frame)
            ours = np.concatenate([np.ravel(each) for each in model.variances.values()])
            row |= {
                "lme4's seconds": seconds,
                "Largest relative difference": np.max(abs(np.sort(ours) / np.sort(theirs) - 1)),
                "Log-likelihood over lme4's": model.log_likelihood - log_likelihood,
            }
        run.record("Beside lme4", row)


def herds(run: harness.Run) -> None:
    """REML and all values. The host checks and codes the frames, and then the engine runs."""
    for size in run.size(run.flags.animals, [500]):
        pedigree, records, values = dairy.population(size, run.flags.seed)
        _, of_pedigree = timing.once(Kinship.of, pedigree, None)
        request = fitting.Request(pedigree={"animal": pedigree})
        problem, on_host = timing.once(fitting.problem_of, dairy.FORMULA, records, request)
        engine = functools.partial(fitting.fit, problem, run.flags.exact, 0, 1000, False)
        timed = timing.warm(engine, run.size(2, 1))
        model = mixed.MixedModel(problem.design, timed.result, {}, 0)
        _, of_errors = timing.once(getattr, model, "random")
        distances = [
            (model.variances[name] - truth) / model.variance_errors[name]
            for name, truth in dairy.VARIANCES.items()
        ]
        row = {
            "Animals": size,
            "Exact": model.exact,
            "Rounds": model.epochs,
            "Pedigree": of_pedigree,
            "Other host work": on_host - of_pedigree,
            "REML and values": timed.seconds,
            "Compiling": timed.compiling,
            "Reliabilities, with compiling": of_errors,
            "Most errors from the truth": max(map(abs, distances)),
            "Accuracy": np.corrcoef(model.values("animal").value, values)[0, 1],
            "Most GB": _most_bytes() / 1e9,
        }
        run.record("Herds", row)


def reliabilities(run: harness.Run) -> None:
    """Monte Carlo beside the exact form, on 5,000 animals."""
    pedigree, records, _ = dairy.population(5000, run.flags.seed)
    fit = functools.partial(mixed.fit, dairy.FORMULA, records, pedigree={"animal": pedigree})
    exact = fit(exact=True)
    for seed in run.seeds(3):
        sampled = fit(exact=False, seed=seed)
        differences = (sampled.random["animal"] - exact.random["animal"]).pow(2).mean() ** 0.5
        distances = [
            abs(sampled.variances[name] - variance) / sampled.monte_carlo_errors[name]
            for name, variance in exact.variances.items()
        ]
        row = {"Seed": seed, "Reliabilities": differences.reliability, "Values": differences.value}
        run.record(
            "Differences from the exact form", row | {"Variances, in errors": max(distances)}
        )


def single_step(run: harness.Run) -> None:
    """The whole call from data frames, with the last of --animals."""
    size = run.flags.animals[-1]
    pedigree, records, _ = dairy.population(size, run.flags.seed)
    genotypes = dairy.genotypes(pedigree, size // 50, run.flags.markers, run.flags.seed)
    related = {"pedigree": {"animal": pedigree}, "genotypes": {"animal": genotypes}}
    # The first model is let go, so that the memory is that of one.
    timed = timing.warm(lambda: mixed.fit(dairy.FORMULA, records, **related).variances, 1)
    row = {"Animals": size, "Genotyped": len(genotypes), "Markers": run.flags.markers}
    row |= {"Seconds": timed.seconds, "Compiling": timed.compiling, "Most GB": _most_bytes() / 1e9}
    run.record("Single-step", row | {"Genetic variance": timed.result["animal"]})


def command(run: harness.Run) -> None:
    """The whole command with its ranking and an empty cache, for the first of --animals."""
    size = run.flags.animals[0]
    pedigree, records, _ = dairy.population(size, run.flags.seed)
    models = {
        "--formula": ["--formula", dairy.FORMULA],
        "--fixed": ["--target", "milk", "--fixed", "herd_year", "--random", "cow"],
    }
    for name, flags in models.items():
        with tempfile.TemporaryDirectory() as folder:
            pedigree.to_csv(f"{folder}/pedigree.csv", index=False)
            records.to_csv(f"{folder}/records.csv", index=False)
            line = "fit records.csv --pedigree pedigree.csv --id animal --categorical herd_year"
            arguments = [*line.split(), *flags, "--ranking", "best.csv", "--out", "model.npz"]
            seconds, most_bytes = timing.apart(_command, folder, arguments, XDG_CACHE_HOME=folder)
            file_size = pathlib.Path(folder, "model.npz").stat().st_size
        row = {"Model by": name, "Animals": size, "Seconds": seconds, "Most GB": most_bytes / 1e9}
        run.record("The command", row | {"File's MB": file_size / 1e6})


CASES = {
    "lme4": lme4,
    "herds": herds,
    "reliabilities": reliabilities,
    "single-step": single_step,
    "command": command,
}


def _command(folder: str, arguments: list[str]) -> tuple[float, int]:
    began = time.perf_counter()
    line = [sys.executable, "-m", "jbrnn.cli", *arguments]
    subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, 1024 * resource.getrusage(
        resource.RUSAGE_CHILDREN
    ).ru_maxrss


def _most_bytes() -> int:
    """Returns the most that this process has held so far, on a GPU or else on the host."""
    on_device: Any = jax.local_devices()[0].memory_stats()
    if on_device:
        return on_device["peak_bytes_in_use"]
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _in_r(formula: str, frame: pd.DataFrame) -> list[float]:
    factors = [name for name, column in frame.items() if column.dtype.kind not in "iuf"]
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(f"{folder}/table.csv", index=False)
        script = str(pathlib.Path(__file__).with_name("lme4.R"))
        line = ["Rscript", script, f"{folder}/table.csv", formula, *factors]
        return list(
            map(float, subprocess.run(line, check=True, capture_output=True).stdout.split())
        )


def flags(parser: argparse.ArgumentParser) -> None:
    harness.choose(parser, "--cases", CASES, list(CASES)[:3])
    parser.add_argument("--animals", type=harness.within(500, 10**8), nargs="+", default=[100_000])
    parser.add_argument("--markers", type=harness.within(10, 10**6), default=10_000)
    parser.add_argument("--exact", action=argparse.BooleanOptionalAction)


def measure(run: harness.Run) -> None:
    if not run.quick:
        jax.config.update("jax_enable_compilation_cache", False)  # So that compiling is measured.
    for case in ["herds"] if run.quick else run.flags.cases:
        CASES[case](run)


if __name__ == "__main__":
    harness.main("mixed_models")
