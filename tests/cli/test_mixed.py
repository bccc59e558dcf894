"""The command's formulas, rankings of any random term, and large herds."""

import io
import pathlib

import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn import mixed
from jbrnn.cli import app
from jbrnn.genetics import herds
from jbrnn.pipeline import architecture
from jbrnn.tables.encoding import learning
from tests.conftest import Outcome
from tests.mixed import populations

TRIAL = populations.trial()
PEDIGREE, RECORDS, _ = populations.herd(200)
FORMULA = "y ~ site + dose + (1 + dose | variety) + (1 | site:block)"
ANIMAL_MODEL = "milk ~ herd + (1 | animal)"


@pytest.fixture
def with_formula(run, capsys):
    TRIAL.to_csv("trial.csv", index=False)
    PEDIGREE.to_csv("pedigree.csv", index=False)
    RECORDS.to_csv("records.csv", index=False)
    return lambda line, formula: Outcome(
        app.run([*line.split(), "--formula", formula]), *capsys.readouterr()
    )


def test_a_formula_gives_the_librarys_model_with_all_its_files(with_formula, run):
    TRIAL.assign(note="=1+1").to_csv("trial.csv", index=False, sep=";", decimal=",")
    files = "--out m.npz --ranking r.csv --values v.csv --predictions p.csv"
    files += " --effects e.csv --plot p.png"
    report = with_formula(
        f"fit trial.csv --residual-by site --lowest-first {files} --json", FORMULA
    ).json
    model = mixed.fit(FORMULA, TRIAL, residual="site")
    np.testing.assert_allclose(report["model"]["variances"]["variety"], model.variances["variety"])
    assert report["model"]["variances"]["residual"] == pytest.approx(
        model.variances["residual"].to_dict()
    )
    assert report["model"]["log_likelihood"] == pytest.approx(model.log_likelihood)
    assert report["model"]["heritability"] == pytest.approx(model.heritability("variety").value)
    ranking = pd.read_csv("r.csv", index_col=0)
    pd.testing.assert_frame_equal(
        ranking, model.ranking("variety", lowest_first=True), check_index_type=False
    )
    assert pd.read_csv("v.csv").term.value_counts().to_dict() == {"variety": 20, "site:block": 6}
    np.testing.assert_allclose(pd.read_csv("e.csv").effect, model.fixed.estimate)
    np.testing.assert_allclose(pd.read_csv("p.csv").sd, model.predictive(TRIAL).sd)
    assert pathlib.Path("p.png").stat().st_size > 10_000

    predicted = pd.read_csv(io.StringIO(run("predict m.npz trial.csv").out))
    np.testing.assert_allclose(predicted.predicted, model.predict(TRIAL))
    assert jbrnn.load("m.npz").summary() == model.summary()


def test_a_formula_finds_the_pedigrees_term_and_holds_variances(with_formula, run):
    line = "fit records.csv --pedigree pedigree.csv --variance animal=0.4 --variance residual=0.6"
    outcome = with_formula(f"{line} --ranking r.csv --out m.npz", ANIMAL_MODEL)
    assert "animal, among 200 animals" in outcome.out
    held = {"animal": 0.4, "residual": 0.6}
    model = mixed.fit(ANIMAL_MODEL, RECORDS, pedigree={"animal": PEDIGREE}, variances=held)
    ranking = pd.read_csv("r.csv", index_col=0)
    pd.testing.assert_frame_equal(
        ranking.sort_index().iloc[:, :3], model.random["animal"].iloc[:, :3]
    )

    pathlib.Path("calves.csv").write_text("animal,sire,dam,herd\n201,199,200,h0\n")
    calf = run("predict m.npz calves.csv --pedigree calves.csv --json").json["predictions"]
    expected = model.fixed.estimate.iloc[0] + ranking.value[[199, 200]].mean()
    assert calf["predicted"] == pytest.approx([expected])

    run("predict m.npz calves.csv --pedigree calves.csv --ranking with_calf.csv")
    value = pd.read_csv("with_calf.csv", index_col=0).value[201]
    assert value == pytest.approx(ranking.value[[199, 200]].mean())
    pathlib.Path("padded.csv").write_text("animal,sire,dam,herd\n0201,0199,0200,h0\n")
    assert "write them alike" in run("predict m.npz padded.csv --pedigree padded.csv").err


