"""The documentation: its examples, its links and its reference."""

import importlib
import inspect
import re
import shlex

import pytest

import jbrnn
import jbrnn.plot
import jbrnn.tables
from jbrnn.cli import app
from tests.cases import ROOT, script

BASE_PAGES = "fitting", "jax", "models", "r", "clustering", "extending", "kernels"
BASE_PAGES += ("least-squares", "sparse", "posterior", "baselines", "processes", "large-tables")
WITHOUT_EXTRAS = "import sys; sys.modules.update(dict.fromkeys(['typer', 'sklearn', 'pandas']))"


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return blocks


@pytest.mark.parametrize("index", range(len(examples("README.md"))))
def test_each_example_of_the_readme_runs_alone(index, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # These are compiled as a user's are.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    block = examples("README.md")[index]
    needs_an_extra = "sklearn" in block or "mixed" in block
    result = script(block if needs_an_extra else f"{WITHOUT_EXTRAS}\n{block}")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", BASE_PAGES)
def test_the_examples_run_without_any_extra(page, tmp_path):
    move = f"import os, jbrnn; os.chdir({str(tmp_path)!r})"
    result = script("\n".join([WITHOUT_EXTRAS, move, *examples(f"docs/{page}.md")]))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "page",
    [
        *("command", "tables", "genomic", "mixed", "format", "distributed", "baselines"),
        *("api", "method", "troubleshooting", "waiting"),
    ],
)
def test_the_examples_with_extras_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text, names = (ROOT / "docs" / f"{page}.md").read_text(), {}
    if page == "baselines":  # The rest runs above: optax's Adam needs standard promotion.
        text = text.partition("## Upscaling images")[2]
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

    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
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
    """Without annotations, and with `Options()` and `Method()` for those defaults."""

    def shown(p):
        if p.default is p.empty:
            return "**" * (p.kind == p.VAR_KEYWORD) + p.name
        default = f"{p.default:g}" if isinstance(p.default, float) else repr(p.default)
        default = default.replace("Ellipsis", "...")
        plain = p.name not in ("options", "method")
        return f"{p.name}=" + (default.replace("'", '"') if plain else f"{p.name.title()}()")

    own = list(inspect.signature(thing).parameters.values())
    parts, kinds = list(map(shown, own)), [p.kind for p in own]
    if inspect.Parameter.KEYWORD_ONLY in kinds:
        parts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return f"{name}({', '.join(parts)})"


def test_the_reference_has_every_public_name_and_every_functions_signature():
    sections = re.split(r"^## `(.*)`$", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)
    found = dict(zip(sections[1::2], sections[2::2], strict=True))
    inner = [name for name in jbrnn.__all__ if inspect.ismodule(getattr(jbrnn, name))]
    assert set(found) == {
        "jbrnn",
        *(f"jbrnn.{name}" for name in [*inner, "tables", "mixed", "sklearn", "plot"]),
    }
    for title, text in found.items():
        module = importlib.import_module(title)
        for name in set(module.__all__) - set(inner if module is jbrnn else ()):
            thing = getattr(module, name)
            if module is jbrnn or thing is not getattr(jbrnn, name, None):
                wanted = signature(name, thing) + "`" if inspect.isfunction(thing) else name
                assert f"`{wanted}" in text, (title, wanted)


MODULES = [
    jbrnn,
    jbrnn.mixed,
    jbrnn.plot,
    jbrnn.tables,
    *filter(inspect.ismodule, (getattr(jbrnn, a) for a in jbrnn.__all__)),
]
PUBLIC = {getattr(module, name) for module in MODULES for name in module.__all__}


def test_every_public_functions_docstring_has_its_arguments_and_its_result():
    for function in filter(inspect.isfunction, PUBLIC):
        arguments, returns, _ = function.__doc__.partition("Args:")[2].partition("Returns:")
        named = set(re.findall(r"\w+", arguments))
        assert returns, function
        assert set(inspect.signature(function).parameters) <= named, function


def test_the_ablations_and_the_examples_of_extending_use_public_names_only():
    public = {module.__name__: module.__all__ for module in MODULES}
    for path in [ROOT / "docs/extending.md", *ROOT.glob("experiments/ablations/*.py")]:
        text = re.sub(r"from (jbrnn\S*) import ", r"\1.", path.read_text())
        assert not re.search(r"\._(?!replace|_)", text), path
        for dotted in re.findall(r"\b(?:jbrnn|lm)(?:\.\w+)+", text):
            module, *names = re.sub("^lm", "jbrnn.lm", dotted).split(".")
            for name in names:
                assert name in public.get(module, [name]), (path, dotted)
                module += f".{name}"
