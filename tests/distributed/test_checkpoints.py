"""A fit that is cut off goes on from its checkpoint to the result that it would have had."""

import dataclasses
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbrnn
from jbrnn import distributed, lm, xcm
from jbrnn.brnn.arguments import parse
from jbrnn.distributed import Stream
from jbrnn.distributed.checkpoints import Checkpoint
from jbrnn.distributed.network_checkpoints import identity
from jbrnn.distributed.processes import Processes
from jbrnn.likelihoods import Ordinal, StudentT
from tests import parts
from tests.distributed.shared import BRIEF, KEY, SETTINGS, X, Y, alone, assert_same, clusters_alone

SAMPLES = pathlib.Path(__file__).parent / "format1"


class Cut(Exception):
    pass


def fit(path, x=X, key=KEY, **settings):
    stream = Stream(x, Y, batch=20)
    kept = {"checkpoint": path, "checkpoint_seconds": 0, "devices": 1}
    return distributed.fit(key, stream, **kept | SETTINGS | settings)


def cluster(path):
    kept = {"checkpoint": path, "checkpoint_seconds": 0, "devices": 1}
    return distributed.cluster(KEY, Stream(X, batch=20), 4, options=BRIEF, **kept)


def cut_off(epochs, evidence):
    if epochs >= 3:
        raise Cut


def test_a_network_goes_on_where_it_was_cut_off(tmp_path):
    path, heard = tmp_path / "fit.npz", []
    with pytest.raises(Cut):
        fit(path, progress=cut_off)
    assert_same(fit(path, progress=lambda epochs, _: heard.append(epochs)), alone())
    assert heard[0] == 3
    assert_same(fit(path), alone())  # From the finished state.
    assert [each.name for each in tmp_path.iterdir()] == ["fit.npz"]


def test_the_limit_and_the_place_may_change(tmp_path):
    path = tmp_path / "fit.npz"
    fit(path)
    longer = SETTINGS | {"options": jbrnn.Options(epochs=14)}
    actual = distributed.fit(KEY, X, Y, checkpoint=path, **longer)
    assert actual.epochs == 14
    np.testing.assert_allclose(actual.history.objective[:12], alone().history.objective)
    with pytest.raises(ValueError, match="at epoch 14, past the 12"):
        fit(path)


def test_clusters_go_on_without_searching_again(tmp_path, monkeypatch):
    write = Checkpoint.write

    def write_and_stop(*arguments, **settings):
        write(*arguments, **settings)
        raise Cut

    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "write", write_and_stop)
        with pytest.raises(Cut):
            cluster(tmp_path / "fit.npz")
    expected = clusters_alone()
    monkeypatch.setattr(xcm.program, "start", None)
    assert_same(cluster(tmp_path / "fit.npz"), expected)


