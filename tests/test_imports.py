"""What is imported when. A command's start is mostly its imports."""

import importlib
import pkgutil

import pytest

import jbrnn
from jbrnn.cli import flags
from jbrnn.cli.commands import cluster, upscale
from tests.cases import python

PACKAGES = ["jbrnn", *(f"jbrnn.{m.name}" for m in pkgutil.iter_modules(jbrnn.__path__) if m.ispkg)]
STATUSES = {
    0: ["--help", "--version", "fit --help", "upscale apply --help"],
    2: ["", "fit t.csv --wrong", "cv t.csv --seed -1", "cluster t.csv -k few"],
    1: [
        *(f"fit t.csv --{flag} wrong" for flag in ("neurons", "kernel", "activation", "decimal")),
        *(f"fit t.csv --{flag} absent" for flag in ("test", "resume", "pedigree", "out")),
        *("fit absent", "fit t.bed", "cv t.csv:part absent", "cluster absent -k 2"),
        *("predict absent t.csv", "upscale train absent --out f.npz", "upscale apply t.csv absent"),
    ],
}


def imported(code):
    result = python(f"{code}\nimport sys; print(*sys.modules)")
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_help_and_mistakes_need_no_heavy_package(tmp_path):
    (tmp_path / "t.csv").touch()
    (tmp_path / "t.bed").touch()
    found = imported(
        f"import os; from jbrnn.cli import app; os.chdir({str(tmp_path)!r})\n"
        f"for status, lines in {STATUSES}.items():\n"
        "    for line in lines: assert app.run(line.split()) == status, line"
    )
    assert not found & {"jax", "numpy", "pandas", "pyarrow", "rich", "PIL"}


def test_the_flags_repeat_the_librarys_choices():
    assert tuple(jbrnn.networks.dense.ACTIVATIONS) == flags.ACTIVATIONS
    assert cluster.METRICS == jbrnn.xcm.metrics.NAMES
    assert cluster.Cluster.starts == jbrnn.xcm.Options.starts
    assert upscale.WINDOWS == jbrnn.upscale.blocks.WINDOWS


def test_a_bare_import_loads_no_heavy_package():
    modules = imported("import jbrnn; jbrnn.tables, dir(jbrnn)")
    assert not modules & {"jax", "numpy"}


@pytest.mark.parametrize("name", PACKAGES)
def test_every_listed_name_is_there(name):
    package = importlib.import_module(name)
    assert {*getattr(package, "__all__", ())} <= {*dir(package)}
    assert all(hasattr(package, each) for each in dir(package))
    assert not hasattr(package, "no_such_name")


def test_reading_an_ordinary_table_needs_no_pandas(tmp_path):
    rows = range(1, 30)
    (tmp_path / "numbers.csv").write_text("a,b\n" + "".join(f"{i % 7},{i / 8}\n" for i in rows))
    (tmp_path / "words.csv").write_text("id,a\n" + "".join(f"r{i},g{i % 3}\n" for i in rows))
    found = imported(
        f"import os, sys, numpy as np; os.chdir({str(tmp_path)!r})\n"
        "from jbrnn.cli.work import cluster, fit, predict\n"
        "from jbrnn.pipeline import columns, roles, table_clusters\n"
        "from jbrnn.tables import dialect\n"
        "from jbrnn.tables.io import reading\n"
        "for name in 'numbers.csv', 'words.csv':\n"
        "    assert 'pyarrow.compute' not in sys.modules\n"
        "    table = reading.table(name, dialect.Dialect())\n"
        "    encoder = columns.inputs_of(table, roles.Roles())\n"
        "    table_clusters.Points.of(table, encoder, np.ones(29))"
    )
    unused = {
        "pandas",
        "optax",
        "xopen",
        "clevercsv",
        "pyarrow.parquet",
        "sklearn",
        "matplotlib",
        "PIL",
    }
    assert not found & unused
