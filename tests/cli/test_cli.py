import re

import pytest
from typer.testing import CliRunner

import jbrnn
from jbrnn.cli.app import app
from tests.cases import python


def test_the_demo_is_level_with_least_squares_and_calibrated():
    result = python("import sys, jbrnn.cli; sys.argv[1:] = ['demo']; jbrnn.cli.main()")
    assert result.returncode == 0, result.stderr

    def figure(label):
        return float(re.search(rf"{label} +([\d.]+)", result.stdout)[1])

    assert figure("jbrnn") < 1.03 * figure("least squares") < 0.8 * figure("training mean")
    assert 92 <= figure("patients:") <= 98
    assert "converged" in result.stdout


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
def test_ctrl_c_is_never_lost(moment, status):
    result = python(
        "import signal, sys, weakref, _jbrnn_command\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.argv[1:] = ['demo']\n"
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
