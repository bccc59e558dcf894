"""How a formula is read and coded, and what is refused. Nothing here is fitted."""

import numpy as np
import pandas as pd
import pytest

from jbrnn import genetics, mixed
from jbrnn.pipeline.formula import estimability, fitting, syntax
from jbrnn.pipeline.formula.coding import Entries
from tests.mixed import populations

TRIAL = populations.trial()
PEDIGREE, RECORDS, _ = populations.herd(100)


def problem(formula, frame=TRIAL, **request):
    return fitting.problem_of(formula, frame, fitting.Request(**request))


def columns(formula, frame=TRIAL):
    design = problem(formula, frame).design
    return [name for term in design.fixed.terms for name in term.names(design.variables)]


@pytest.mark.parametrize(
    ("right", "has_intercept", "terms", "bars"),
    [
        ("a * b - a", True, "b a:b", ""),
        ("(a + b + c)^2 - 1", False, "a b c a:b a:c b:c", ""),
        ("0 + a / b + b:a", False, "a a:b", ""),
        ("-1 + log(`my x`) + I(-x^2)", False, "log(my x) I(-x^2)", ""),
        ("(x | a/b/c)", True, "", "1 x|a; 1 x|a:b; 1 x|a:b:c"),
        ("x + (x - 1 | g) + (1 + x || h) + offset(t)", True, "x", "x|g; 1 x||h"),
    ],
)
def test_terms_follow_the_algebra_of_r(right, has_intercept, terms, bars):
    formula = syntax.parse(f"y ~ {right}")
    assert formula.fixed.has_intercept == has_intercept
    assert " ".join(map(syntax.name_of, formula.fixed.terms)) == terms
    written = [
        " ".join(["1"] * bar.terms.has_intercept + list(map(syntax.name_of, bar.terms.terms)))
        + ("|" if bar.are_correlated else "||")
        + syntax.name_of(bar.grouping)
        for bar in formula.bars
    ]
    assert "; ".join(written) == bars


def test_factors_get_the_columns_that_r_gives_them():
    assert columns("y ~ site * dose") == [
        *("site[Elm]", "site[Oak]", "dose", "site[Elm]:dose", "site[Oak]:dose")
    ]
    assert columns("y ~ 0 + site + factor(block)") == [
        *("site[Ash]", "site[Elm]", "site[Oak]", "factor(block)[2]")
    ]
    assert columns("y ~ site / factor(block)")[2:] == [
        f"site[{site}]:factor(block)[2]" for site in ("Ash", "Elm", "Oak")
    ]
    declared = TRIAL.assign(site=pd.Categorical(TRIAL.site, ["Oak", "Yew", "Elm", "Ash"]))
    assert columns("y ~ site", declared) == ["site[Elm]", "site[Ash]"]


def test_poly_and_scale_are_learned_from_the_training_rows():
    design = problem("y ~ poly(dose, 3) + scale(block) + I(-block^2 * dose)").design
    values = np.column_stack([e.values for e in design.fixed.entries(design.variables, TRIAL)])
    expected, _ = np.linalg.qr(np.vander(TRIAL.dose - 100, 4, increasing=True))
    np.testing.assert_allclose(abs(values[:, :3]), abs(expected[:, 1:]), atol=1e-10)
    np.testing.assert_allclose(values[:, 3], (TRIAL.block - TRIAL.block.mean()) / TRIAL.block.std())
    np.testing.assert_allclose(values[:, 4], -(TRIAL.block**2) * TRIAL.dose)
    np.testing.assert_allclose(design.rows(TRIAL[:5]).x, design.rows(TRIAL).x[:5])


def test_collinear_columns_are_dropped_and_named():
    frame = TRIAL.assign(twice=2 * TRIAL.dose + 1, is_oak=TRIAL.site == "Oak", year=2024)
    with pytest.warns(UserWarning, match=r"Dropped 'twice', 'is_oak\[True\]', 'year' from"):
        assert columns("y ~ site + dose + twice + is_oak + year", frame) == [
            *("site[Elm]", "site[Oak]", "dose")
        ]


