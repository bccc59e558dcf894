import os
import pathlib
import re

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import jbrnn
from jbrnn.cli import piston
from jbrnn.cli.app import app
from tests.cases import python


@pytest.mark.parametrize("seed", [0, 1])
def test_the_demo_beats_boosting_with_intervals_that_hold_and_keeps_a_users_file(run, seed):
    def numbers(label):
        line = next(line for line in outcome.out.splitlines() if line.startswith(label))
        return [float(number) for number in re.findall(r"\d+\.?\d*", line)]

    pathlib.Path("jbrnn-demo.png").write_text("mine")
    outcome = run(f"demo --seed {seed}")
    assert (outcome.status, outcome.err) == (0, "")
    assert "simulate" in outcome.out

    (floor,), (ours,) = numbers("  the exact formula"), numbers("  jbrnn")
    (boosting,), (line,) = numbers("  gradient boosting"), numbers("  least squares")
    assert floor == pytest.approx(10, rel=0.05)
    assert floor < ours < 0.65 * boosting
    assert boosting < 0.3 * line
    assert 92 <= numbers("jbrnn's 95% intervals")[1] <= 98
    for name in piston.RANGES:
        exact, estimated = numbers(f"  {name}")
        assert estimated == pytest.approx(exact, abs=4)

    assert pathlib.Path("jbrnn-demo.png").read_text() == "mine"
    assert outcome.out.endswith("Wrote the picture to jbrnn-demo2.png\n")
    with Image.open("jbrnn-demo2.png") as picture:
        assert np.asarray(picture).std() > 0


def test_the_demos_piston_is_a_mass_on_a_spring_and_a_cushion_of_gas():
    pistons, _ = piston.measure(np.random.default_rng(0), 5)
    for row, time in zip(pistons.to_numpy(), piston.cycle_time(pistons), strict=True):
        mass, area, gas_volume, spring, pressure, outside, inside = row
        # At rest, the gas's pressure balances the air, the load and the spring.
        energy = pressure * gas_volume * outside / inside
        load = pressure * area + 19.62 * mass - spring * gas_volume / area
        volume = np.roots([spring / area, load, -energy * area]).max()
        frequency = np.sqrt((spring + energy * (area / volume) ** 2) / mass) / (2 * np.pi)
        assert time == pytest.approx(1000 / frequency)


def test_the_demo_refuses_a_picture_that_it_cannot_write_before_it_fits(run, monkeypatch):
    assert "folder that does not exist" in run("demo --plot absent/a.png").err
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    outcome = run("demo")
    assert (outcome.status, outcome.out) == (1, "")
    assert "may not be written in this folder" in outcome.err


def test_without_the_extra_the_command_says_how_to_install_it():
    result = python("import sys; sys.modules['typer'] = None; import jbrnn.cli; jbrnn.cli.main()")
    assert result.returncode == 1
    assert 'pip install ".[cli]"' in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("moment", "status"),
    [
        ("sys.addaudithook(lambda event, a: event == 'import' and a[0] == 'jax' and press())", -2),
        ("from jbrnn.cli import app; app.run = lambda _: weakref.finalize(set(), press)", 130),
    ],
    ids=["while JAX is imported", "in a finalizer"],
)
def test_ctrl_c_is_never_lost(moment, status, tmp_path):
    result = python(
        "import signal, sys, weakref, _jbrnn_command\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sys.argv[1:] = ['demo', '--plot', {str(tmp_path / 'demo.png')!r}]\n"
        "def press(): signal.raise_signal(signal.SIGINT)\n"
        f"{moment}\n"
        "_jbrnn_command.main()"
    )
    assert (result.returncode, result.stderr) == (status, "")


def test_the_version_and_a_bad_flag():
    assert CliRunner().invoke(app, ["--version"]).output == f"jbrnn {jbrnn.__version__}\n"
    assert CliRunner().invoke(app, ["demo", "--seed", "-1"]).exit_code == 2


@pytest.mark.parametrize("flag", ["--noise", "--exposure"])
def test_cluster_refuses_the_flags_of_a_target(run, flag):
    outcome = run(f"cluster points.csv -k 2 {flag} a")
    assert outcome.status == 2
    assert f"No such option: {flag}" in outcome.err