@pytest.mark.parametrize(
    ("line", "formula", "message"),
    [
        ("trial.csv", "y ~ Site", "trial.csv has no column 'Site'. Did you mean 'site'?"),
        ("trial.csv", "y ~ s(dose)", "the function s is not supported"),
        ("trial.csv", "y ~ site + (1 | site)", "cannot identify the variance of 'site'"),
        ("trial.csv --neurons 3", FORMULA, "takes no --neurons"),
        ("trial.csv --target y", FORMULA, "takes no --target"),
        ("trial.csv --variance variety", FORMULA, "--variance must be like animal=20"),
        ("trial.csv --variance gen=2", FORMULA, "--variance has 'gen', but the model's are"),
        ("trial.csv --ranking r.csv --ranking-of gen", FORMULA, "no random term of 'gen'"),
        ("trial.csv --pedigree pedigree.csv", FORMULA, "No random term of the formula has animals"),
        ("records.csv --pedigree pedigree.csv", "milk ~ (1|animal) + (1|dam)", "pass --id twice"),
        ("trial.csv records.csv", FORMULA, "records.csv has no column 'y'"),
    ],
)
def test_a_mistake_beside_a_formula_is_one_line(with_formula, line, formula, message):
    outcome = with_formula(f"fit {line}", formula)
    assert outcome.status == 1
    assert message in outcome.err
    assert outcome.err.count("\n") == 1


def test_the_flags_of_a_formula_need_one(with_formula, run):
    assert "--residual-by goes with --formula" in run("fit trial.csv --residual-by site").err


def test_a_trial_by_flags_gets_a_ranking_and_its_heritabilities(with_formula, run):
    line = "fit trial.csv --target y --fixed dose --random site,variety --drop block --json"
    report = run(f"{line} --ranking-of variety --within site --ranking r.csv --values v.csv").json
    model = mixed.fit("y ~ dose + (1 | site) + (1 | variety)", TRIAL)
    ranking = pd.read_csv("r.csv", index_col=0)
    pd.testing.assert_frame_equal(
        ranking, model.ranking("variety"), atol=2e-3, check_index_type=False
    )
    expected = (
        model.heritability("variety", within="site").value,
        model.heritability_of_means("variety"),
    )
    ours = report["model"]["heritability"], report["model"]["heritability_of_means"]
    assert ours == pytest.approx(expected, abs=2e-3)
    assert pd.read_csv("v.csv").term.value_counts().to_dict() == {"variety": 20, "site": 3}


def test_a_large_herd_by_flags_absorbs_its_herds_and_saves_no_matrix(run, optimized):
    pedigree, records, _ = populations.herd(6500, herds=300)
    pedigree.to_csv("pedigree.csv", index=False)
    records = records.drop_duplicates("animal")
    records.to_csv("records.csv", index=False)
    line = "fit records.csv --target milk --fixed herd,age --pedigree pedigree.csv --id animal"
    report = run(f"{line} --ranking r.csv --lowest-first --out m.npz --json").json["model"]
    assert pathlib.Path("m.npz").stat().st_size < 1.5e6
    model = mixed.fit("milk ~ herd + age + (1 | animal)", records, pedigree={"animal": pedigree})
    assert list(report["variances"].values()) == pytest.approx(
        [model.variances["residual"], model.variances["animal"]], rel=2e-3
    )
    assert report["log_evidence"] == pytest.approx(model.log_likelihood, abs=0.01)
    assert list(report["fixed"]["herd=h7"].values()) == pytest.approx(
        model.fixed.loc["herd[h7]"].tolist(), abs=1e-3
    )
    ranking = pd.read_csv("r.csv", index_col=0)
    assert ranking.genetic_value.is_monotonic_increasing
    expected = model.random["animal"].loc[ranking.index]
    np.testing.assert_allclose(
        ranking[["genetic_value", "reliability"]], expected[["value", "reliability"]], atol=2e-3
    )

    with_vast_herds = records.assign(milk=records.milk + 100 * pd.factorize(records.herd)[0])
    with_vast_herds.to_csv("records.csv", index=False)
    assert "'herd' and the other fixed effects leave under 1e-07" in run(line).err

    pathlib.Path("new.csv").write_text("animal,sire,dam,herd,age\ncalf,6499,6500,h7,0\n")
    calf = run("predict m.npz new.csv --pedigree new.csv --json").json["predictions"]
    assert calf["genetic_value"] == pytest.approx([ranking.genetic_value[[6499, 6500]].mean()])
    herd_effect = model.fixed.estimate[["(Intercept)", "herd[h7]"]].sum()
    assert calf["predicted"] == pytest.approx([herd_effect + calf["genetic_value"][0]], abs=2e-3)


