"""The commands, from files to files. Most share one table's shape, and so their compilations."""

import json
import pathlib
import re
import signal

import jax
import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn.cli import writing
from jbrnn.pipeline import fitting
from jbrnn.tables import limits
from jbrnn.tables.encoding import matrices
from tests.cases import X, Y, fit, rmse, sample, truth

KEY = jax.random.key(0)
NARROW = np.float32([[100, 1], [101, 3], [106, 0], [900, 0], [700, 1], [720, 2]])
TRAIN = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y})
NEW, NEW_Y = sample(1)
TEST = pd.DataFrame({"y": NEW_Y, "c": NEW[:, 2], "b": NEW[:, 1], "a": NEW[:, 0]})
SOIL = np.array(["clay", "=1+1"])[np.arange(100) % 2]
MIXED = pd.DataFrame({"plot": [f"{i:03}x" for i in range(100)], "a": X[:, 0], "soil": SOIL})
MIXED["y"] = Y - X[:, 1] ** 2 + (SOIL == "clay")


@pytest.fixture(autouse=True)
def files(run):
    for name, frame in {"train": TRAIN, "test": TEST, "mixed": MIXED}.items():
        frame.to_csv(f"{name}.csv", index=False)


def test_fit_and_predict_give_the_librarys_numbers(run):
    report = run("fit train.csv --target y --test test.csv --out m.npz --neurons 4 --json").json
    p = jbrnn.predictive(fit(), NEW)
    assert report["test"]["rmse"] == pytest.approx(rmse(p.mean, NEW_Y))
    assert report["test"]["correlation"] == pytest.approx(np.corrcoef(p.mean, NEW_Y)[0, 1])
    assert report["train"]["rmse"] == pytest.approx(float(fit().rmse))
    assert (report["model"]["status"], jbrnn.load("m.npz").columns) == ("converged", tuple("abc"))
    assert (
        f"{report['test']['rmse']:.5g}" in run("predict m.npz test.csv --out p.csv --level 0.8").out
    )
    written = pd.read_csv("p.csv")[["predicted", "sd", "lower", "upper"]]
    np.testing.assert_allclose(written.T, [p.mean, p.std, *p.interval(0.8)], 1e-6)
    assert run("predict m.npz test.csv --level 0.8").out == pathlib.Path("p.csv").read_text()


def test_the_default_is_the_automatic_model_unless_a_flag_names_a_network(run):
    report = run("fit train.csv --target y --test test.csv --out m.npz --json").json
    assert set(report["model"]["variances"]) == {"linear", "smooth", "steps", "noise"}
    assert np.argsort(report["model"]["relevance"]).tolist() == [2, 1, 0]
    assert report["test"]["rmse"] < 0.13
    TEST.assign(a=TEST.a + 3 * (TEST.index == 1)).to_csv("far.csv", index=False)
    assert "outside the training rows" in run("predict m.npz far.csv --out p.csv").err
    assert pd.read_csv("p.csv").outside[:3].tolist() == [0, 1, 0]
    plain = run("fit train.csv --target y --neurons 4 --json").json
    assert set(plain["model"]["variances"]) == {"noise"}
    for flags, words in [
        ("--kernel rbf", "some of linear"),
        ("--neurons 4 --inducing 9", "Pass --kernel"),
    ]:
        assert words in run(f"fit train.csv --target y {flags}").err


def test_files_without_headers_and_a_model_from_python(run):
    for name, values in {"X": X, "y": Y, "new": NEW, "new_y": NEW_Y}.items():
        np.savetxt(f"{name}.csv", values, delimiter=",")
    report = run("fit X.csv y.csv --neurons 4 --test new.csv --test-targets new_y.csv --json").json
    jbrnn.save("m.npz", fit())
    again = run("predict m.npz new.csv new_y.csv --json").json
    assert report["test"] == pytest.approx(again["test"])
    np.testing.assert_allclose(again["predictions"]["predicted"], jbrnn.predict(fit(), NEW))
    TEST[["c", "b", "a"]].to_csv("named.csv", index=False)
    assert "by position its inputs are 'c', 'b', 'a'" in run("predict m.npz named.csv").err
    other = run("fit X.csv y.csv --neurons 4 --seed 1 --json").json
    assert other["model"]["log_evidence"] == pytest.approx(float(fit(seed=1).log_evidence))


