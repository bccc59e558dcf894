"""Beside random effects, the automatic model's intervals hold, and its variances stay REML's."""

import numpy as np
import pandas as pd
import pytest

import jbrnn

FIT = "fit t.csv --target y --random site --test new.csv --predictions p.csv --json"


def sites(seed, rows, noise=lambda x: 0.3, copies=1):
    """Writes training rows with eight inputs and twelve sites, and returns 1,000 new ones."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows + 1000, 8))
    site = rng.integers(12, size=len(x))
    effects = rng.normal(0, 0.7, (12, 2))[site]
    errors = rng.normal(size=(2, len(x)))
    y = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2] + effects[:, 0] + noise(x) * errors[0]
    z = y / 2 + x[:, 4] ** 2 + effects[:, 1] + 0.3 * errors[1]
    z[rng.random(len(x)) < 0.15] = np.nan
    frame = pd.DataFrame(x, columns=list("abcdefgh")).assign(site=site, y=y, z=z)
    pd.concat([frame[:rows]] * copies).to_csv("t.csv", index=False)
    frame[rows:].to_csv("new.csv", index=False)
    return frame[rows:]


@pytest.mark.parametrize(
    ("flags", "copies"),
    [("--drop z", 1), ("--drop z", 3), pytest.param("--target z", 1, marks=pytest.mark.slow)],
)
def test_a_few_rows_do_not_flatter_the_intervals(run, flags, copies):
    coverage = []
    for seed in range(4):
        sites(seed, 60, copies=copies)
        coverage.append(run(f"{FIT} {flags}").json["test"]["coverage"])
    assert 0.91 < np.mean(coverage) < 0.985


def test_a_noisy_group_gets_wider_intervals_and_the_variances_are_not_widened(run):
    new = sites(0, 240, noise=lambda x: np.where(x[:, 7] > 0.5, 1, 0.2))
    report = run(f"{FIT} --drop z --out m.npz").json["model"]
    written = pd.read_csv("p.csv").query("set == 'test'")
    is_noisy = (new.h > 0.5).to_numpy()
    is_covered = written.observed.between(written.lower, written.upper)
    assert min(is_covered[is_noisy].mean(), is_covered[~is_noisy].mean()) > 0.86
    assert written.sd[is_noisy].mean() > 2 * written.sd[~is_noisy].mean()
    assert report["variances"]["noise"] == pytest.approx(0.25 * 1 + 0.75 * 0.04, 0.3)
    assert 0 < report["variance_errors"]["site"] < report["variances"]["site"]
    assert jbrnn.load("m.npz").inflation == 1


def test_a_mistyped_cell_gives_no_absurd_prediction(run):
    sites(0, 60)[:2].assign(a=[0, 5000]).to_csv("new.csv", index=False)
    run(f"{FIT} --drop z")
    usual, wild = pd.read_csv("p.csv").query("set == 'test'").itertuples()
    assert abs(wild.predicted) < 10
    assert wild.sd > 10 * usual.sd


@pytest.mark.parametrize("flags", ["--drop z", pytest.param("--target z", marks=pytest.mark.slow)])
def test_the_only_row_of_a_fixed_level_widens_no_interval(run, flags):
    sites(1, 60).assign(batch="a").to_csv("new.csv", index=False)
    training = pd.read_csv("t.csv")
    widths = []
    for lone in 1, 30:
        training.assign(batch=np.where(training.index < lone, "b", "a")).to_csv(
            "t.csv", index=False
        )
        run(f"{FIT} {flags} --fixed batch")
        widths.append(pd.read_csv("p.csv").query("set == 'test'").filter(regex="sd$").median())
    np.testing.assert_allclose(*widths, rtol=0.15)


def test_new_levels_and_effects_that_are_only_a_part_get_notes(run):
    sites(0, 60)[:2].assign(site=77).to_csv("new.csv", index=False)
    notes = run(f"{FIT} --drop z --effects e.csv").err
    assert "'site' has '77', which the model has not learned" in notes
    assert "only the linear part" in notes


def test_an_input_that_acts_nonlinearly_is_given_no_slope(run):
    sites(1, 60).assign(batch="a").to_csv("new.csv", index=False)
    training = pd.read_csv("t.csv")
    is_second = training.index < 30
    training = training.assign(batch=np.where(is_second, "b", "a"), y=training.y + 5 * is_second)
    training.to_csv("t.csv", index=False)
    run(f"{FIT} --drop z --fixed batch --effects e.csv")
    effects = pd.read_csv("e.csv", index_col="input")
    assert effects.loc[list("abcdefgh")].isna().all(axis=None)
    assert effects.effect["batch=b"] == pytest.approx(5, abs=0.5)
