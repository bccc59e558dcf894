"""The package's layers, and the examples in its documentation."""

import ast
import re
import shlex
import sys

import pytest

from jbrnn.cli import app
from tests.cases import ROOT, python

FLOORS = {"core": 1, "networks": 2, "brnn": 3, "xcm": 3, "baselines": 3, "upscale": 3}
FLOORS |= {"compat": 4, "likelihoods": 4, "storage": 4, "distributed": 5}
FLOORS |= {"sklearn": 6, "plot": 6, "cli": 6}
BASE = {"jax", "optax", "numpy", "chex"} | sys.stdlib_module_names
BASE_PAGES = "fitting", "models", "choosing", "r", "clustering", "baselines"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", [part for part in FLOORS if FLOORS[part] < 6])
def test_a_floor_imports_only_what_lies_under_it(part):
    paths = [*ROOT.glob(f"jbrnn/{part}/**/*.py"), *ROOT.glob(f"jbrnn/{part}.py")]
    assert paths
    for path in paths:
        for package, *inner in imports(path):
            if package == "jbrnn":
                assert inner[0] == part or FLOORS[inner[0]] < FLOORS[part], path
            else:
                assert package in BASE, path


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in BASE_PAGES)])
def test_the_examples_run_without_any_extra(page, monkeypatch):
    if page == "README.md":  # This one is compiled as a user's is.
        monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
        monkeypatch.delenv("XLA_FLAGS", raising=False)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    hidden = "import sys; sys.modules.update(dict.fromkeys(['typer', 'sklearn', 'pandas']))"
    result = python("\n".join([hidden, *blocks]))
    assert blocks
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "page", ["command", "genomic", "estimators", "plots", "format", "distributed", "upscaling"]
)
def test_the_examples_with_extras_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text, names = (ROOT / "docs" / f"{page}.md").read_text(), {}
    blocks = re.findall(r"```(python|console)\n(.*?)```", text, re.DOTALL)
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(block, names)
        else:
            for line in block.splitlines():
                assert app.run(shlex.split(line.removeprefix("$ jbrnn"))) == 0, line