def test_categories_identifiers_gaps_and_rows_without_a_target(run):
    extra = pd.DataFrame({"plot": ["@new", "-ü"], "a": [0.5, np.nan], "soil": ["clay", "=1+1"]})
    pd.concat([extra, MIXED]).to_csv("mixed.csv", index=False)
    line = "fit mixed.csv --target y --neurons 4 --predictions p.csv --out m.npz --json"
    assert "line 3, column 'a' has no value. Pass --impute" in run(f"{line} --no-impute").err
    assert "filled 1 gap in 'a'" in run(line).err
    report, written = run(f"{line} --impute --plot fit.png").json, pd.read_csv("p.csv")
    assert report["model"]["features"] == ["a", "soil==1+1", "soil=clay"]
    assert (report["train"]["rows"], report["data"]["identifiers"]) == (100, ["plot"])
    assert written["plot"][:3].tolist() == ["'@new", "'-ü", "000x"]
    assert written["set"][:3].tolist() == ["new", "new", "train"]
    expected = np.sin(3 * np.array([0.5, X[:, 0].mean()])) + np.array([1, 0])
    np.testing.assert_allclose(written.predicted[:2], expected, atol=0.15)
    assert pathlib.Path("fit.png").read_bytes().startswith(b"\x89PNG")
    MIXED.replace("clay", "peat").to_csv("new.csv", index=False)
    unseen = run("predict m.npz new.csv --json")
    assert "column 'soil' has 'peat', which the model has not learned" in unseen.err
    between = np.sin(3 * X[::2, 0]) + 0.5
    assert rmse(np.array(unseen.json["predictions"]["predicted"][::2]), between) < 0.1
    np.testing.assert_allclose(unseen.json["predictions"]["sd"][::2], np.hypot(0.5, 0.1), 0.15)


def test_a_table_of_targets_is_matched_by_identifier_and_can_weigh_rows(run):
    TRAIN.drop(columns="y").assign(id=range(100)).to_csv("x.csv", index=False)
    counts = 1 + np.arange(100) % 3
    pd.DataFrame({"ID": range(100), "y": Y, "n": counts})[::-1].to_csv("y.csv", index=False)
    report = run("fit x.csv y.csv --weights n --neurons 4 --json --out m.npz").json
    assert report["train"]["rmse"] == pytest.approx(float(fit(weights=counts).rmse))
    resumed = run("fit x.csv y.csv --resume m.npz --json").json
    assert resumed["model"]["gamma"] == pytest.approx(report["model"]["gamma"], 0.05)
    assert jbrnn.load("m.npz").beta == pytest.approx(resumed["model"]["beta"], 0.01)
    assert re.search("weights +'n'", run("fit x.csv y.csv --resume m.npz").out)
    assert "lacks the model's --weights, 'n'" in run("fit train.csv --resume m.npz").err


def test_targets_in_another_order_are_never_matched_by_position(run):
    line, expected = "fit x.csv y.csv --neurons 4 --json", pytest.approx(float(fit().rmse))
    TRAIN[["a", "b", "c"]].to_csv("x.csv")
    TRAIN.y[::-1].to_csv("y.csv")
    assert run(line).json["train"]["rmse"] == expected
    TRAIN[["a", "b", "c"]].to_csv("x.csv", index_label="plot")
    TRAIN.y[::-1].to_csv("y.csv", index_label="plot")
    assert "Pass --id plot" in run(f"{line} --target y").err
    assert run(f"{line} --id plot").json["train"]["rmse"] == expected


def test_a_workbook_holds_both_training_and_test_rows(run):
    with pd.ExcelWriter("book.xlsx") as book:
        TRAIN.to_excel(book, sheet_name="one", index=False)
        TEST.to_excel(book, sheet_name="two", index=False)
    line = "fit book.xlsx --target y --sheet one --test book.xlsx --neurons 4 --json"
    assert "--test is the training table" in run(line).err
    found = run(f"{line} --test-sheet two").json["test"]["rmse"]
    assert found == pytest.approx(rmse(jbrnn.predict(fit(), NEW), NEW_Y))


