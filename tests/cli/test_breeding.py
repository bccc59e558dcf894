"""A breeder's job from the files, against a dense REML."""

import pathlib

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jbrnn
from tests import herds
from tests.herds import COUNTS, MARKERS, NAMES, RECORDS
from tests.reml import Dense, genomic

FILLED = np.where(np.isnan(COUNTS), np.nanmean(COUNTS[:50], axis=0), COUNTS)
G, BASE = genomic(FILLED, slice(50)), np.arange(60) < 50
JOB = "records.csv --target milk --fixed sex --random pen"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _files(run):
    RECORDS.sample(frac=1, random_state=0).to_csv("records.csv", index=False)
    herds.pedigree()[::-1].to_csv("pedigree.csv", index=False)
    herds.bed()


def gaussian():
    plain = np.exp(0.75 * (2 * G - G.diagonal()[:, None] - G.diagonal()))
    centring = np.eye(60) - BASE / 50
    return (found := centring @ plain @ centring.T) / found.diagonal()[:50].mean()


def reference(genetic, records=RECORDS, traits=("milk",), random=("pen",)):
    """With a row for each record, and then for each of the 60 animals."""
    rows = pd.concat([records, pd.DataFrame({"animal": NAMES})])
    own = rows.animal.map(NAMES.index).to_numpy()
    kernels = {name: matrix[np.ix_(own, own)] for name, matrix in genetic.items()}
    kernels |= {a: 1.0 * np.equal.outer(*[rows[a].fillna("").to_numpy()] * 2) for a in random}
    return Dense(rows[list(traits)].to_numpy(), np.c_[np.ones(len(own)), own % 2], kernels)


def check(model, written, dense, terms, prefixes=("",)):
    """The report's variances are REML's, and the file has BLUPs and their reliabilities."""
    variances = {name: np.array(a) for name, a in model["variances"].items()}
    assert dense.projection(variances)[3] == pytest.approx(
        dense.projection(dense.fit())[3], abs=2e-3
    )
    check_values(model, written, dense, terms, prefixes)


def check_values(model, written, dense, terms, prefixes=("",)):
    variances = {name: np.array(a) for name, a in model["variances"].items()}
    assert set(variances) == set(dense.kernels)
    each = {name: np.diag(np.atleast_2d(a)) for name, a in variances.items()}
    np.testing.assert_allclose(
        model["heritability"], sum(each[a] for a in terms) / sum(each.values())
    )
    value, pev = (a[-60:].reshape(60, -1) for a in dense.blup(variances, *terms))
    prior = np.diag(dense.covariance(variances, terms)).reshape(dense.n, -1)[-60:]
    written = written.groupby(written.filter(["IID", "animal"]).iloc[:, 0]).first().loc[NAMES]
    for j, prefix in enumerate(prefixes):
        np.testing.assert_allclose(written[f"{prefix}genetic_value"], value[:, j], atol=1e-5)
        np.testing.assert_allclose(
            written[f"{prefix}reliability"], 1 - pev[:, j] / prior[:, j], atol=1e-5
        )
        ranked = written.sort_values(f"{prefix}rank")
        assert ranked[f"{prefix}rank"].tolist() == list(range(1, 61))
        assert ranked[f"{prefix}genetic_value"].is_monotonic_decreasing


def test_the_default_is_an_additive_and_a_gaussian_term(run):
    files = "--predictions p.csv --effects e.csv --ranking r.csv --plot p.png"
    model, dense = (
        run(f"fit herd.bed {JOB} {files} --json").json["model"],
        reference({"additive": G, "gaussian": gaussian()}),
    )
    written = pd.read_csv("p.csv")
    total = written.assign(reliability=written.total_reliability, rank=written.total_rank)
    share = {"heritability": model["total_heritability"]}
    check(model | share, total, dense, ["additive", "gaussian"])
    check(
        model | {"variances": model["additive_variances"]},
        written.assign(genetic_value=written.additive_value),
        reference({"additive": G}),
        ["additive"],
    )
    assert written["set"].tolist() == ["train"] * 50 + ["new"] * 10
    assert pd.read_csv("r.csv").IID.tolist() == written.sort_values("rank").IID.tolist()
    effects, (_, fixed, spread, _) = pd.read_csv("e.csv"), dense.projection(model["variances"])
    assert effects.iloc[21, :4].tolist() == ["m21", 2, 200, "G"]
    np.testing.assert_allclose(
        (FILLED - FILLED[:50].mean(axis=0)) @ effects.effect, written.additive_value, atol=1e-9
    )
    assert model["fixed"]["sex=m"] == pytest.approx(
        {"effect": fixed[1], "sd": spread[1, 1] ** 0.5}, 1e-5
    )
    covariance, entries = dense.sampling_covariance(model["variances"])
    is_genetic = np.array([name in ("additive", "gaussian") for name, *_ in entries])
    slope = is_genetic - model["total_heritability"]
    total = sum(model["variances"].values())
    prior = np.diag([(2 / total) ** 2 * (name == "gaussian") for name, *_ in entries])
    expected = np.sqrt(slope @ np.linalg.solve(np.linalg.inv(covariance) + prior, slope)) / total
    assert model["total_heritability_error"] == pytest.approx(expected, 1e-3)
    assert pathlib.Path("p.png").stat().st_size > 10_000


