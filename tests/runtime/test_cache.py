"""The cache on disk. Forgetting what is in memory stands for a new process."""

import contextlib
import os
import shutil

import jax
import numpy as np
import optax
import pytest

import jbrnn
from jbrnn.core import numerics
from jbrnn.runtime import cache, compiling, device
from tests.cases import ROOT, X, compilations, fit, python, script


@contextlib.contextmanager
def setting(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "_loaded", {})
    return tmp_path / "jbrnn" / "compiled"


def compiles(n=3, dtype=float):
    """Whether a new process would compile. Its answer is right in any case."""
    compiling._loaded.clear()
    program = compiling.program()(numerics.safe_sqrt)
    with cache.enabled(), compilations() as seen:
        np.testing.assert_allclose(program(np.full(n, 4, dtype)), np.full(n, 2))
    return bool(seen)


CHANGES = [
    (cache, "_source_digest", lambda: b"later"),
    (device, "memory", lambda: 1),
    (optax, "__version__", "99.0"),
]


def test_an_entry_is_keyed_by_all_that_decides_its_program(folder, monkeypatch):
    assert compiles()
    assert not compiles()
    assert compiles(n=4)
    assert compiles(dtype=np.float32)
    with jax.default_matmul_precision("bfloat16"):
        assert compiles()
    for owner, name, value in CHANGES:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert compiles()
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        assert compiles()
    assert not compiles()
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("is_folder", [True, False], ids=["the folder", "an entry"])
@pytest.mark.parametrize("fault", ["group", "others", "owner"])
def test_what_another_user_can_change_is_neither_read_nor_written(
    folder, monkeypatch, is_folder, fault
):
    compiles()
    (entry,) = folder.iterdir()
    os.utime(entry, (0, 0))
    content = entry.read_bytes()
    exposed = folder if is_folder else entry
    if fault != "owner":
        exposed.chmod(0o720 if fault == "group" else 0o702)
    elif os.geteuid() == 0:
        os.chown(exposed, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    monkeypatch.setattr(cache.pickle, "loads", pytest.fail)
    assert compiles()
    assert (entry.read_bytes(), entry.stat().st_mtime) == (content, 0)
    if is_folder:
        compiles(n=4)
        assert list(folder.iterdir()) == [entry]


@pytest.mark.parametrize("programs_before", [0, 1])
def test_no_program_is_saved_once_the_source_has_changed(folder, tmp_path, programs_before):
    """The edit keeps the file's size and date, as an installer's may."""
    shutil.copytree(ROOT / "jbrnn", tmp_path / "copy" / "jbrnn")
    result = python(
        f"import os, pathlib, sys; sys.path.insert(0, {str(tmp_path / 'copy')!r})\n"
        "import numpy as np; from jbrnn.core import numerics\n"
        "from jbrnn.runtime import cache, compiling\n"
        "def run(n):\n"
        "    with cache.enabled(): compiling.Program(numerics.safe_sqrt)(np.ones(n))\n"
        f"for n in range({programs_before}): run(n + 1)\n"
        "file = pathlib.Path(numerics.__file__); before = file.stat()\n"
        "file.write_text(file.read_text().replace('jnp.sqrt', 'jnp.cbrt'))\n"
        "os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))\n"
        "run(9)"
    )
    assert result.returncode == 0, result.stderr
    assert len(list(folder.glob("*"))) == programs_before


@pytest.mark.parametrize(
    "damage",
    [lambda a: b"", lambda a: a[: len(a) // 2], lambda a: a[:-99] + bytes([a[-99] ^ 1]) + a[-98:]],
    ids=["empty", "half written", "one bit"],
)
def test_a_damaged_entry_is_replaced_silently(folder, damage, capfd):
    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiles()
    assert not compiles()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("level", "is_logged"), [("0", True), ("1", False)])
def test_loading_leaves_xlas_log_as_the_user_set_it(monkeypatch, level, is_logged):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", level)
    monkeypatch.setenv("TF_CPP_VMODULE", "hlo_pass_pipeline=1")
    result = python(
        "import jax; from jbrnn.runtime import xla_log\n"
        "with xla_log.without_false_alarms(): pass\n"
        "jax.jit(jax.numpy.sin)(1.0)"
    )
    assert result.returncode == 0, result.stderr
    assert ("hlo_pass_pipeline" in result.stderr) == is_logged


def test_an_entry_under_another_name_is_not_used(folder):
    compiles(), compiles(n=4)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles() != compiles(n=4)


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.parent.touch()
    assert compiles()
    assert compiles()


def test_jaxs_settings_move_it_limit_it_and_turn_it_off(folder, tmp_path):
    with setting("jax_enable_compilation_cache", False):
        assert compiles()
    assert not folder.exists()
    with setting("jax_compilation_cache_dir", str(tmp_path / "moved")):
        assert cache.entry("a call").parent == tmp_path / "moved" / "jbrnn" / "compiled"
    compiles()
    (oldest,) = folder.iterdir()
    os.utime(oldest, (0, 0))
    with setting("jax_compilation_cache_max_size", oldest.stat().st_size * 3 // 2):
        compiles(n=4)
    assert not compiles(n=4)
    assert not oldest.exists()


def test_a_program_from_jaxs_own_cache_is_not_saved_without_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    result = python(
        "import jax, shutil, numpy as np; from jbrnn.core import numerics\n"
        "from jbrnn.runtime import cache, compiling\n"
        "for step in range(3):\n"
        "    with cache.enabled(): print(compiling.Program(numerics.safe_sqrt)(np.full(1, 4.0)))\n"
        "    compiling._loaded.clear(), jax.clear_caches()\n"
        f"    if step == 0: shutil.rmtree({str(tmp_path / 'jbrnn')!r})"
    )
    assert (result.stdout, result.stderr) == ("[2.]\n" * 3, "")
    assert list(tmp_path.glob("jbrnn/compiled/*"))


@pytest.mark.skipif(not device.on_cpu(), reason="Only a CPU uses LAPACK.")
def test_loading_links_what_the_program_calls_whatever_its_bytes_show(folder, monkeypatch):
    """XLA may compress an executable, which would hide the names in it."""
    linked = []
    monkeypatch.setitem(cache._LIBRARIES, "lapack", lambda: linked.append(function))
    monkeypatch.setattr(cache.serialize_executable, "serialize", lambda _: (b"", None, None))
    folder.mkdir(0o700, parents=True)
    for function in (jax.numpy.linalg.cholesky, jax.numpy.sin):
        cache.compile_into(folder / "entry", jax.jit(function).lower(np.eye(3)))
        cache.load(folder / "entry")
    assert linked == [jax.numpy.linalg.cholesky]


def test_a_call_with_many_containers_has_an_entry():
    assert cache.entry([(frozenset([i]), {i: [{}]}) for i in range(200)])


def test_a_users_code_is_never_kept(folder):
    """It may be edited between two runs, under the same name."""
    model = fit()
    for network in ({"activation": lambda a: a}, {"activation": compiles}):
        own = jbrnn.networks.dense.Dense((4,), **network)
        assert cache.entry(own) is None
    assert cache.entry(jax.tree.structure(model))
    jbrnn.predict(model, X)
    assert not folder.exists()


RUNS = """
import contextlib, io, os, sys, jax
from jbrnn.cli import app
from jbrnn.sklearn import BRNNRegressor
import numpy as np
os.chdir({folder!r})
events, rng = [], np.random.default_rng(0)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
table = rng.uniform(size=({rows}, 3)) @ [[1, 0, 1], [0, 1, 1], [0, 0, 1]]
np.savetxt("t.csv", table, delimiter=",", header={header!r}, comments="")
np.savetxt("new.csv", np.resize(table, ({new}, 3)), delimiter=",", header={header!r}, comments="")
for line in (
    "fit t.csv --target last --neurons 2 --out m.npz",
    "predict m.npz new.csv --out p.csv",
    "cv t.csv --target last --neurons 2 --folds 3",
    "cluster t.csv -k 2 --quick --model c.npz",
    "predict c.npz new.csv --out p.csv",
):
    assert app.run(line.split()) == 0
BRNNRegressor(neurons=2).fit(table[:, :2], table[:, 2]).predict(np.ones(({new}, 2)), True)
print(sum("/compile/" in event for event in events))
"""


def test_a_new_process_with_a_similar_table_traces_and_compiles_nothing(folder, tmp_path):
    def events(**table):
        result = script(RUNS.format(folder=str(tmp_path), **table))
        assert (result.returncode, result.stderr) == (0, "")
        return int(result.stdout.split()[-1])

    assert events(rows=300, new=1, header="a,b,c") > 0
    assert events(rows=291, new=5000, header="u,v,w") == 0
