"""Model files: what they keep, and what they refuse."""

import collections
import dataclasses
import functools
import io
import json
import os
import pickle
import zipfile
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbrnn
from jbrnn.storage import archive, kinds, latent_terms, models, records, results
from tests.cases import NEW, X, fit
from tests.parts import Gamma, Poisson
from tests.storage.samples import CODE, FOLDER, answers
from tests.storage.samples import X as FEW

SAMPLES = sorted(FOLDER.glob("format*/*.npz"))
PRIMAL = FOLDER / "format1" / "primal.npz"


@functools.cache
def primal():
    return jbrnn.load(PRIMAL)


def dumped(result, **settings):
    file = io.BytesIO()
    jbrnn.save(file, result, **settings)
    return file.getvalue()


def loaded(data, **settings):
    return jbrnn.load(io.BytesIO(data), **settings)


def assert_same(ours, theirs):
    """Loading solves a mixed model's equations again, and a GPU adds those in no fixed order."""
    rounding = 0
    if isinstance(ours, jbrnn.mixed.MixedModel):
        ours, theirs = ours.as_record(), theirs.as_record()
        rounding = 1e-12 * (jax.default_backend() != "cpu")
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if rounding and np.asarray(a).dtype == float:
            np.testing.assert_allclose(a, b, rounding, rounding, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def edited(change):
    """The sample with `change(manifest, entries)` applied."""
    with zipfile.ZipFile(PRIMAL) as source:
        entries = {name: source.read(name) for name in source.namelist()}
    manifest = json.loads(entries.pop("jbrnn.json"))
    change(manifest, entries)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as target:
        for name, data in ({"jbrnn.json": json.dumps(manifest)} | entries).items():
            target.writestr(name, data)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_formats_samples_give_the_answers_that_they_gave(path):
    result = jbrnn.load(path, **CODE)
    for actual, saved in zip(answers(result), jbrnn.storage.notes(path)["answers"], strict=True):
        np.testing.assert_allclose(actual, saved, 1e-3 if actual.dtype == "f4" else 1e-9)
    assert_same(loaded(dumped(result), **CODE), result)


def test_the_current_formats_samples_have_every_kind_and_are_written_alike():
    paths, text = sorted(FOLDER.glob(f"format{archive.VERSION}/*.npz")), ""
    for path in paths:
        again = dumped(results.read(path, **CODE), notes=jbrnn.storage.notes(path))
        old, new = (zipfile.ZipFile(f).read("jbrnn.json") for f in (path, io.BytesIO(again)))
        assert json.loads(new) == json.loads(old)
        text += old.decode()
    listed = [*kinds.TABLE, *models.KINDS, *latent_terms.KINDS, "zeros"]
    assert [kind for kind in listed if f'"kind":"{kind}"' not in text] == []


@jbrnn.storage.register
class Pair(NamedTuple):
    first: object
    second: object


def test_lists_and_registered_named_tuples_come_back_and_others_are_refused():
    value = {"a": [Pair(1.5, [2, (3,)])]}
    back = records.decode(json.loads(json.dumps(records.encode(value)[0])), None)
    assert jax.tree.structure(back) == jax.tree.structure(value)
    assert back == value
    with pytest.raises(ValueError, match=r"register\(Other\)"):
        records.encode(collections.namedtuple("Other", "a")(1))


def test_a_fresh_model_comes_back_whole_and_numpy_can_read_it(tmp_path):
    model = fit(pd.DataFrame(X, columns=["a", "b", "c"]))
    path = tmp_path / "model"
    jbrnn.save(path, model)
    back = jbrnn.load(path)
    assert_same(back, model)
    assert_same(jbrnn.predictive(back, NEW), jbrnn.predictive(model, NEW))
    assert back.columns == ("a", "b", "c")
    np.testing.assert_array_equal(np.load(path)["params/weights/0"], model.params.weights[0])
    batch = jax.tree.map(lambda a: jnp.stack([a, a]), model)
    assert_same(loaded(dumped(batch)), batch)


@given(
    st.lists(st.text(), min_size=3, max_size=3), st.floats(), st.dictionaries(st.text(), st.text())
)
def test_any_names_numbers_and_notes_come_back(names, number, notes):
    model = primal()
    layout = dataclasses.replace(model.layout, columns=tuple(names))
    model = dataclasses.replace(model, layout=layout, gamma=np.array(number))
    data = dumped(model, notes=notes)
    with mock.patch.object(results, "_try_a_prediction"):  # Each name would be traced anew.
        assert_same(loaded(data), model)
    assert jbrnn.storage.notes(io.BytesIO(data)) == notes


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_damage_anywhere_is_an_error_or_changes_nothing(place, flip):
    data = bytearray(PRIMAL.read_bytes())
    at = int(place * len(data))
    with pytest.raises(ValueError, match=r"cut short|not a file that"):
        loaded(data[:at])
    data[at] ^= flip
    try:
        result = loaded(data)
    except ValueError as error:
        result = str(error)
    if isinstance(result, str):
        assert result.startswith("Cannot load")
    else:
        assert_same(result, primal())


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file ran code.",)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("newer release", lambda m, e: m.update(version=2)),
        ("damaged", lambda m, e: m["result"].update(kind="os.system")),
        ("damaged", lambda m, e: m.update(result=[1])),
        ("damaged", lambda m, e: e.pop("beta.npy")),
        ("damaged", lambda m, e: e.update({"covariance/root.npy": npy(np.eye(2))})),
        ("not a whole array", lambda m, e: e.update({"beta.npy": npy(np.array([Trap()]))})),
        ("not a whole array", lambda m, e: e.update({"pull.npy": npy(np.ones(10**6))[:200]})),
    ],
)
def test_an_altered_file_is_refused(message, change):
    with pytest.raises(ValueError, match=message):
        loaded(edited(change))


