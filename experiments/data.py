"""The public data sets. sources.tsv has each file's origin, checksum and credit.

Files come from the folder in JBRNN_DATA where it has them, and are otherwise downloaded into
the user's cache. Both are checked against the checksum. Made-up data is here too.
"""

import concurrent.futures
import csv
import functools
import hashlib
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.io
from PIL import Image
from sklearn import datasets


class Table(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    test_rows: list[np.ndarray]  # One array for each fold or split.
    train_rows: list[np.ndarray] | None = None  # Where they are not all the others.

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each split's training rows and test rows."""
        if self.train_rows is not None:
            return list(zip(self.train_rows, self.test_rows, strict=True))
        return [(np.setdiff1d(np.arange(len(self.y)), test), test) for test in self.test_rows]

    def parts(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Each split's training x and y, and its test x and y."""
        for train, test in self.splits():
            yield self.x[train], self.y[train], self.x[test], self.y[test]

    def first(self, rows: int | None) -> "Table":
        return Table(self.x[:rows], self.y[:rows], [])

    def folds(self) -> np.ndarray:
        """Each row's fold, where the test rows are folds."""
        labels = np.empty(len(self.y), int)
        for label, test in enumerate(self.test_rows):
            labels[test] = label
        return labels


def path(name: str) -> pathlib.Path:
    source, folder = _sources()[name], os.environ.get("JBRNN_DATA")
    if folder and (local := pathlib.Path(folder, name)).exists():
        if hashlib.sha256(local.read_bytes()).hexdigest() != source["sha256"]:
            raise ValueError(f"{local} does not have the checksum in sources.tsv. Replace it.")
        return local
    import pooch

    url = "https://raw.githubusercontent.com/{repo}/{commit}/{path}".format(**source)
    return pathlib.Path(pooch.retrieve(url, source["sha256"], path=pooch.os_cache("jbrnn")))


def files(folder: str) -> list[str]:
    return [file for file in _sources() if file.startswith(folder)]


def twoinput() -> Table:
    frame = _r_objects("twoinput.RData")["twoinput"]
    return Table(_floats(frame[["x1", "x2"]]), _floats(frame["y"]), [])


def wheat(environment: int = 0) -> Table:
    """Grain yield from markers, in one of four environments, with the data's own ten folds."""
    r = _r_objects("wheat.RData")
    return Table(
        _floats(r["wheat.X"]), _floats(r["wheat.Y"])[:, environment], _folds(r["wheat.sets"])
    )


def jersey(matrices: str = "G") -> Table:
    """Milk yield in standard deviations, with the data's own ten folds.

    The inputs are rows of relationship matrices: G is the additive one, and D that of dominance.
    """
    r = _r_objects("Jersey.RData")
    x, y = np.hstack([_floats(r[name]) for name in matrices]), _floats(r["pheno"]["yield_devMilk"])
    return Table(x, y / y.std(), _folds(r["partitions"]))


def mice() -> Table:
    """Body weight from markers, with five random folds."""
    r = _r_objects("mice.RData")
    y = _floats(r["mice.pheno"]["Obesity.EndNormalBW"])
    return Table(_floats(r["mice.X"]), y, _random_folds(len(y), 5))


class Herd(NamedTuple):
    markers: np.ndarray  # Counts of alleles, in a byte each.
    records: pd.DataFrame  # With the traits, and each animal's "fold".
    traits: list[str]
    pedigree: np.ndarray | None = None  # The relationship matrix.


def wheat_lines() -> Herd:
    r = _r_objects("wheat.RData")
    records = pd.DataFrame(_floats(r["wheat.Y"]), columns=(traits := [f"yield{j}" for j in "1245"]))
    records["fold"] = np.array(r["wheat.sets"], int)
    return Herd(np.array(r["wheat.X"], np.int8, order="C"), records, traits, _floats(r["wheat.A"]))


def caged_mice() -> Herd:
    r = _r_objects("mice.RData")
    names = {"Obesity.EndNormalBW": "weight", "GENDER": "sex", "cage": "cage"}
    records = r["mice.pheno"][list(names)].rename(columns=names).reset_index(drop=True)
    records["fold"] = np.arange(len(records)) % 5
    return Herd(np.array(r["mice.X"], np.int8, order="C"), records, ["weight"])


def made_up_herd(animals: int, markers: int) -> tuple[Herd, np.ndarray]:
    """Families of 50 full sibs, with a heritability of a half. Also their true genetic values."""
    generator, counts = np.random.default_rng(0), np.empty((animals, markers), np.int8)
    for start in range(0, animals, 50):
        family = counts[start : start + 50]
        parents = generator.integers(2, size=(4, 1, markers), dtype=np.int8)
        sides = generator.integers(2, size=(2, len(family), markers), dtype=bool)
        family[:] = np.where(sides[0], *parents[:2]) + np.where(sides[1], *parents[2:])
    merit = counts[:, :: max(1, markers // 1000)].astype(float)
    merit = (merit - merit.mean(axis=0)) @ generator.normal(size=merit.shape[1])
    merit /= merit.std()
    records = pd.DataFrame(
        {"y": merit + generator.normal(size=animals), "fold": np.arange(animals) % 2}
    )
    return Herd(counts, records, ["y"]), merit


def leaf_spot() -> Table:
    """Maize lines' ratings for gray leaf spot, 1 to 5, with five random folds.

    The inputs are the location's indicators and then the line's row of the relationship matrix.
    """
    r = _r_objects("GLS.RData")
    frame, kinship = r["phenoOrd"], r["GOrd"]
    lines = {str(name): i for i, name in enumerate(kinship.coords[kinship.dims[0]].values)}
    rows = _floats(kinship)[[lines[str(name)] for name in frame["Stock"]]]
    places = np.unique(frame["Loc"].astype(str), return_inverse=True)[1]
    x = np.column_stack([np.eye(places.max() + 1)[places], rows])
    return Table(x, np.array(frame["rating"], int), _random_folds(len(x), 5))


def breast_cancer() -> Table:
    """Wolberg, Street and Mangasarian's diagnoses, from scikit-learn, with ten random folds."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return Table(x, y, _random_folds(len(y), 10))


def digits() -> Table:
    """Alpaydin and Kaynak's handwritten digits, from scikit-learn, with five random folds."""
    x, y = datasets.load_digits(return_X_y=True)
    return Table(x, y, _random_folds(len(y), 5))


def year() -> Table:
    """Songs' release years: 5,000 training rows and then 2,000 test rows."""
    train, test = (scipy.io.loadmat(path(f"year/sm_{part}.mat")) for part in ("train", "test"))
    x, y = (_floats(np.vstack([train[f"train{a}"], test[f"test{a}"]])) for a in "xy")
    return Table(x, y[:, 0], [np.arange(len(train["trainy"]), len(y))])


def year_subsets() -> Table:
    """Ten random draws of 1,000 of the training rows and 100 of the test rows."""
    table, generator = year(), np.random.default_rng(0)
    train, test = (
        [generator.choice(rows, size, replace=False) for _ in range(10)]
        for rows, size in zip(table.splits()[0], (1000, 100), strict=True)
    )
    return table._replace(train_rows=train, test_rows=test)


def with_noise(table: Table, inputs: int) -> Table:
    """With further inputs that say nothing."""
    noise = np.random.default_rng(0).standard_normal((len(table.y), inputs))
    return table._replace(x=np.hstack([table.x, noise]))


def uci(name: str) -> Table:
    """A regression benchmark with its 20 standard splits."""
    table = np.loadtxt(path(f"uci/{name}.txt"))
    generator, n = np.random.RandomState(1), len(table)
    tests = [generator.permutation(n)[round(0.9 * n) :] for _ in range(20)]
    return Table(table[:, :-1], table[:, -1], tests)


def points(name: str) -> np.ndarray:
    """A clustering benchmark, unscaled as its published sums of squares are."""
    if name in ("pendigit", "letter"):
        return np.loadtxt(path(f"clustering/{name}.txt"), skiprows=1)
    return np.loadtxt(path(f"clustering/{name}.tsp"), skiprows=6, comments="EOF", usecols=(1, 2))


@functools.cache
def images(name: str) -> list[np.ndarray]:
    """The RGB images of "set5", or the 20 of "t91"."""
    paths = [path(file) for file in files(f"{name}/")]
    return [np.asarray(Image.open(file).convert("RGB")) for file in paths]


def made_up(rows: int, inputs: int) -> Table:
    """Normal inputs, and a noisy function of eight directions among them."""
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, inputs))
    signal = np.sin(x @ generator.standard_normal((inputs, 8)) / np.sqrt(inputs)).sum(axis=1)
    return Table(x, signal + generator.standard_normal(rows), [])


def clouds(rows: int, inputs: int, count: int, spread: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Normal clouds about standard normal centres, in float32, and each row's cloud."""
    generator = np.random.default_rng(0)
    middles = generator.standard_normal((count, inputs), np.float32)
    labels = generator.integers(count, size=rows)
    return middles[labels] + spread * generator.standard_normal((rows, inputs), np.float32), labels


def embeddings(rows: int, inputs: int = 128) -> np.ndarray:
    """3,000 overlapping groups of unequal size, whose columns' variances fall as 1 / j."""
    generator, groups = np.random.default_rng(0), 3000
    middles = generator.standard_normal((groups, inputs), np.float32)
    x = middles[(groups * generator.random(rows) ** 2).astype(int)]
    x += 0.7 * generator.standard_normal(x.shape, np.float32)
    return x / np.sqrt(np.arange(1, inputs + 1, dtype=np.float32))[None]


def patches(rows: int, side: int) -> np.ndarray:
    """Distinct square windows of the training images' grey levels, from 0 to 1."""
    greys = (np.asarray(Image.fromarray(each).convert("L")) for each in images("t91"))
    windows = [np.lib.stride_tricks.sliding_window_view(each, (side, side)) for each in greys]
    every = np.concatenate([each.reshape(-1, side * side) for each in windows])
    return np.random.default_rng(0).choice(every, rows, replace=False).astype(np.float32) / 255


def write_large(folder: str, gigabytes: float) -> None:
    """x.npy of about this size, with 25 overlapping clouds in float32, and a noisy y.npy."""
    inputs = 90
    size = min(100_000, max(1, round(gigabytes * 1e9 / (4 * inputs))))  # Of a block of rows.
    rows = max(1, round(gigabytes * 1e9 / (4 * inputs * size))) * size
    x, y = (
        np.lib.format.open_memmap(pathlib.Path(folder, name), "w+", np.float32, shape)
        for name, shape in (("x.npy", (rows, inputs)), ("y.npy", (rows,)))
    )
    middles = np.random.default_rng(0).normal(size=(25, inputs)).astype(np.float32)

    def fill(start: int) -> None:
        generator, here = np.random.default_rng(1 + start), slice(start, start + size)
        block = 4 * generator.random((size, inputs), np.float32) - 2
        x[here] = block = block + middles[generator.integers(25, size=size)]
        y[here] = np.sin(block[:, 0]) + np.tanh(block[:, 1]) + 0.1 * generator.normal(size=size)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows, size)))