@pytest.mark.parametrize(
    ("changes", "differing"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"x": np.where(X[5, 1] == X, 0, X)}, "rows"),
        ({"x": X[::-1]}, "rows"),
        ({"options": dataclasses.replace(SETTINGS["options"], warmup=2)}, "options"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_fits_checkpoint_is_refused_and_kept(tmp_path, changes, differing):
    path = tmp_path / "fit.npz"
    fit(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=rf"differs in its {differing}\."):
        fit(path, **changes)
    assert path.read_bytes() == before


def options(**changes):
    return {"options": dataclasses.replace(SETTINGS["options"], **changes)}


class Normal(parts.Normal):
    """Other code under a name that is taken."""

    def mean(self, f, noise):
        return f + 1


GROUPS = {"a": [0], "b": [1, 2]}
SWAPPED = {"a": [2], "b": [0, 1]}


@pytest.mark.parametrize(
    ("first", "second", "differing"),
    [
        ({"groups": GROUPS}, {"groups": SWAPPED}, "network"),
        (
            {"prior": jbrnn.Layers(("a", "b"), "c")},
            {"prior": jbrnn.Layers("a", ("b", "c"))},
            "prior",
        ),
        ({"prior": parts.Sparse(1)}, {"prior": parts.Sparse(2)}, "prior"),
        ({"likelihood": StudentT(3)}, {"likelihood": StudentT(3.000001)}, "likelihood"),
        ({"likelihood": parts.Normal()}, {"likelihood": Normal()}, "likelihood's code"),
        ({}, {"standardize": False}, "standardize"),
        ({}, {"alpha": 2}, "alpha"),
        ({"beta": 2}, {}, "beta"),
        ({}, {"solver": parts.MeanField()}, "solver"),
        ({}, options(damping=lm.Nielsen(mu=3)), "damping"),
        (*(options(stopping=lm.Tolerance(a)) for a in (1e-3, 1e-4)), "stopping"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_whatever_decides_a_fit_is_in_its_identity(tmp_path, first, second, differing):
    checkpoint = Checkpoint(Processes.of(1), tmp_path / "fit.npz", 0)

    def identify(settings):
        checkpoint.identity = identity(parse(KEY, X, Y, **SETTINGS | settings)[0])

    identify(first)
    checkpoint.write(lambda: ("one", np.ones(())))
    assert checkpoint.read("one") == 1
    identify(second)
    with pytest.raises(ValueError, match=rf"differs in its {differing}\."):
        checkpoint.read("one")


def test_the_states_of_a_users_parts_are_kept(tmp_path):
    settings = options(damping=parts.Diagonal(), stopping=lm.Tolerance())
    with pytest.raises(Cut):
        fit(tmp_path / "fit.npz", progress=cut_off, **settings)
    assert_same(fit(tmp_path / "fit.npz", **settings), fit(tmp_path / "unbroken.npz", **settings))


def test_other_code_under_the_same_name_is_refused(tmp_path):
    kept = {"checkpoint": tmp_path / "fit.npz", "devices": 1}
    distributed.fit(KEY, X, Y, activation=lambda z: jnp.tanh(z), **kept, **SETTINGS)
    with pytest.raises(ValueError, match=r"differs in its groups or code"):
        distributed.fit(KEY, X, Y, activation=lambda z: jnp.sin(z), **kept, **SETTINGS)


def test_other_files_are_refused_and_kept(tmp_path):
    model = tmp_path / "model.npz"
    jbrnn.save(model, alone())
    text = tmp_path / "notes.txt"
    text.write_text("mine")
    for path, message in (model, "not a checkpoint"), (text, "not a file that"):
        with pytest.raises(ValueError, match=message):
            fit(path)
    assert text.read_text() == "mine"
    with pytest.raises(ValueError, match="folder that can be written"):
        fit(tmp_path / "absent" / "fit.npz")
    with pytest.raises(ValueError, match="it is a checkpoint"):
        jbrnn.load(SAMPLES / "network.npz")


def test_saved_samples_still_resume(tmp_path, monkeypatch):
    """They were cut off after 3 epochs, and after 1 of Lloyd's steps."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    saved = np.load(SAMPLES / "network.npz")["log"]
    model = fit(tmp_path / "network.npz")
    np.testing.assert_array_equal(model.history.objective[:3], saved[:, 0])
    assert model.epochs == 12
    assert model.rmse < model.history.rmse[2]
    monkeypatch.setattr(xcm.program, "start", None)
    clusters = cluster(tmp_path / "clusters.npz")
    assert clusters.status == jbrnn.Status.CONVERGED
    assert clusters.rounds == np.load(SAMPLES / "clusters.npz")["rounds"] == 2


def test_a_genetic_searchs_checkpoint_resumes_where_the_other_search_is_now_chosen(tmp_path):
    """It was cut off after 1 of Lloyd's steps."""
    path = tmp_path / "fit.npz"
    shutil.copy(SAMPLES / "many-clusters.npz", path)
    x, saved = np.random.default_rng(0).normal(size=(900, 2)), np.load(path)["history/inertia"]
    actual = distributed.cluster(KEY, x, 260, options=BRIEF, devices=1, checkpoint=path)
    assert (actual.status, actual.rounds) == (jbrnn.Status.CONVERGED, 2)
    assert actual.inertia < actual.history.inertia[0]
    np.testing.assert_array_equal(np.load(path)["history/inertia"], saved)


@pytest.mark.parametrize("name", ["groups", "ensemble", "continued"])
def test_saved_samples_of_other_fits_resume_to_the_unbroken_result(tmp_path, name):
    """Each has run 7 epochs."""
    grades, start = (
        np.digitize(Y, [0, 0.7]),
        jbrnn.load(SAMPLES.parents[1] / "storage/format1/primal.npz"),
    )
    ensemble = {
        "likelihood": Ordinal(),
        "prior": "input",
        "members": 2,
        "validation": (X[:9], grades[:9]),
    }
    y, settings = {
        "groups": (Y, {"groups": GROUPS}),
        "ensemble": (grades, ensemble),
        "continued": (Y, {"start": start, "neurons": None}),
    }[name]
    path, heard = shutil.copy(SAMPLES / f"{name}.npz", tmp_path), []
    kept = {"checkpoint": path, "devices": 1, "progress": lambda epochs, _: heard.append(epochs)}
    actual = distributed.fit(KEY, X, y, **kept | SETTINGS | settings)
    assert heard[0] == 7
    assert_same(actual, jbrnn.fit(KEY, X, y, **SETTINGS | settings))


def test_a_saved_sample_that_does_not_list_its_groups_is_refused_for_others(tmp_path):
    path = pathlib.Path(shutil.copy(SAMPLES / "groups.npz", tmp_path))
    with pytest.raises(ValueError, match="differs in its groups"):
        distributed.fit(KEY, X, Y, checkpoint=path, devices=1, groups=SWAPPED, **SETTINGS)
    assert path.read_bytes() == (SAMPLES / "groups.npz").read_bytes()
