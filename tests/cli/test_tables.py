"""One table as people save it gives the clean file's fit, and the report says what was done."""

import pathlib
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.cases import X, Y

SAMPLES = pathlib.Path(__file__).parent / "samples"
DAYS = 7 * np.rint(X[:, 1] * 20).astype(int) + 18000  # They go round no cycle.
CLEAN = pd.DataFrame({"rain": np.rint(X[:, 0] * 900).astype(int) + 1000, "day": DAYS})
CLEAN = CLEAN.assign(wet=(X[:, 2] > 0).astype(int), y=Y.round(2))
TEXT, DATES = CLEAN.to_csv(index=False), pd.to_datetime(DAYS, unit="D")
ATTRIBUTES = "".join(f"@attribute {name} numeric\n" for name in CLEAN)
FIT = "--target y --neurons 0 --json"


def spelt(**columns):
    return CLEAN.assign(**columns).to_csv(index=False)


CASES = {
    "percent.csv": (spelt(y=CLEAN.y.map("{}%".format)), {"units": {"y": "%"}}),
    "dollars.csv": (spelt(rain=CLEAN.rain.map("${:,}.00".format)), {"units": {"rain": "$"}}),
    "millimetres.csv": (spelt(rain=CLEAN.rain.map("{} mm".format)), {"units": {"rain": "mm"}}),
    "truths.csv": (spelt(wet=CLEAN.wet > 0), {"booleans": ["wet"]}),
    "iso.csv": (spelt(day=DATES), {"dates": {"day": ""}}),
    "dotted.csv": (spelt(day=DATES.strftime("%d.%m.%Y")), {"dates": {"day": "dmy"}}),
    "numbered.csv": (spelt(No=range(1, 101)), {"identifiers": ["No"]}),
    "float-ids.csv": (spelt(plot_id=np.arange(100.0)), {"identifiers": ["plot_id"]}),
    "joined.csv": (CLEAN.set_axis(np.arange(100) % 50).to_csv(), {"identifiers": ["row"]}),
    "units-row.csv": (TEXT.replace("\n", "\nmm,d,,t/ha\n", 1), {}),
    "weka.arff": (f"@relation r\n{ATTRIBUTES}@data\n" + TEXT.partition("\n")[2], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_clean_files_fit(run, name):
    content, told = CASES[name]
    pathlib.Path("clean.csv").write_text(TEXT)
    pathlib.Path(name).write_text(content)
    clean, found = run(f"fit clean.csv {FIT}").json, run(f"fit {name} {FIT} --out m.npz").json
    assert (found["model"], found["train"]) == (clean["model"], clean["train"])
    assert found["data"] == clean["data"] | told
    scores = run(f"predict m.npz {name} --json").json["test"]
    assert scores["rmse"] == pytest.approx(clean["train"]["rmse"])


def test_each_fold_learns_its_own_categories_and_means(run):
    """So a fold's predictions are those of a model that was fitted without it."""
    rows = np.arange(100)
    frame = pd.DataFrame({"a": X[:, 0], "soil": np.where(X[:, 1] > 0, "clay", "sand"), "y": Y})
    frame.loc[[0, 2], "soil"], frame.loc[[1, 4], "a"] = "peat", np.nan
    frame.assign(fold=rows % 2).to_csv("all.csv", index=False)
    frame[1::2].to_csv("train.csv", index=False)
    frame[::2].to_csv("test.csv", index=False)
    run(f"cv all.csv {FIT} --folds fold --out folds.csv")
    run(f"fit train.csv {FIT} --out m.npz")
    alone = run("predict m.npz test.csv --json").json["predictions"]["predicted"]
    np.testing.assert_allclose(pd.read_csv("folds.csv").predicted[::2], alone, atol=0.005)


@pytest.mark.parametrize("name", ["strict", "imputing", "converting", "effects"])
def test_a_saved_model_reads_tables_as_it_did(run, name):
    found = run(f"predict {SAMPLES}/{name}.npz {SAMPLES}/{name}.csv --json").json
    expected = pd.read_csv(SAMPLES / f"{name}-predicted.csv")
    assert found["identifiers"]["plot"] == expected["plot"].tolist()
    np.testing.assert_allclose(found["predictions"]["predicted"], expected.predicted, 1e-6)
    if name == "strict":
        assert "has no value" in run(f"predict {SAMPLES}/strict.npz {SAMPLES}/imputing.csv").err


def test_a_model_keeps_its_marks_for_gaps_and_notes_a_lost_unit(run):
    pathlib.Path("t.csv").write_text(spelt(wet=CLEAN.wet.map("{} mm".format)))
    pathlib.Path("new.csv").write_text("rain,day,wet\n-999.0,18000,1\n,18000,1\n")
    run(f"fit t.csv {FIT} --missing -999 --out m.npz")
    found = run("predict m.npz new.csv --json")
    marked, empty = found.json["predictions"]["predicted"]
    assert marked == empty
    assert "'wet' names no unit" in found.err


def test_a_column_of_many_categories_is_a_linear_group(run):
    towns = np.arange(100) % 33
    effects = np.random.default_rng(0).normal(size=33)
    frame = pd.DataFrame({"town": [f"t{i}" for i in towns], "a": X[:, 0]})
    frame.assign(y=effects[towns] + X[:, 0] + X[:, 1] / 100).to_csv("t.csv", index=False)
    found = run("fit t.csv --target y --neurons 2 --out m.npz")
    assert "a linear model on 'categories of town' + 2 tanh neurons" in found.out
    pathlib.Path("new.csv").write_text("town,a\nt5,0\nelsewhere,0\n")
    predicted = run("predict m.npz new.csv --json").json["predictions"]["predicted"]
    np.testing.assert_allclose(predicted, [effects[5], effects[towns].mean()], atol=0.03)


def test_random_folds_keep_a_rows_copies_together(run):
    pd.concat([CLEAN] * 2).to_csv("twice.csv", index=False)
    run(f"cv twice.csv {FIT} --folds 3 --out p.csv")
    np.testing.assert_array_equal(*pd.read_csv("p.csv").fold.to_numpy().reshape(2, -1))


def test_a_wild_target_gets_students_t_unless_the_noise_is_named(run):
    CLEAN.assign(y=CLEAN.y.mask(CLEAN.index == 3, 999)).to_csv("wild.csv", index=False)
    CLEAN.to_csv("clean.csv", index=False)
    outcome = run("fit wild.csv --target y --test clean.csv --json")
    assert "If they belong in the mean, pass --likelihood gaussian" in outcome.err
    assert outcome.json["test"]["rmse"] < 0.3
    assert "Student" not in run("fit wild.csv --target y --likelihood gaussian").err


def predicted(outcome):
    return np.array(outcome.json["predictions"]["predicted"])


def test_text_in_a_code_page_is_named_and_survives_into_the_output(run):
    soils = np.resize(["глина", "песок"], 100)
    CLEAN.assign(soil=soils, plot=[f"поле {i}" for i in range(100)]).to_csv(
        "t.csv", index=False, encoding="cp1251"
    )
    outcome = run("fit t.csv --target y --neurons 0 --predictions p.csv --out m.npz")
    assert re.search("encoding +cp1251", outcome.out)
    assert pd.read_csv("p.csv")["plot"][3] == "поле 3"
    # One word is too little to detect an encoding from, so the model's is tried.
    pathlib.Path("new.csv").write_bytes("rain,day,wet,soil\n900,18000,1,глина\n".encode("cp1251"))
    assert "note" not in run("predict m.npz new.csv").err


def test_a_category_named_like_a_gap_is_known_in_new_text_too(run):
    is_american = np.arange(100) % 2 == 0
    regions = pd.Categorical(np.where(is_american, "NA", "EU"))
    frame = CLEAN.assign(region=regions, y=CLEAN.y + 5 * is_american)
    frame.to_parquet("t.parquet")
    frame.assign(rain=frame.rain.mask(frame.index == 99)).to_csv("t.csv", index=False, na_rep="NA")
    assert run(f"fit t.parquet {FIT} --out m.npz").json["data"]["categories"] == {
        "region": ["EU", "NA"]
    }
    as_text = run("predict m.npz t.csv --json")
    assert "filled 1 gap in 'rain'" in as_text.err
    np.testing.assert_allclose(
        predicted(as_text)[:99], predicted(run("predict m.npz t.parquet --json"))[:99]
    )


def test_commas_that_could_be_lists_are_settled_by_either_flag(run):
    pathlib.Path("t.csv").write_text(spelt(wet=np.resize(["1", "2", "2,5", "3", "1,3"], 100)))
    assert re.search(
        "line 4, column 'wet'.* --decimal.* --categorical", run(f"fit t.csv {FIT}").err
    )
    assert len(run(f"fit t.csv {FIT} --categorical wet").json["data"]["categories"]["wet"]) == 5
    assert run(f"fit t.csv {FIT} --drop wet").status == 0


SHARES = 5 + np.arange(100) % 80


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(
    ("training", "new"), [("{}%", "{}"), ("{}%", "fraction"), ("{}", "{}%"), ("fraction", "{}%")]
)
def test_percentages_are_brought_to_the_training_rows_scale(run, rows, training, new):
    def write(name, spelling):
        cells = SHARES / 100 if spelling == "fraction" else list(map(spelling.format, SHARES))
        CLEAN.assign(wet=cells, y=SHARES + CLEAN.y).to_csv(name, index=False)

    write("t.csv", training)
    write("new.csv", new)
    pd.read_csv("new.csv")[20 : 20 + rows].to_csv("new.csv", index=False)
    run(f"fit t.csv {FIT} --out m.npz")
    expected = predicted(run("predict m.npz t.csv --json"))[20 : 20 + rows]
    np.testing.assert_allclose(predicted(run("predict m.npz new.csv --json")), expected)


def test_a_percentage_in_doubt_is_refused_unless_its_cell_shows_it(run):
    shares = np.geomspace(0.05, 90, 100).round(2)
    pathlib.Path("t.csv").write_text(spelt(wet=[f"{a}%" for a in shares], y=shares + CLEAN.y))
    run(f"fit t.csv {FIT} --out m.npz")
    pathlib.Path("new.csv").write_text("rain,day,wet\n900,18000,0.12\n")
    assert "'0.12' could be a fraction or a percentage" in run("predict m.npz new.csv").err
    book = openpyxl.Workbook()
    book.active.append(["rain", "day", "wet"])
    book.active.append([900, 18000, 0.12])
    book.active["C2"].number_format = "0%"
    book.save("new.xlsx")
    pathlib.Path("new.csv").write_text("rain,day,wet\n900,18000,12%\n")
    expected = predicted(run("predict m.npz new.csv --json"))
    np.testing.assert_allclose(predicted(run("predict m.npz new.xlsx --json")), expected)


def test_a_target_in_percent_is_scored_on_its_own_scale(run):
    y = 40 + 10 * CLEAN.y
    pathlib.Path("t.csv").write_text(spelt(y=y.map("{}%".format)))
    pathlib.Path("new.csv").write_text(spelt(y=y / 100))
    report = run(f"fit t.csv {FIT} --test new.csv").json
    assert report["test"] == pytest.approx(report["train"])


def test_a_released_model_reads_a_code_page_as_it_was_trained(run):
    """The release took this file of Windows-1250 for Windows-1252, and so spelt its categories."""
    report = run(f"predict {SAMPLES}/polish.npz {SAMPLES}/polish.csv --json")
    expected = pd.read_csv(SAMPLES / "polish-predicted.csv").predicted
    np.testing.assert_allclose(report.json["predictions"]["predicted"], expected, 1e-6)
    assert not report.err