def mapped_large(folder: str) -> list[np.ndarray]:
    return [np.load(pathlib.Path(folder, name), mmap_mode="r") for name in ("x.npy", "y.npy")]


def stand_in(name: str) -> Table:
    """What a quick run takes for any table. All have one shape, and so share compilations."""
    x, y, *_ = made_up(60, 2)
    if classes := {"leaf-spot": 3, "breast-cancer": 2, "digits": 3}.get(name):
        y = np.argsort(np.argsort(y)) * classes // len(y)
    return Table(x, y, _random_folds(len(y), 2))


UCI = ["yacht", "energy", "concrete", "kin8nm", "power-plant"]
TABLES: dict[str, Callable[[], Table]] = {
    "twoinput": twoinput,
    "wheat": wheat,
    **{f"wheat-{place}": functools.partial(wheat, place) for place in (1, 2, 3)},
    "jersey": jersey,
    "jersey-both": lambda: jersey("GD"),
    "mice": mice,
    "year": year,
    "year-subsets": year_subsets,
    **{name: functools.partial(uci, name) for name in UCI},
    "concrete+noise": lambda: with_noise(uci("concrete"), 24),
    "leaf-spot": leaf_spot,
    "breast-cancer": breast_cancer,
    "digits": digits,
    "made-up": lambda: made_up(463_715, 90),  # The size of the whole year set.
}


@functools.cache
def _sources() -> dict[str, dict[str, str]]:
    with open(pathlib.Path(__file__).with_name("sources.tsv"), encoding="utf-8") as file:
        return {row["file"]: row for row in csv.DictReader(file, delimiter="\t")}


@functools.cache
def _r_objects(name: str) -> dict[str, Any]:
    import rdata

    with warnings.catch_warnings(action="ignore"):  # The files do not name their encoding.
        return rdata.read_rda(path(name))


def _floats(values: Any) -> np.ndarray:
    return np.ascontiguousarray(values, dtype=np.float64)


def _random_folds(rows: int, count: int) -> list[np.ndarray]:
    return _folds(np.random.default_rng(0).permutation(rows) % count)


def _folds(labels: Any) -> list[np.ndarray]:
    labels = np.ravel(labels)
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]
