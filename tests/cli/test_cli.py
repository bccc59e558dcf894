import re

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


def test_the_version_and_a_bad_flag():
    assert CliRunner().invoke(app, ["--version"]).output == f"jbrnn {jbrnn.__version__}\n"
    assert CliRunner().invoke(app, ["demo", "--seed", "-1"]).exit_code == 2