@pytest.mark.slow
def test_a_large_herds_single_step_by_flags_is_the_formulas(with_formula, run, monkeypatch):
    monkeypatch.setattr(herds, "_MOST_IN_A_MATRIX", 100)
    counts = populations.genotypes(PEDIGREE, 60)
    counts[120:].to_csv("genotypes.csv")
    RECORDS.drop_duplicates("animal").to_csv("records.csv", index=False)
    tables = "fit genotypes.csv records.csv --pedigree pedigree.csv --id animal"
    report = run(f"{tables} --target milk --fixed herd --effects e.csv --out m.npz --json").json
    assert list(report["model"]["variances"]) == ["additive", "noise"]
    assert with_formula(f"{tables} --effects f.csv --ranking r.csv", ANIMAL_MODEL).status == 0
    pd.testing.assert_frame_equal(pd.read_csv("e.csv"), pd.read_csv("f.csv"), atol=5e-3)

    # A copy of an animal's genotypes has the markers' part of its value.
    counts[199:].set_axis(pd.Index(["twin"], name="animal")).to_csv("twin.csv")
    twin = run("predict m.npz twin.csv --json").json["predictions"]["genetic_value"]
    assert twin == pytest.approx([pd.read_csv("r.csv", index_col=0).value[200]], abs=0.15)


@pytest.mark.slow
def test_one_record_fewer_compiles_no_genomic_fit_again(run, monkeypatch):
    populations.genotypes(PEDIGREE, 60).to_csv("genotypes.csv")
    shapes = []

    def noting(key, x, y, **settings):
        shapes.append((x.values.shape, y.shape))
        raise ValueError("noted")

    monkeypatch.setattr(jbrnn.brnn, "fit", noting)
    for count in (160, 159):
        RECORDS.drop_duplicates("animal")[:count].to_csv("records.csv", index=False)
        assert "noted" in run("fit genotypes.csv records.csv --target milk --id animal").err
    assert shapes[0] == shapes[1]


def shops(n, count):
    rng = np.random.default_rng(0)
    shop = np.arange(n) % count
    frame = pd.DataFrame({"size": rng.normal(size=n), "shop": [f"s{each}" for each in shop]})
    return frame.assign(
        y=np.sin(2 * frame["size"]) + rng.normal(size=count)[shop] + rng.normal(0, 0.3, n)
    )


def test_very_many_categories_are_a_sparse_term_beside_a_network(monkeypatch):
    monkeypatch.setattr(learning, "MOST_INDICATORS", 100)
    frame = shops(1800, 300)
    estimator = jbrnn.sklearn.BRNNRegressor(random_state=0).fit(
        frame.iloc[:1500, :2], frame.y[:1500]
    )
    assert estimator.model_.inputs == 2
    new = frame.iloc[1500:, :2]
    assert np.sqrt(np.mean((estimator.predict(new) - frame.y[1500:]) ** 2)) < 0.36
    with pytest.warns(UserWarning, match="'elsewhere', which the model has not learned"):
        mean, std = estimator.predict(new.assign(shop="elsewhere"), return_std=True)
    assert abs(mean - np.sin(2 * new["size"])).mean() < 0.15
    assert std.mean() == pytest.approx(1.05, abs=0.12)
    assert estimator.feature_importances_.min() > 0.15


@pytest.mark.slow
def test_a_random_effect_beside_inputs_on_many_rows_has_remls_variances(run, monkeypatch):
    monkeypatch.setattr(architecture, "_MOST_ROWS_FOR_KERNELS", 1000)
    shops(4500, 1500).to_csv("shops.csv", index=False)
    report = run("fit shops.csv --target y --random shop --json").json["model"]
    assert report["variances"] == pytest.approx({"shop": 1, "noise": 0.09}, rel=0.1)