@pytest.mark.parametrize("flags", ["", "--order=-,o,+"])
def test_classes(run, flags):
    codes = np.digitize(Y, [0, 0.8])
    TRAIN.assign(y=np.array(list("-o+"))[codes]).to_csv("train.csv", index=False)
    report = run(f"fit train.csv --target y --neurons 0 --predictions p.csv --json {flags}").json
    written = pd.read_csv("p.csv")
    probs = written[["p_-", "p_o", "p_+"]].to_numpy()
    assert report["train"]["log_loss"] == pytest.approx(-np.log(probs[range(100), codes]).mean())
    assert report["train"]["accuracy"] == np.mean(written.observed == written.predicted) > 0.6
    assert set(written.observed) == {"'-", "o", "'+"}
    assert ("lower" in written) == bool(flags)


def test_several_targets(run):
    report = run("fit train.csv --target y --target 3 --neurons 0 --predictions p.csv --json").json
    written = pd.read_csv("p.csv")
    errors = [rmse(written[f"{name}_predicted"], TRAIN[name]) for name in "yc"]
    assert report["train"]["rmse"] == pytest.approx(errors)


def test_rs_preset(run):
    report = run("fit train.csv --target y --preset R --json").json
    assert report["model"]["gamma"] == pytest.approx(
        float(jbrnn.compat.brnn(KEY, X, Y).gamma), 1e-4
    )


def test_cv_is_the_librarys(run):
    report = run("cv train.csv --target y --folds 3 --neurons 0 --out p.csv --json").json
    expected, written = jbrnn.cross_validate(KEY, X, Y, folds=3, neurons=()), pd.read_csv("p.csv")
    np.testing.assert_allclose(written.predicted, expected.predictions, 1e-6)
    np.testing.assert_allclose(
        [s["rmse"] for s in report["folds"].values()], expected.scores["rmse"]
    )
    TRAIN.assign(site=written.fold).to_csv("train.csv", index=False)
    by_column = run("cv train.csv --target y --folds site --neurons 0 --json --plot cv.svg").json
    assert by_column["all"] == report["all"]


def test_ctrl_c_saves_the_fit_beside_the_old_model_and_resume_goes_on(run, monkeypatch):
    def press(epochs, evidence):
        signal.raise_signal(signal.SIGINT)

    pathlib.Path("m.npz").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr("jbrnn.cli.flags.wanted_bar", lambda wanted: press)
        stopped = run("fit train.csv --target y --neurons 4 --out m.npz")
    assert (stopped.status, pathlib.Path("m.npz").read_text()) == (130, "old")
    assert "--resume m.interrupted.npz" in stopped.err
    report = run("fit train.csv --resume m.interrupted.npz --out m.npz --json").json
    assert report["model"]["status"] == "converged"
    assert rmse(jbrnn.predict(jbrnn.load("m.npz"), NEW), truth(NEW)) < 0.15


def test_ctrl_c_in_cv_reports_the_folds_that_are_done(run, monkeypatch):
    line = "cv train.csv --target y --folds 3 --neurons 0 --json"
    whole, real, fitted = run(line).json, fitting.fit, []

    def once(*arguments, **named):
        if fitted:
            raise KeyboardInterrupt
        fitted.append(real(*arguments, **named))
        return fitted[0]

    monkeypatch.setattr(fitting, "fit", once)
    stopped = run(line)
    assert (stopped.status, json.loads(stopped.out)["folds"]) == (130, {"1": whole["folds"]["1"]})


def test_categories_that_look_alike(run):
    """An accent is one category however it is encoded. Other differences stand, with a note."""
    MIXED.assign(soil=["l\u00f6ss", "lo\u0308ss", "Clay", "clay"] * 25).to_csv("mixed.csv")
    outcome = run("fit mixed.csv --target y --neurons 0 --out m.npz")
    assert jbrnn.load("m.npz").columns == ("a", "soil=Clay", "soil=clay", "soil=l\u00f6ss")
    assert "'Clay', 'clay' in column 'soil' are taken as different" in outcome.err


