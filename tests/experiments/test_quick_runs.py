"""Every experiment in its quick mode, and what the harness makes of it."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments import harness, results, speed
from tests.cases import ROOT

PLOTS = {
    "levenberg": ["levenberg"],
    "large_tables": ["large-tables"],
    **{f"ablations.{a}": [a] for a in ("evidence", "priors", "starts", "optimizers", "forms")},
    **{f"ablations.{a}": [f"{a}-times"] for a in ("jacobians", "loops")},
    "ablations.precision": ["precision", "precision-times"],
    "classic.times": ["whole-fits"],
    "classic.subsets": ["subsets"],
    "classic.surface": ["twoinput"],
    "clustering.wide": ["sum-against-time"],
    "clustering.pictures": ["gap-against-time"] + ["clusters"] * (jax.default_backend() == "cpu"),
}
SAME_FITS = {"ablations.forms", "ablations.jacobians", "ablations.loops"}


def is_finite(cell):
    """Returns whether every number in a cell is finite. Text and None hold no number."""
    numbers = (leaf for leaf in jax.tree.leaves(cell) if not isinstance(leaf, str))
    return all(np.isfinite(number).all() for number in numbers)


@pytest.fixture
def quickly(tmp_path, monkeypatch):
    """Runs an experiment under JAX's usual settings, and gives the files that are there after.

    It fails if a figure is NaN or infinite, which the file would show as an empty cell.
    """
    record = results.File.record
    not_finite = []

    def checked(file, title, row):
        not_finite.extend((title, column) for column in row if not is_finite(row[column]))
        record(file, title, row)

    monkeypatch.setattr(results.File, "record", checked)

    def run(name, *flags):
        try:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                harness.main(name, ["--quick", "--out", str(tmp_path), *flags])
        finally:
            jax.config.update("jax_enable_x64", True)
        assert not_finite == []
        folder = tmp_path / "quick"
        return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}

    return run


@pytest.mark.parametrize("name", harness.NAMES)
def test_a_quick_run_writes_its_figures_and_draws_them(quickly, name, capsys):
    files = quickly(name)
    found = json.loads(files.pop(f"{name}-{jax.default_backend()}.json").read_text())
    assert found["versions"]["jax"] == jax.__version__
    assert found["hardware"] in (printed := capsys.readouterr().out)
    assert set(files) == {f"{plot}.png" for plot in PLOTS.get(name, [])}
    assert found["tables"]
    for title, rows in found["tables"].items():
        assert title in printed
        assert not any(row.get("Failure") for row in rows)
        assert all(any(isinstance(cell, float | list) for cell in row.values()) for row in rows)
        if name in SAME_FITS:  # Or their times would not compare.
            first, *others = (row["Log evidence"] for row in rows)
            assert others == pytest.approx([first] * len(others), rel=1e-6)


@pytest.mark.parametrize(
    "figure",
    [lambda: np.nan, lambda: np.float32("inf"), lambda: jnp.log(0.0), lambda: [np.r_[1, np.nan]]],
)
def test_a_figure_that_is_not_finite_fails_a_quick_run(quickly, monkeypatch, figure):
    row = {"Method": "ours", "Peer": None, "Seconds": 1.0, "Error": figure()}
    monkeypatch.setattr(speed, "measure", lambda run: run.record("Fits", row))
    with pytest.raises(AssertionError, match=r"\[\('Fits', 'Error'\)\]"):
        quickly("speed")


def test_a_peer_without_error_bars_leaves_their_cells_empty(quickly):
    files = quickly("uci", "--methods", "boosting")
    (path,) = files.values()
    (row,) = json.loads(path.read_text())["tables"]["UCI"]
    assert row["RMSE"] > 0
    assert row["Log-likelihood"] is row["95% intervals cover"] is None


def test_a_seed_decides_the_figures_and_the_plots_need_only_those(quickly, capsys):
    def tables(seed, folder=""):
        files = quickly("classic.subsets", "--seed", seed)
        path = files[f"{folder}classic.subsets-{jax.default_backend()}.json"]
        return json.loads(path.read_text())["tables"], files[f"{folder}subsets.png"]

    (first, _), (again, plot), (other, _) = tables("0"), tables("0"), tables("1", "seed-1/")
    assert first == again != other
    drawn = plot.read_bytes()
    plot.unlink()
    plot.with_name("classic.subsets-cut.json").write_text('{"began":')
    assert quickly("classic.subsets", "--draw")["subsets.png"].read_bytes() == drawn
    assert "classic.subsets-cut.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [["no-such-case"], ["--seed", "-1"], ["--rounds", "0"], ["--draw"]]
)
def test_a_mistake_ends_the_run_before_anything_is_written(quickly, flags, tmp_path):
    with pytest.raises(SystemExit) as stop:
        quickly("speed", *flags)
    assert stop.value.code
    assert not list(tmp_path.iterdir())


def test_an_unknown_name_lists_every_experiment_there_is():
    command = [sys.executable, "-m", "experiments", "nothing"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    paths = (p for p in (ROOT / "experiments").rglob("*.py") if "\ndef measure(" in p.read_text())
    names = {".".join(p.relative_to(ROOT / "experiments").with_suffix("").parts) for p in paths}
    assert result.returncode == 1
    assert {line.split()[0] for line in result.stdout.splitlines()[1:]} == names