@pytest.mark.parametrize("flags", ["", pytest.param("--kernel gaussian", marks=slow)])
def test_a_breeders_numbers_are_gblups_beside_a_gaussian_term(run, flags):
    def numbers(flags):
        line = f"fit herd.bed {JOB} {flags} --ranking r.csv --effects e.csv --out m.npz --json"
        share, ranking = run(line).json["model"]["heritability"], pd.read_csv("r.csv")
        run("predict m.npz herd.bed --ranking again.csv")
        pd.testing.assert_frame_equal(pd.read_csv("again.csv"), ranking, atol=1e-6)
        return np.r_[share, ranking["rank"], ranking.reliability, pd.read_csv("e.csv").effect]

    np.testing.assert_allclose(numbers(flags), numbers("--kernel linear"), atol=1e-6)


def test_a_model_of_genotypes_is_private_and_the_report_says_what_it_holds(run):
    outcome = run(f"fit herd.bed {JOB} --out m.npz")
    assert "m.npz holds the genotypes of 60 animals and the training records" in outcome.out
    assert pathlib.Path("m.npz").stat().st_mode & 0o077 == 0


def test_repeated_records_get_a_permanent_effect_unasked(run):
    again = RECORDS.assign(milk=RECORDS.milk + np.sin(range(50)))
    pd.concat([RECORDS, again]).to_csv("records.csv", index=False)
    line = "fit records.csv --target milk --fixed sex --pedigree pedigree.csv --json"
    unasked, asked = run(line), run(f"{line} --random animal")
    assert "gives each a permanent effect" in unasked.err
    expected = asked.json["model"]["variances"]  # A GPU's last digits vary from run to run.
    assert unasked.json["model"]["variances"] == pytest.approx(expected, rel=1e-6)


@slow
def test_among_unrelated_animals_the_noise_is_not_taken_for_a_genetic_term(run):
    found = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        counts = rng.binomial(2, 0.5, (150, 300))
        table = pd.DataFrame(counts, columns=[f"m{j}" for j in range(300)])
        merit = (counts - 1) @ rng.normal(size=300) / 150**0.5
        table.assign(milk=merit + rng.normal(size=150)).to_csv("all.csv", index=False)
        found.append(run("fit all.csv --target milk --json").json["model"]["heritability"])
    np.testing.assert_allclose(found, 0.5, atol=0.35)


def test_one_herd_gives_one_result_in_every_format(run):
    def values(line):
        assert (outcome := run(line)).status == 0, outcome.err
        return pd.read_csv("p.csv")[["predicted", "sd", "genetic_value", "reliability", "rank"]]

    expected = values(f"fit herd.bed {JOB} --predictions p.csv --out bed.npz")
    files = [herds.raw(), herds.vcf(), herds.hapmap(), herds.table()]
    for path in (*files, herds.table("signed.csv", -1)):
        np.testing.assert_allclose(values(f"fit {path} {JOB} --predictions p.csv"), expected, 1e-6)
    for path in files:
        np.testing.assert_allclose(
            values(f"predict bed.npz {path} records.csv --out p.csv"), expected, 1e-6
        )
    pd.read_csv("herd.csv").merge(RECORDS.drop(columns="fat"), how="left").to_csv(
        "all.csv", index=False
    )
    np.testing.assert_allclose(
        values(f"fit {JOB.replace('records', 'all')} --predictions p.csv"), expected, 1e-6
    )