def test_cluster_and_predict(run):
    pathlib.Path("points.tsp").write_text("NODE_COORD_SECTION\n1 0 1\n2 1 3\n3 6 0\n4 8 0\nEOF\n")
    report = run("cluster points.tsp -k 2 --out labels.csv --json --plot c.pdf").json
    assert (sorted(report["centers"]), report["inertia"]) == ([[0.5, 2], [7, 0]], 4.5)
    labels = pd.read_csv("labels.csv", index_col="id").cluster
    assert labels[1] == labels[2] != labels[3] == labels[4]
    run("cluster points.tsp -k 2 --standardize --centers c.csv --model c.npz --out labels.csv")
    np.testing.assert_allclose(sorted(pd.read_csv("c.csv").x), [0.5, 7])
    assert run("predict c.npz points.tsp").out == pathlib.Path("labels.csv").read_text()


def test_cluster_compares_a_range_of_k_and_writes_the_best(run):
    x = np.repeat([[1.0, 0], [0, 1], [-1, -1]], 4, axis=0) * np.arange(1, 13)[:, None]
    np.savetxt("rays.txt", x + np.random.default_rng(0).normal(0, 0.01, x.shape))
    files = "--out labels.csv --memberships shares.csv --model c.npz --plot k.png"
    outcome = run(f"cluster rays.txt -k 2-3,4 --metric cosine --quick --progress --json {files}")
    assert [row["k"] for row in outcome.json["compared"]] == [2, 3, 4]
    assert (outcome.json["k"], outcome.json["sizes"]) == (3, [4, 4, 4])
    assert outcome.json["compared"][1]["silhouette"] > 0.99
    assert "sum of squares" in outcome.err
    shares = pd.read_csv("shares.csv", index_col="row").to_numpy()
    np.testing.assert_array_equal(shares.argmax(axis=1), pd.read_csv("labels.csv").cluster)
    again = run("predict c.npz rays.txt --memberships again.csv")
    assert again.out == pathlib.Path("labels.csv").read_text()
    np.testing.assert_array_equal(pd.read_csv("again.csv", index_col="row"), shares)
    assert pathlib.Path("k.png").read_bytes().startswith(b"\x89PNG")
    np.savetxt("rays.txt", x * (np.arange(12) != 5)[:, None])
    assert "line 6 is all zeros" in run("cluster rays.txt -k 2 --metric cosine").err
    assert "row 6 of the data is all zeros" in run("predict c.npz rays.txt").err
    pd.DataFrame(np.loadtxt("rays.txt"), columns=["a", "b"]).assign(w=np.arange(12) != 5).astype(
        float
    ).to_csv("rays.csv", index=False)
    run("cluster rays.csv -k 3 --weights w --metric cosine --quick --out labels.csv")
    assert np.flatnonzero(pd.read_csv("labels.csv").cluster.isna()).tolist() == [5]


def test_cluster_takes_a_large_narrow_array_as_it_is(run, monkeypatch):
    monkeypatch.setattr(matrices, "LEAST_VALUES", 8)
    monkeypatch.setattr(limits, "MOST_CELLS", 7)
    np.save("x.npy", np.float16([[0, 1], [1, 3], [6, 0], [8, 0]]))
    assert "2, in float16" in run("cluster x.npy -k 2 --quick --model c.npz --out labels.csv").out
    assert jbrnn.load("c.npz").inertia == 4.5
    assert run("predict c.npz x.npy").out == pathlib.Path("labels.csv").read_text()


