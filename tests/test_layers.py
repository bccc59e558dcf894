"""The layers of docs/architecture.md: each imports only from those under it."""

import ast
import graphlib
import re
import sys

import pytest

from tests.cases import ROOT

TABLE = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
LAYERS = {part: int(layer) for layer, parts in TABLE for part in re.findall(r"`(\w+)", parts)}
# Only these may import `jbrnn` whole, or an optional package.
HOST_SIDE = {"tables", "pipeline", "sklearn", "mixed", "plot", "cli"}
BASE = {"jax", "jaxlib", "optax", "numpy", "chex"} | sys.stdlib_module_names


OPTIONAL = {"tqdm", "threadpoolctl"}  # The base install does without them.


def sources(part="*"):
    return [*ROOT.glob(f"jbrnn/{part}/**/*.py"), *ROOT.glob(f"jbrnn/{part}.py")]


def faults(part, source):
    """The imports that a module of this part may not have."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]

    def allowed(package, inner="", *_):
        if package == "jbrnn" and inner in LAYERS:
            return inner == part or LAYERS[inner] < LAYERS[part]
        return package in BASE | OPTIONAL or (part in HOST_SIDE and package != "")

    return [name for name in names if not allowed(*name.split("."))]


def test_every_part_has_a_layer():
    parts = {path.relative_to(ROOT / "jbrnn").parts[0].removesuffix(".py") for path in sources()}
    assert parts - {"__init__"} == set(LAYERS)


@pytest.mark.parametrize("part", LAYERS)
def test_a_layer_imports_only_what_lies_under_it(part):
    found = {path.name: faults(part, path.read_text()) for path in sources(part)}
    assert not any(found.values()), found


@pytest.mark.parametrize(
    ("part", "line"),
    [
        ("core", "from jbrnn.networks import dense"),
        ("brnn", "def late():\n    from jbrnn import xcm"),
        ("brnn", "import jbrnn"),
        ("storage", "import pandas"),
        ("plot", "from jbrnn.cli import app"),
        ("plot", "from ..cli import app"),
    ],
)
def test_a_breach_is_found(part, line):
    assert faults(part, line)


def test_only_one_module_calls_collectives():
    call = re.compile(r"lax\.(psum|pmean|pmax|pmin|all_gather|all_to_all|ppermute)\(")
    assert [path.name for path in sources() if call.search(path.read_text())] == ["axes.py"]


def test_only_five_modules_depend_on_jaxs_internals():
    use = re.compile(r"jax\.extend|jax\._src|eval_jaxpr|make_jaxpr|\.eqns\b")
    users = {path.name for path in sources() if use.search(path.read_text())}
    assert users == {"jaxprs.py", "derivatives.py", "probing.py", "process.py", "inputs.py"}


def test_the_engine_knows_no_part_of_a_model():
    imports = re.compile(r"from jbrnn\.(\w+)")
    found = {name for path in sources("lm") for name in imports.findall(path.read_text())}
    assert found <= {"core", "linalg", "lm", "runtime"}


def test_tables_know_no_model_and_nothing_under_the_command_knows_a_flag():
    imports = re.compile(r"from jbrnn\.(?!core|runtime|tables)([\w.]+) import (\w+)")
    used = {
        ".".join(pair) for path in sources("tables") for pair in imports.findall(path.read_text())
    }
    assert {name.split(".")[1] for name in used} == {"pedigrees"}
    flag = re.compile(r"(?<!plink )(?<![\w-])--[a-z]")
    assert not [
        p.name for p in sources("tables") + sources("pipeline") if flag.search(p.read_text())
    ]


@pytest.mark.parametrize("part", ["cli", "sklearn"])
def test_the_interfaces_fit_tables_only_through_the_pipeline(part):
    call = re.compile(r"\b(jbrnn|brnn|xcm|distributed)\.(fit|cluster)\b(?!`)")
    assert not [path.name for path in sources(part) if call.search(path.read_text())]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """A name that is imported counts as its own module if it is one, and else as its source's."""
    modules = {module_name(path): ast.parse(path.read_text()) for path in sources()}
    del modules["jbrnn"]  # It imports nothing until it is asked.
    imported = {name: set() for name in modules}
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                for inner in (f"{node.module}.{alias.name}" for alias in node.names):
                    imported[name].add(inner if inner in modules else node.module)
    assert "jbrnn.latent.interface" in imported["jbrnn.inference.reml"]
    graphlib.TopologicalSorter(imported).prepare()


def private_reads(source):
    """The private names that a module reads of other objects, and does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    defined |= {getattr(node, "id", None) or getattr(node, "attr", None) for node in stored}
    read = {node.name for node in nodes if isinstance(node, ast.alias)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            read.add(node.attr)
    of_python = {"_replace", "_make", "_asdict", "_fields", "_field_defaults", "_exit", "_Pickler"}
    return {name for name in read - defined - of_python if re.match("_[a-zA-Z]", name)}


def test_no_module_reads_the_private_attributes_of_another():
    assert private_reads("from a import _b\nmodel._process.x") == {"_b", "_process"}
    reads = {module_name(path): private_reads(path.read_text()) for path in sources()}
    assert {name: names for name, names in reads.items() if names} == {}