@pytest.mark.parametrize("most", [3000, 70])
@pytest.mark.parametrize("has_intercept", [True, False])
def test_wide_terms_keep_as_many_columns_as_their_rank(monkeypatch, most, has_intercept):
    """Two crossed factors in three unconnected parts, a factor nested in one, and a covariate."""
    monkeypatch.setattr(estimability, "MOST_OTHER_COLUMNS", most)
    rng = np.random.default_rng(0)
    part = rng.integers(3, size=2000)
    codes = 30 * part + rng.integers(30, size=2000), 25 * part + rng.integers(25, size=2000)
    ones = np.ones(2000)
    terms = [
        Entries(codes[0] // 10 - 1, ones, 8),
        Entries(codes[0] - has_intercept, ones, 90 - has_intercept),
        Entries(codes[1] - 1, ones, 74),
        Entries(0 * part, rng.normal(size=2000), 1),
    ]
    estimable = estimability.of(terms, has_intercept, 2000)
    constant = [ones[:, None]] * has_intercept
    whole = np.hstack([*constant, *(term.dense() for term in terms)])
    kept = np.hstack(
        [*constant, *(t.dense()[:, k] for t, k in zip(terms, estimable.is_kept, strict=True))]
    )
    assert kept.shape[1] == np.linalg.matrix_rank(kept) == np.linalg.matrix_rank(whole)
    vectors = rng.normal(size=(2000, 2))
    expected = vectors - kept @ np.linalg.lstsq(kept, vectors)[0]
    np.testing.assert_allclose(estimable.residuals(vectors), expected, atol=1e-8)


def test_rows_with_gaps_are_left_out_with_a_count():
    frame = TRIAL.assign(unused=np.nan)
    frame.loc[[0, 1], "dose"] = np.nan
    frame.loc[2, "variety"] = ""
    frame.loc[3, "y"] = np.nan
    with pytest.warns(UserWarning, match="Left out 3 records with a gap in 'dose', 'variety'"):
        fitted = problem("y ~ dose + (1 | variety)", frame)
    np.testing.assert_array_equal(fitted.y[:, 0], TRIAL.y[4:])


@pytest.mark.parametrize(
    "written",
    [
        lambda pedigree: pedigree.replace(0, np.nan),
        lambda pedigree: pedigree.replace(0, -1)[["dam", "animal", "sire"]],
        lambda pedigree: pedigree.astype(str).replace("0", "").iloc[::-1],
        lambda pedigree: pedigree[20:].set_axis(["a", "b", "c"], axis=1),
        lambda pedigree: pd.concat([pedigree, pedigree[30:33]]).astype("Int64").astype("category"),
    ],
)
def test_a_pedigree_may_be_written_in_any_usual_way(written):
    def inbreeding(pedigree):
        fitted = problem("milk ~ (1 | animal)", RECORDS, pedigree={"animal": pedigree})
        return fitted.design.random[0].kinship.related.inbreeding[fitted.x[:, 0].astype(int)]

    assert inbreeding(PEDIGREE).max() > 0.1
    np.testing.assert_allclose(inbreeding(written(PEDIGREE)), inbreeding(PEDIGREE))


def test_an_animal_may_be_called_0_beside_another_mark():
    fitted = problem(
        "milk ~ (1 | animal)",
        RECORDS.assign(animal=RECORDS.animal - 1),
        pedigree={"animal": PEDIGREE - 1},
    )
    parents = fitted.design.random[0].kinship.related.parents
    np.testing.assert_array_equal(parents[20:], PEDIGREE[["sire", "dam"]][20:] - 1)


WITH_WORD = TRIAL.assign(dose=TRIAL.dose.astype(str).mask(TRIAL.index == 4, "lost"))
UNRELATED = pd.DataFrame({"animal": np.arange(1, 101), "sire": 0, "dam": 0})
SINGLE = RECORDS.drop_duplicates("animal")
LOOP = PEDIGREE.assign(sire=PEDIGREE.sire.mask(PEDIGREE.animal == PEDIGREE.sire[25], 26))


@pytest.mark.parametrize(
    ("formula", "frame", "settings", "message"),
    [
        ("y ~ Dose", TRIAL, {}, "no column 'Dose'. Did you mean 'dose'"),
        ("y ~ . + (1 | site)", TRIAL, {}, "a dot for all other columns is not supported"),
        ("y ~ s(dose)", TRIAL, {}, "the function s is not supported"),
        ("y ~ eval('1')", TRIAL, {}, "the function eval is not supported"),
        ("y ~ 1 | site", TRIAL, {}, r"a random term needs brackets"),
        ("y ~ dose:(1 | site)", TRIAL, {}, "can only be added"),
        ("y ~ my dose", TRIAL, {}, "'dose' is out of place"),
        ("y ~ (1 | site", TRIAL, {}, "cannot be read"),
        ("~ dose", TRIAL, {}, "cannot be read"),
        ("y + dose", TRIAL, {}, "A formula is text like"),
        ("y ~ dose", TRIAL.to_numpy(), {}, "must be a data frame"),
        ("y ~ dose", WITH_WORD, {}, "'dose' has 'lost' among numbers"),
        ("dose ~ site", WITH_WORD, {}, "'dose' has 'lost' in row 5"),
        ("y ~ log(block - 1)", TRIAL, {}, "not finite in row 3, where block is 1"),
        ("dose ~ I(2 * dose)", TRIAL, {}, "follows exactly from the fixed effects"),
        ("y ~ factor(dose)", TRIAL, {}, "leave nothing to estimate a variance from"),
        ("y ~ site + (1 | site)", TRIAL, {}, "cannot identify the variance of 'site'"),
        ("y ~ (1 | one)", TRIAL.assign(one="a"), {}, "cannot identify the variance of 'one'"),
        ("y ~ (1 | site:block:variety)", TRIAL, {}, "from that of the residual, since its levels"),
        (
            "y ~ (1 | site) + (1 | same)",
            TRIAL.assign(same=TRIAL.site),
            {},
            "'same' from that of 'site'",
        ),
        (
            "y ~ (x | variety)",
            TRIAL.assign(x=TRIAL.variety < "V10"),
            {},
            "one coefficient from another's",
        ),
        ("y ~ (1 | site) + (dose | site)", TRIAL, {}, r"a random \(Intercept\) twice"),
        ("y ~ (variety | site)", TRIAL, {}, "has 20 random coefficients"),
        ("y ~ (1 | site)", TRIAL, {"variances": {"sites": 1}}, "has 'sites', but the model's are"),
        ("y ~ (1 | site)", TRIAL, {"variances": {"site": -1}}, "'site' is negative"),
        ("y ~ (dose | site)", TRIAL, {"variances": {"site": 1}}, "must be a 2 x 2 matrix"),
        ("y ~ (1 | site)", TRIAL, {"variances": {"residual": 0}}, "must be positive"),
        ("y ~ (1 | site)", TRIAL, {"residual": "dose"}, "with fewer than 3 records"),
        ("y ~ (1 | site)", TRIAL.assign(w=-1), {"weights": "w"}, "weight in row 1 is -1"),
        ("y ~ (1 | site)", TRIAL, {"likelihood": "gamma"}, "likelihood is one of"),
        ("y ~ (1 | site)", TRIAL, {"likelihood": "binomial"}, "write cbind"),
        ("site ~ (1 | variety)", TRIAL, {"likelihood": "ordinal"}, "have no order"),
        ("milk ~ (1 | herd)", RECORDS, {"pedigree": PEDIGREE}, "must be a dict by grouping"),
        (
            "milk ~ (1 | herd)",
            RECORDS,
            {"pedigree": {"cow": PEDIGREE}},
            r"no term like \(1 \| cow\)",
        ),
        (
            "milk ~ (1 | animal)",
            RECORDS,
            {"pedigree": {"animal": PEDIGREE[:99]}},
            "has '100', which its",
        ),
        ("milk ~ (1 | animal)", RECORDS, {"pedigree": {"animal": LOOP}}, "has a loop"),
        (
            "milk ~ (1 | animal)",
            SINGLE,
            {"pedigree": {"animal": UNRELATED}},
            "from that of the residual",
        ),
    ],
)
def test_bad_input_gets_one_line_that_names_it(formula, frame, settings, message):
    with pytest.raises(ValueError, match=message) as error:
        mixed.fit(formula, frame, **settings)
    assert "\n" not in str(error.value)


def test_relatives_or_a_held_variance_identify_single_records():
    assert (
        problem("milk ~ (1 | animal)", SINGLE, pedigree={"animal": PEDIGREE}).design.records == 80
    )
    assert problem("milk ~ (1 | animal)", SINGLE, variances={"residual": 0.5}).design.held == (
        "residual",
    )


def test_a_mark_for_unknown_parents_does_not_become_the_founders_ancestor():
    marked = PEDIGREE.replace(0, -99)
    with pytest.raises(ValueError, match="-99 as both parents of"):
        problem("milk ~ (1 | animal)", RECORDS, pedigree={"animal": marked})
    with pytest.raises(ValueError, match="-99 as both parents of"):
        genetics.relationships(marked.animal, marked.sire, marked.dam)
    selfed = pd.concat([marked, pd.DataFrame({"animal": [-99], "sire": 0, "dam": 0})])
    design = problem("milk ~ (1 | animal)", RECORDS, pedigree={"animal": selfed}).design
    assert design.random[0].kinship.related.inbreeding[1] == 0.5


def test_long_names_that_floating_point_has_rounded_are_refused():
    pedigree = (PEDIGREE + 10**17).where(PEDIGREE > 0)
    with pytest.raises(ValueError, match=r"'sire' has levels such as 1e\+17"):
        problem("milk ~ (1 | animal)", RECORDS, pedigree={"animal": pedigree})


def test_spaces_around_a_level_do_not_make_another():
    untidy = TRIAL.assign(site=TRIAL.site.astype(str) + np.resize(["", " ", ""], len(TRIAL)))
    assert columns("y ~ site", untidy) == columns("y ~ site")