def test_foreign_and_oversized_files_are_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "arrays.npz", x=X)
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for name in ("arrays.npz", "table.csv"):
        with pytest.raises(ValueError, match=f"{name}: it is not a file that jbrnn.save wrote"):
            jbrnn.load(tmp_path / name)
    model = jbrnn.load(PRIMAL)
    monkeypatch.setattr(archive, "MOST_BYTES", 1000)
    for call in (functools.partial(jbrnn.load, PRIMAL), functools.partial(dumped, model)):
        with pytest.raises(ValueError, match="GB of data is over"):
            call()


def test_float64_needs_x64_or_a_dtype():
    exact = jbrnn.predictive(jbrnn.load(PRIMAL), NEW)
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match='dtype="float32"'):
            jbrnn.load(PRIMAL)
        rounded = jbrnn.predictive(jbrnn.load(PRIMAL, dtype="float32"), NEW)
    assert rounded.std.dtype == "float32"
    np.testing.assert_allclose(rounded.std, exact.std, 1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("custom", {}, r"network=\.\.\."),
        ("dual", {}, r"activation=\.\.\."),
        ("dual", {"activation": jnp.sin}, "not the one that it was fitted with"),
        ("custom", {"network": jbrnn.Network(lambda key, x: x, jnp.dot)}, "have shapes"),
        (
            "custom",
            {"network": jbrnn.Network(CODE["network"].init, lambda p, x: x @ p["w"])},
            "not the one",
        ),
    ],
)
def test_a_users_code_must_be_passed_again_and_be_the_same(name, settings, message):
    with pytest.raises(ValueError, match=message):
        jbrnn.load(FOLDER / "format1" / f"{name}.npz", **settings)


def typo(*_):
    return {}["weight"]


def underivable(params, x):
    return jax.pure_callback(np.tanh, x[:, 0], x @ params["w"], vmap_method="sequential")


