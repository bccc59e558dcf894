"""The documentation: its examples, its links and its reference."""

import importlib
import inspect
import re
import shlex

import pytest

import jbrnn
from jbrnn.cli import app
from tests.cases import ROOT, python

BASE_PAGES = "fitting", "jax", "models", "choosing", "r", "clustering", "baselines"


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


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def test_the_readme_lists_every_page_and_troubleshooting_every_status():
    readme, advice = PAGES[0].read_text(), (ROOT / "docs/troubleshooting.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [status.name for status in jbrnn.Status if f"`{status.name}`" not in advice] == []


def signature(name, thing):
    """Without annotations, and with `Options()` for the default options."""

    def shown(p):
        if p.default is p.empty:
            return "**" * (p.kind == p.VAR_KEYWORD) + p.name
        default = f"{p.default:g}" if isinstance(p.default, float) else repr(p.default)
        return f"{p.name}=" + ("Options()" if p.name == "options" else default.replace("'", '"'))

    own = list(inspect.signature(thing).parameters.values())
    parts, kinds = list(map(shown, own)), [p.kind for p in own]
    if inspect.Parameter.KEYWORD_ONLY in kinds:
        parts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return f"{name}({', '.join(parts)})"


def test_the_reference_has_every_public_name_and_every_functions_signature():
    sections = re.split(r"^## `(.*)`$", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)
    found = dict(zip(sections[1::2], sections[2::2], strict=True))
    inner = [name for name in jbrnn.__all__ if inspect.ismodule(getattr(jbrnn, name))]
    assert set(found) == {"jbrnn", *(f"jbrnn.{name}" for name in [*inner, "sklearn", "plot"])}
    for title, text in found.items():
        module = importlib.import_module(title)
        for name in set(module.__all__) - set(inner if module is jbrnn else ()):
            thing = getattr(module, name)
            if module is jbrnn or thing is not getattr(jbrnn, name, None):
                wanted = signature(name, thing) + "`" if inspect.isfunction(thing) else name
                assert f"`{wanted}" in text, (title, wanted)