def test_a_few_absent_markers_take_their_mean_and_many_are_an_error(run):
    run(f"fit herd.bed {JOB} --out m.npz")
    outcome = run(f"predict m.npz {herds.bed('few', markers=slice(2, None))} --out few.csv")
    assert "lacks 2 of the model's 40 markers: 'm0', 'm1'. They take their mean" in outcome.err
    pd.read_csv(herds.table()).assign(m0=np.nan, m1=np.nan).to_csv("gaps.csv", index=False)
    run("predict m.npz gaps.csv --out same.csv")
    np.testing.assert_allclose(*(pd.read_csv(a).genetic_value for a in ("few.csv", "same.csv")))
    outcome = run(f"predict m.npz {herds.bed('many', markers=slice(20))}")
    assert (outcome.status, "lacks 20 of the model's 40 markers" in outcome.err) == (1, True)


def test_new_calls_at_markers_that_had_none_in_training_change_nothing(run):
    whole = pd.read_csv(herds.table())
    whole.drop(columns=MARKERS[:8]).to_csv("fewer.csv", index=False)
    whole.assign(**dict.fromkeys(MARKERS[:8], np.nan)).to_csv("blank.csv", index=False)
    found = []
    for name in "fewer", "blank":
        notes = run(f"fit {name}.csv {JOB} --out m.npz").err
        assert ("left out the markers that have no call: 'm0'" in notes) == (name == "blank")
        assert "other allele" not in run("predict m.npz herd.csv --out p.csv").err
        found.append(pd.read_csv("p.csv")[["sd", "genetic_value", "reliability"]])
    np.testing.assert_allclose(*found, 1e-6)


def test_a_plain_table_that_counts_other_alleles_is_refused(run):
    run(f"fit herd.bed {JOB} --out m.npz")
    pd.DataFrame(2 - COUNTS, NAMES, MARKERS).to_csv("swapped.csv")
    assert "seems to count the other allele" in run("predict m.npz swapped.csv").err
    assert "herd.csv names no alleles, so each" in run(f"predict m.npz {herds.table()}").err
    run(f"fit herd.csv {JOB} --out m.npz")
    assert "The model's training table names no alleles" in run("predict m.npz herd.bed").err


@pytest.mark.parametrize("first", [1, 1001])
def test_animals_that_are_numbered_in_a_row_are_matched_by_their_numbers(run, first):
    expected = run(f"fit herd.bed {JOB} --json").json["model"]["variances"]
    pd.DataFrame(COUNTS, range(first, first + 60), MARKERS).to_csv("g.csv")  # As R writes names.
    RECORDS.assign(animal=range(first, first + 50)).rename(columns={"animal": "id"})[::-1].to_csv(
        "records.csv", index=False
    )
    assert run(f"fit g.csv {JOB} --json").json["model"]["variances"] == pytest.approx(
        expected, abs=1e-6
    )


def test_test_records_find_their_animals_in_the_training_genotypes(run):
    RECORDS.assign(milk=RECORDS.milk + 100)[5:9].to_csv("later.csv", index=False)
    assert run(f"fit herd.bed {JOB} --test later.csv --json").json["test"]["rmse"] == pytest.approx(
        100, abs=3
    )
    RECORDS.assign(milk=RECORDS.milk.mask(RECORDS.index == 4, -999)).to_csv(
        "records.csv", index=False
    )
    assert "--missing=-999" in run(f"fit herd.bed {JOB}").err


def test_filters_leave_markers_out(run):
    share = np.nanmean(COUNTS, axis=0) / 2
    kept = (np.minimum(share, 1 - share) >= 0.3) & ~np.isnan(COUNTS).any(axis=0)
    found = run(f"fit herd.bed {JOB} --maf 0.3 --call-rate 0.99 --json").json
    assert found["data"]["inputs"] == [*np.array(MARKERS)[kept], "sex"]
    assert 5 < kept.sum() < 35