@pytest.mark.parametrize(
    ("name", "settings", "kind"),
    [
        ("custom", {"network": jbrnn.Network(CODE["network"].init, typo)}, KeyError),
        ("custom", {"network": jbrnn.Network(typo, CODE["network"].apply)}, KeyError),
        ("custom", {"network": jbrnn.Network(CODE["network"].init, jnp.dot)}, TypeError),
        ("custom", {"network": jbrnn.Network(CODE["network"].init, underivable)}, ValueError),
        ("backprop-custom", {"network": jbrnn.Network(CODE["network"].init, typo)}, KeyError),
        ("dual", {"activation": typo}, KeyError),
    ],
)
def test_a_bug_in_a_users_code_is_not_blamed_on_the_file(name, settings, kind):
    with pytest.raises(kind, match="came from your own") as raised:
        jbrnn.load(FOLDER / "format1" / f"{name}.npz", **settings)
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("name", ["registered", "compound"])
@pytest.mark.parametrize(
    ("members", "kind", "message"),
    [
        (None, ValueError, r"Call jbrnn\.storage\.register\(Poisson\)"),
        ({"mean": lambda self, f, noise: f**2}, ValueError, "not the one that it was fitted with"),
        ({"mean": typo}, KeyError, "came from your own likelihood"),
        ({"__post_init__": typo}, KeyError, "came from your own Poisson"),
    ],
)
def test_a_part_must_be_registered_and_be_the_same(monkeypatch, name, members, kind, message):
    monkeypatch.delitem(records._registered, "Poisson")
    if members:
        jbrnn.storage.register(type("Poisson", (Poisson,), members))
    with pytest.raises(kind, match=message):
        jbrnn.load(FOLDER / "format1" / f"{name}.npz")


def test_a_part_that_is_not_registered_is_not_saved():
    model = jbrnn.load(FOLDER / "format1" / "registered.npz")
    with pytest.raises(ValueError, match=r"first call jbrnn\.storage\.register\(Gamma\)"):
        dumped(dataclasses.replace(model, likelihood=Gamma()))
    with pytest.raises(ValueError, match="takes a class"):
        jbrnn.storage.register(Gamma())


@pytest.mark.parametrize("kind", kinds.TABLE)
def test_the_table_has_a_key_for_every_field(kind):
    cls, _ = kinds.TABLE[kind]
    fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    by_the_model = {"is_learned"} if kind in ("Constant", "Zero") else set()
    if kind == "RowFormat":  # Its one key holds both of its fields.
        fields = ["tree"]
    assert sorted(key.field for key in kinds.keys(kind)) == sorted(set(fields) - by_the_model)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_an_estimators_saved_pickle_predicts_what_it_did():
    estimator, predicted = pickle.loads((FOLDER / "format1" / "estimator.pickle").read_bytes())
    np.testing.assert_allclose(estimator.predict(FEW), predicted)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    path = tmp_path / "model.npz"
    path.write_text("old")
    path.chmod(0o600)
    link = tmp_path / "link.npz"
    link.symlink_to(path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(np.lib.format, "write_array", interrupt)
        jbrnn.save(path, primal())
    assert (path.read_text(), len(os.listdir(tmp_path))) == ("old", 2)
    jbrnn.save(link, primal())
    assert_same(jbrnn.load(path), primal())
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)


def test_what_is_no_result_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match=r"save\(path, result\)"):
        jbrnn.save(primal(), tmp_path / "model.npz")
    with pytest.raises(ValueError, match="notes must be"):
        dumped(primal(), notes={"x": X})


@pytest.mark.parametrize(
    ("name", "mode"),
    [("primal", 0o644), ("clusters", 0o644), ("automatic", 0o600), ("conditioned", 0o600)],
)
def test_a_file_with_training_rows_is_its_owners_alone(tmp_path, name, mode):
    result, before = jbrnn.load(FOLDER / "format1" / f"{name}.npz"), os.umask(0o022)
    old = tmp_path / "old.npz"
    old.touch()
    try:
        old.chmod(0o644)
        for path in tmp_path / "new.npz", old:
            jbrnn.save(path, result)
            assert path.stat().st_mode & 0o777 == mode
    finally:
        os.umask(before)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_released_pickles_of_the_default_estimators_read_an_untidy_frame_as_they_did():
    columns, saved = pickle.loads((FOLDER / "format1" / "estimators.pickle").read_bytes())
    frame = pd.DataFrame(columns)
    assert len(saved) == 4
    for estimator, method, expected in saved:
        np.testing.assert_allclose(getattr(estimator, method)(frame), expected, 1e-6)


def test_a_users_kernel_keeps_the_keys_of_the_fields_that_it_inherits():
    @jbrnn.storage.register
    class Markers(jbrnn.kernels.Linear):
        pass

    fields = {"columns": [0], "variance": None, "_center": 0.5, "_norm": 2.0}
    saved = {"kind": "Registered", "name": "Markers", "fields": fields}
    kernel = records.decode(saved, None)
    assert (kernel.column_means, kernel.row_norm) == (0.5, 2)
    assert records.encode(kernel) == (saved, {})