@pytest.mark.parametrize(
    ("fitting", "predicting", "new"),
    [
        ("--standardize", "", NARROW),
        ("--missing 900", "", NARROW),
        ("", "--missing 900", NARROW),
        ("", "--skip 1", NARROW),
        ("", "", np.where(NARROW == 900, np.nan, NARROW)),
        ("", "", np.tile(NARROW, 2)),
    ],
)
def test_a_large_narrow_array_is_predicted_as_its_table_is(
    run, monkeypatch, fitting, predicting, new
):
    np.save("x.npy", NARROW)
    np.save("new.npy", new)
    assert run(f"cluster x.npy -k 2 --quick --model c.npz {fitting}").status == 0
    as_table = run(f"predict c.npz new.npy {predicting}")
    monkeypatch.setattr(matrices, "LEAST_VALUES", 8)
    assert run(f"predict c.npz new.npy {predicting}") == as_table


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit", "Missing argument"),
        ("fit train.csv --taget y", "No such option: --taget"),
        ("fit train.csv --xyzzy", "No such option: --xyzzy. See --help."),
        ("fitt train.csv", "'fit'? See --help."),
        ("fit absent.csv", "absent.csv does not exist"),
        ("fit train.csv", "with --target: 'a', 'b', 'c', 'y'"),
        ("fit train.csv --target Y", "Did you mean 'y'"),
        ("fit stray.csv --target y", "line 9, column 'b': 'oops' is not a number"),
        ("fit units.csv --target y", "line 9, column 'b': '$2' is not a number in '%'"),
        ("fit infinite.csv --target y", "line 2, column 'b' is infinite"),
        ("fit empty.csv --target y --no-impute", "line 2, column 'b' has no value"),
        ("fit train.csv short.csv", "100 rows and short.csv has 2"),
        ("fit short.csv short.csv", "one with decimal commas"),
        ("fit train.csv --target y --test mixed.csv", "lacks columns of the model: 'b', 'c'"),
        ("fit train.csv --target y --predictions train.csv", "is also an input"),
        ("fit train.csv --target y --out no/m.npz", "folder that does not exist"),
        ("fit train.csv --target y --out m.csv", "must end in .npz"),
        ("fit train.csv --target y --neurons many", "--neurons must be like"),
        ("fit train.csv --target y --neurons 999999,999999", "GB of memory"),
        ("fit train.csv --target y --weights a", "cannot be negative"),
        ("fit train.csv --target y --preset r --members 2", "nothing like --members"),
        ("fit train.csv --target y --likelihood classes", "no two rows share a class"),
        ("fit train.csv --resume m.npz --neurons 2", "Leave out --neurons"),
        ("fit mixed.csv --target soil --order clay,sand", "'=1+1' is not among the classes"),
        ("cv train.csv --target y --folds 1", "--folds must be from 2"),
        ("cv train.csv --target y --level 95", "--level must be between"),
        ("predict train.csv test.csv", "not a file that jbrnn.save wrote"),
        ("predict absent.npz test.csv", "absent.npz: No such file"),
        ("cluster train.csv -k 101", "at most the 100 rows"),
        ("cluster train.csv -k 2 --quick --starts 3", "--quick has one start"),
        ("cluster train.csv -k 5-2", "not like 5, or 2-10"),
        ("cluster train.csv -k 1-999999", "at most 100 values"),
        ("cluster train.csv -k 2 --metric l1", "--metric must be one of"),
    ],
)
def test_a_mistake_is_one_line(run, line, message):
    stray = TRAIN.b.astype(object).mask(TRAIN.index == 7, "oops")
    units = np.where(TRAIN.index == 7, "$2", "0.5%")
    faults = {"stray": stray, "units": units, "infinite": np.inf, "empty": np.nan}
    for name, column in faults.items():
        TRAIN.assign(b=column).to_csv(f"{name}.csv", index=False)
    pathlib.Path("short.csv").write_text("1,5\n2,25\n")
    status, out, err = run(line)
    err = re.sub("note: short.csv is read as two columns.*\n", "", err)
    assert (status in (1, 2), out, err.count("\n")) == (True, "", 1)
    assert message in err


def test_only_text_that_could_be_a_formula_is_marked():
    cells = ["=a", "+1", "-a", "@a", " =a", "\ta", "-1+1", "-1", "a=b", ""]
    assert [writing.as_text(cell) != cell for cell in cells] == [True] * 7 + [False] * 3


def test_devices_change_no_result(run):
    devices = f"--json --devices {min(2, jax.device_count())}"
    shared = run(f"fit train.csv --target y --neurons 4 {devices}").json
    assert shared["train"]["rmse"] == pytest.approx(float(fit().rmse), rel=1e-4)
    folds = "cv train.csv --target y --folds 3 --neurons 0"
    assert run(f"{folds} {devices}").json == run(f"{folds} --json").json
    pathlib.Path("points.csv").write_text("a,b\n0,1\n1,3\n6,0\n")
    assert run(f"cluster points.csv -k 1 {devices}").json["inertia"] == pytest.approx(76 / 3)
    assert "that JAX sees, not '99'" in run(f"{folds} --devices 99").err