def test_a_pedigree_carries_the_markers_to_animals_without_a_genotype(run):
    have, a = np.r_[5:40, 52:56], herds.kinship()
    own = COUNTS[have]
    own = genomic(np.where(np.isnan(own), np.nanmean(own, axis=0), own))
    moments = [[1, own.mean()], [1, own.diagonal().mean()]]
    expected = a[np.ix_(have, have)]
    shift, scale = np.linalg.solve(moments, [expected.mean(), expected.diagonal().mean()])
    own = shift + scale * own  # On the pedigree's base.
    inverse = np.linalg.inv(a)
    inverse[np.ix_(have, have)] += np.linalg.inv(own) - np.linalg.inv(a[np.ix_(have, have)])
    line = f"fit {herds.bed('some', have)} {JOB} --kernel linear --predictions p.csv --json"
    model = run(f"{line} --pedigree pedigree.csv").json["model"]
    dense = reference({"additive": np.linalg.inv(inverse), "pedigree": a})
    check_values(model, whole := pd.read_csv("p.csv"), dense, ["additive", "pedigree"])

    def deviance(roots):
        """With the prior on the pedigree's share, whose mean is 5%."""
        variances = dict(zip(model["variances"], roots**2, strict=True))
        return variances["pedigree"] / np.sum(roots**2) / 0.05 - dense.projection(variances)[3]

    reached = deviance(np.sqrt([*model["variances"].values()]))
    assert reached == pytest.approx(optimize.minimize(deviance, np.ones(4)).fun, abs=0.01)
    herds.pedigree()[:58].to_csv("older.csv", index=False)
    run(f"{line} --pedigree older.csv --out m.npz")
    pathlib.Path("calves.csv").write_text("animal\ncow59\ncow58\ncow3\n")
    assert "'cow59' is in none of the model's files" in run("predict m.npz calves.csv").err
    for data in ("calves.csv --pedigree pedigree.csv", "some.bed"):
        run(f"predict m.npz {data} --out new.csv")
        new = pd.read_csv("new.csv").rename(columns={"animal": "IID"}).set_index("IID")
        columns = ["genetic_value", "reliability"]
        np.testing.assert_allclose(
            new[columns], whole.set_index("IID").loc[new.index, columns], atol=1e-6
        )


def test_under_selection_single_step_keeps_the_genotypes(run):
    """The genotyped animals all lie far above the founders, as selection leaves them."""
    have = np.arange(25, 60)
    lifted = RECORDS.milk + 3 * herds.kinship()[:50, have].mean(axis=1) / 0.1
    RECORDS.assign(milk=lifted).to_csv("records.csv", index=False)
    line = f"fit {herds.bed('young', have)} {JOB} --pedigree pedigree.csv --json"
    variances = run(f"{line} --kernel linear").json["model"]["variances"]
    assert variances["additive"] > 0.3 * sum(variances.values())


@pytest.mark.parametrize("term", ["pedigree", pytest.param("relationship", marks=pytest.mark.slow)])
def test_repeated_records_of_two_traits_with_gaps(run, term):
    rng = np.random.default_rng(0)
    records = pd.concat([RECORDS, RECORDS[:40]], ignore_index=True)
    records[["milk", "fat"]] += np.where(
        np.arange(90)[:, None] % [9, 5] == 1, np.nan, rng.normal(size=(90, 2))
    )
    records.to_csv("records.csv", index=False)
    pd.DataFrame(herds.kinship(), NAMES, NAMES).to_csv("relationship.csv")
    line = "fit records.csv --target milk --target fat --fixed sex --random animal"
    line += f" --{term} {term}.csv"
    model = (outcome := run(f"{line} --predictions p.csv --json")).json["model"]
    dense = reference({term: herds.kinship()}, records, ["milk", "fat"], ["animal"])
    check(model, written := pd.read_csv("p.csv"), dense, [term], ["milk_", "fat_"])
    (a, b), (_, c) = model["variances"][term]
    assert model["genetic_correlations"][0][1] == pytest.approx(b / np.sqrt(a * c))
    empty = records.fat.isna() & records.milk.notna()
    expected = dense.conditional(model["variances"])[0][:90, 1]
    np.testing.assert_allclose(written.fat_predicted[:90][empty], expected[empty], 1e-6)
    assert "'pen' are not in the model" in outcome.err


