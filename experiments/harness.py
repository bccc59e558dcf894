"""What every experiment shares: its flags, its seed, its quick mode and its results.

An experiment is a module with `measure(run)`, which hands `run.record` each row of figures. It may
also have `flags(parser)`, `draw(tables, folder)`, and `X64 = False` to work in float32.
"""

import argparse
import hashlib
import importlib
import pathlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax

from experiments import data, results

T = TypeVar("T")

_ABLATIONS = "evidence priors starts optimizers forms jacobians precision loops"
NAMES = [
    *("speed", "jobs", "levenberg", "accuracy", "uci", "classes", "tables", "kernels", "genomic"),
    *(f"squares.{name}" for name in ("nist", "curves", "equations", "sparse")),
    *("large_tables", "mixed_models", "latent", "composing", "large", "optimisation"),
    *(f"ablations.{name}" for name in _ABLATIONS.split()),
    *(f"classic.{name}" for name in ("times", "subsets", "surface")),
    *(f"clustering.{name}" for name in ("optima", "pictures", "ablation", "speed", "wide")),
    *(f"scale.{name}" for name in ("throughput", "capped", "model")),
    *("baselines", "upscaling", "command", "first_call"),
]


class Run:
    """One run of an experiment. A quick one does a little of everything, on made-up data."""

    def __init__(self, flags: argparse.Namespace, file: results.File) -> None:
        self.flags, self.quick, self.record = flags, flags.quick, file.record

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def some(self, items: Iterable[T], quick: int = 1) -> list[T]:
        return list(items)[: self.size(None, quick)]

    def seeds(self, count: int) -> range:
        """Runs with different `--seed` share none."""
        first = 1000 * self.flags.seed
        return range(first, first + self.size(count, min(count, 2)))

    def key(self, index: int = 0) -> jax.Array:
        return jax.random.key(1000 * self.flags.seed + index)

    def table(self, name: str) -> data.Table:
        return data.stand_in(name) if self.quick else data.TABLES[name]()


def choose(
    parser: argparse.ArgumentParser, flag: str, names: Iterable[str], default: Sequence[str] = ()
) -> None:
    """Adds an argument that picks some of these names: by default, all."""
    names = list(names)

    def known(name: str) -> str:  # argparse's own `choices` refuses a list as a default.
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return name

    parser.add_argument(
        flag, nargs="*", type=known, default=default or names, help=", ".join(names)
    )


def within(least: int, most: int) -> Any:
    """The type of an argument that is a whole number."""

    def whole_number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is no whole number from {least} to {most:,}")
        return int(text)

    return whole_number


def main(name: str, arguments: Sequence[str] | None = None) -> None:
    module = importlib.import_module(f"experiments.{name}")
    own = argparse.ArgumentParser(add_help=False)
    getattr(module, "flags", lambda _: None)(own)
    parser = argparse.ArgumentParser(
        f"python -m experiments {name}", None, module.__doc__, parents=[own]
    )
    parser.add_argument("--seed", type=within(0, 1000), default=0, help="picks the fits' starts")
    parser.add_argument("--quick", action="store_true", help="a few small fits on made-up data")
    parser.add_argument("--out", type=pathlib.Path, default="results", help="for data and plots")
    parser.add_argument("--draw", action="store_true", help="only draws what --out holds")
    flags = parser.parse_args(arguments)
    folder = flags.out / ("quick" * flags.quick) / (f"seed-{flags.seed}" * bool(flags.seed))
    if not flags.draw:
        wide = getattr(module, "X64", True) and getattr(flags, "dtype", "") != "float32"
        jax.config.update("jax_enable_x64", wide)
        settings = {key: getattr(flags, key) for key in vars(own.parse_args([]))}
        changed = {key: value for key, value in settings.items() if value != own.get_default(key)}
        mark = "-" + hashlib.sha256(repr(changed).encode()).hexdigest()[:6] if changed else ""
        path = folder / f"{name}-{jax.default_backend()}{mark}.json"
        about = {"experiment": name, "seed": flags.seed, "quick": flags.quick, "flags": settings}
        try:
            file = results.File(path, about)
        except OSError as error:
            parser.error(f"--out must be a folder that can be written: {error}")
        module.measure(Run(flags, file))
        where = f"The figures are in {path}." if file.tables else "These flags choose no figures."
        print(f"\n{results.hardware()}, JAX {jax.__version__}. {where}")
    if hasattr(module, "draw") and (tables := results.read(folder, name)):
        module.draw(tables, folder)
    elif flags.draw:
        sys.exit(f"{folder} has nothing of {name} to draw.")