def test_folds_keep_an_animals_records_together_and_also_know_its_other_traits(run):
    pd.concat(
        [
            RECORDS,
            RECORDS.assign(
                milk=RECORDS.milk + np.sin(range(50)), fat=RECORDS.fat + np.cos(range(50))
            )[:4],
        ]
    ).to_csv("records.csv", index=False)
    line = "herd.bed records.csv --target milk --target fat --fixed sex --kernel linear"
    found, written = run(f"cv {line} --folds 3 --out p.csv --json").json, pd.read_csv("p.csv")
    assert written.groupby("IID").fold.nunique().max() == 1
    records = written.rename(
        columns={"IID": "animal", "milk_observed": "milk", "fat_observed": "fat"}
    )
    first = (written.fold == 1).to_numpy()
    for hidden, column, scores in (
        (np.c_[first, first], "milk_predicted", found),
        (
            np.c_[first, written.fold == 2],
            "milk_predicted_with_others",
            found["other_traits_known"],
        ),
    ):
        own = records.copy()
        own[["milk", "fat"]] = own[["milk", "fat"]].mask(hidden)
        dense = reference({"additive": G}, own, ["milk", "fat"], ["animal"])
        expected = dense.conditional(dense.fit())[0][:54, 0][first]
        np.testing.assert_allclose(written[column][first], expected, atol=0.03)
        ability = np.corrcoef(written[column][first], records.milk[first])[0, 1]
        assert scores["folds"]["1"]["correlation"][0] == pytest.approx(ability)
        if scores is found:
            genetic = dense.blup(dense.fit(), "additive")[0][:54, 0][first]
            adjusted = np.corrcoef(genetic, records.milk[first] - expected + genetic)[0, 1]
            assert found["folds"]["1"]["adjusted_correlation"][0] == pytest.approx(
                adjusted, abs=0.01
            )


def test_a_model_of_genotypes_takes_markers_in_python_and_can_be_resumed(run):
    first = run(
        "fit herd.bed records.csv --target milk --out m.npz --predictions p.csv --json"
    ).json
    model, written = jbrnn.load("m.npz"), pd.read_csv("p.csv")
    p = jbrnn.predictive(model, pd.DataFrame(FILLED, columns=MARKERS))
    np.testing.assert_allclose([p.mean, p.std], written[["predicted", "sd"]].T, 1e-7)
    jbrnn.save("again.npz", model, notes=jbrnn.storage.notes("m.npz"))
    found = run(f"predict again.npz {herds.vcf()} --json").json["predictions"]["predicted"]
    np.testing.assert_allclose(found, written.predicted, 1e-7)
    again = run("fit herd.bed records.csv --resume m.npz --test herd.vcf --json").json
    assert again["model"]["epochs"] < first["model"]["epochs"]
    assert again["test"]["rmse"] == pytest.approx(first["train"]["rmse"], 0.01)


@slow
@pytest.mark.parametrize(("kind", "noise"), [("classes", np.pi**2 / 3), ("ordinal", 1)])
def test_classes_have_a_heritability_on_the_liabilitys_scale(run, kind, noise):
    grades = np.digitize(RECORDS.milk, [31] if kind == "classes" else [30, 32])
    RECORDS.assign(milk=grades).to_csv("records.csv", index=False)
    model = run(
        f"fit herd.bed {JOB} --kernel linear --likelihood {kind} --ranking r.csv --json"
    ).json["model"]
    total = sum(model["variances"].values()) + noise
    assert model["heritability"] == pytest.approx(model["variances"]["additive"] / total)
    values = pd.read_csv("r.csv").set_index("IID").genetic_value[NAMES[:50]]
    assert np.corrcoef(values, grades)[0, 1] > 0.4


@slow
@pytest.mark.parametrize(
    "flags",
    [
        "--neurons 2",
        "--kernel matern52",
        "--members 2",
        "--devices all",
        "--inducing 20",
        "--likelihood student",
    ],
)
def test_other_models_of_the_markers_take_the_same_files(run, flags):
    line = f"herd.bed {JOB} --pedigree pedigree.csv {flags}"
    assert (
        run(f"fit {line} --out m.npz --predictions p.csv --plot p.png --json").json["train"][
            "correlation"
        ]
        > 0.6
    )
    found = run(f"predict m.npz {herds.raw()} records.csv --json").json["predictions"]
    for name in ("predicted", "genetic_value"):
        np.testing.assert_allclose(found[name], pd.read_csv("p.csv")[name], atol=1e-6)


@pytest.mark.parametrize(
    "flags", ["--neurons 0", pytest.param("--random pen", marks=slow), pytest.param("", marks=slow)]
)
def test_an_ordinary_table_takes_fixed_effects_and_rows_that_lack_a_target(run, flags):
    table = RECORDS.assign(age=FILLED[:50, 0] + 0.1, fat=RECORDS.fat.mask(RECORDS.index % 3 == 0))
    table.to_csv("t.csv", index=False)
    found = run(
        f"fit t.csv --target milk --target fat --fixed sex {flags} --effects e.csv --out m.npz "
        "--json"
    ).json
    assert found["train"]["rows"] == [50, 33]
    effect = pd.read_csv("e.csv").set_index("input").loc["sex=m"]
    assert abs(effect.fat_effect - 2) < 2.5 * effect.fat_sd < 2
    np.testing.assert_allclose(
        run("predict m.npz t.csv --json").json["test"]["rmse"], found["train"]["rmse"]
    )


@pytest.mark.parametrize(
    ("change", "line", "words"),
    [
        (
            {"animal": ["stray", *NAMES[1:50]]},
            "herd.bed records.csv --pedigree pedigree.csv",
            "line 2: the animal 'stray' is in no other file",
        ),
        (
            {"animal": ["stray", *NAMES[1:50]]},
            "records.csv --pedigree pedigree.csv",
            "'stray' is in no other file: not in pedigree.csv",
        ),
        ({"animal": range(50)}, "records.csv --pedigree pedigree.csv", "with --id"),
        ({"barn": RECORDS.pen > "pen3"}, "herd.bed records.csv --fixed pen,barn", "confounded"),
        ({}, "herd.bed records.csv --fixed sexe", "Did you mean 'sex'"),
        ({}, "herd.bed records.csv --fixed sex --random sex", "only one of"),
        ({"pen": "one"}, "herd.bed records.csv --random pen", "2 levels or more"),
        ({}, "records.csv herd.bed", "genotypes, which come before"),
        (
            {"animal": range(50)},
            "herd.bed records.csv",
            "'animal' has '0', '1', '2'. Names must agree",
        ),
        ({}, "records.csv --maf 0.1", "are for genotypes"),
        ({}, "records.csv --ranking r.csv", "needs genetic terms"),
        ({}, "herd.bed records.csv --no-impute", "sample 4, column 'm1' has no value"),
        (
            {},
            "herd.bed records.csv --pedigree pedigree.csv --ranking pedigree.csv",
            "is also an input",
        ),
    ],
)
def test_a_mistake_is_one_line(run, change, line, words):
    RECORDS.assign(**change).to_csv("records.csv", index=False)
    outcome = run(f"fit {line} --target milk")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert words in outcome.err


def unnamed(path, marker):
    """Rewrites a .raw file as PLINK does where all animals have one allele at this marker."""
    table = pd.read_csv(path, sep=" ")
    table = table.rename(columns={f"{marker}_A": f"{marker}_0"}).assign(**{f"{marker}_0": 0})
    table.to_csv(path, sep=" ", index=False, na_rep="NA")
    return path


@pytest.mark.parametrize("flags", ["", "--neurons 0"])
@pytest.mark.parametrize("training", [herds.bed, herds.raw])
@pytest.mark.parametrize("extreme", [np.argmin, np.argmax], ids=["rare", "common"])
def test_a_marker_without_its_minor_allele_has_the_common_one(run, flags, training, extreme):
    j = extreme(FILLED.mean(axis=0))
    run(f"fit {training()} records.csv --target milk {flags} --out m.npz")
    fixed = pd.read_csv(herds.raw("fixed.raw"), sep=" ")
    fixed[f"m{j}_A"] = 2 * (extreme is np.argmin)
    fixed.to_csv("fixed.raw", sep=" ", index=False, na_rep="NA")
    expected = run("predict m.npz fixed.raw --json").json["predictions"]
    report = run(f"predict m.npz {unnamed(herds.raw('new.raw'), f'm{j}')} --json").json
    np.testing.assert_allclose(report["predictions"]["predicted"], expected["predicted"])


def test_too_few_animals_cannot_show_which_allele_they_have(run):
    run("fit herd.bed records.csv --target milk --out m.npz")
    pd.read_csv(herds.raw(), sep=" ")[:1].to_csv("herd.raw", sep=" ", index=False)
    for marker in MARKERS[:20]:
        unnamed("herd.raw", marker)
    assert "too few to tell. Give their .bed file" in run("predict m.npz herd.raw").err


@pytest.mark.parametrize("scale", [0.5, 2])
def test_dosages_in_halves_or_of_a_tetraploid_give_the_same_herd(run, scale):
    line = f"{JOB} --kernel linear --predictions p.csv --effects e.csv --out m.npz"
    run(f"fit {herds.table()} {line}")
    expected, effects = pd.read_csv("p.csv"), pd.read_csv("e.csv").effect
    (scale * pd.read_csv("herd.csv", index_col="animal")).to_csv("scaled.csv")
    assert run(f"fit scaled.csv {line}").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), expected, atol=1e-6)
    np.testing.assert_allclose(pd.read_csv("e.csv").effect, effects / scale, atol=1e-6)
    again = run("predict m.npz scaled.csv --json").json["predictions"]["genetic_value"]
    np.testing.assert_allclose(again, expected.genetic_value, atol=1e-6)
    run("fit scaled.csv records.csv --target milk --kernel linear --predictions p.csv --out m.npz")
    in_python = jbrnn.predict(jbrnn.load("m.npz"), scale * FILLED)
    np.testing.assert_allclose(in_python, pd.read_csv("p.csv").predicted, 1e-6)


def test_ratings_are_no_genotypes_unasked(run):
    ratings = pd.DataFrame(np.nan_to_num(2 * COUNTS), columns=MARKERS).assign(y=np.sin(range(60)))
    ratings.to_csv("ratings.csv", index=False)
    assert "genotyped" not in run("fit ratings.csv --target y --neurons 0 --json").json["data"]


@pytest.mark.parametrize("data", ["records.csv", "two.bed records.csv --kernel linear"])
def test_a_fam_whose_names_repeat_between_families_is_the_pedigree(run, data):
    """Its second family has no records, and comes first."""
    line = "--target milk --fixed sex --json"
    herds.bed("two")
    strangers = herds.pedigree()[:10].assign(animal=lambda table: "other" + table.animal)
    pd.concat([strangers, herds.pedigree()]).to_csv("pedigree.csv", index=False)
    expected = run(f"fit {data} {line} --pedigree pedigree.csv").json["model"]["heritability"]
    trios = herds.pedigree().assign(sex=0, trait=-9)
    fam = pd.concat({"other": trios[:10], "ours": trios}).droplevel(1)
    fam.to_csv("all.fam", sep=" ", header=False)
    fam.loc["ours"].to_csv("two.fam", sep=" ", header=False)
    RECORDS.rename(columns={"animal": "IID"}).assign(FID="ours").to_csv("records.csv", index=False)
    report = run(f"fit {data} {line} --pedigree all.fam").json
    assert report["data"]["in_pedigree"] == 70
    assert report["model"]["heritability"] == pytest.approx(expected)


def test_a_saved_sample_predicts_what_it_predicted(run):
    samples = pathlib.Path(__file__).parent / "samples"
    found = run(f"predict {samples}/herd.npz {samples}/herd.csv --json").json["predictions"]
    expected = pd.read_csv(samples / "herd-predicted.csv", index_col="IID")
    found = pd.DataFrame(found).drop(columns=["reliability", "rank"])
    found = found.rename(columns=lambda name: name.removeprefix("total_"))
    np.testing.assert_allclose(found[expected.columns], expected, 1e-6)


@pytest.mark.parametrize(("offset", "code"), [(0, 5), (0, 9), (0, -1), (0, -9), (-1, 9)])
def test_a_code_for_missing_calls_in_a_plain_table_is_a_gap(run, offset, code):
    clean = pd.read_csv(herds.table(offset=offset))
    clean.fillna(code).to_csv("coded.csv", index=False)
    run(f"fit herd.csv {JOB} --kernel linear --ranking clean.csv")
    fitted = run(f"fit coded.csv {JOB} --kernel linear --ranking r.csv --out m.npz")
    assert f"{code} among the genotypes is taken for a missing call" in fitted.err
    pd.testing.assert_frame_equal(pd.read_csv("r.csv"), pd.read_csv("clean.csv"))
    assert run("predict m.npz coded.csv").out == run("predict m.npz herd.csv").out


def test_a_3_among_a_diploids_counts_is_refused(run):
    coded = pd.read_csv(herds.table())
    coded.iloc[0, 1:6] = 3
    coded.to_csv("coded.csv", index=False)
    assert "but also holds 3" in run(f"fit coded.csv {JOB} --kernel linear").err
