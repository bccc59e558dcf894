"""Genotypes, written here bit by bit from PLINK's description of its format."""

import pathlib

import numpy as np
import pandas as pd
import pytest

import jbrnn
from tests.cases import fit

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.integers(0, 3, (100, 3)).astype(float)
TRAIT = COUNTS @ [1, -0.5, 0] + RANDOM.normal(0, 0.2, 100)
COUNTS[3, 1] = np.nan
FILLED = np.where(np.isnan(COUNTS), np.nanmean(COUNTS, axis=0), COUNTS)
NAMES = [f"cow{i}" for i in range(100)]


def write(stem, counts=COUNTS, markers=("m0 A G", "m1 C T", "m2 A C"), names=NAMES):
    codes = np.select([counts == 2, counts == 1, counts == 0], [0, 2, 3], 1).T
    packed = codes.reshape(len(markers), -1, 4) @ [1, 4, 16, 64]
    pathlib.Path(f"{stem}.bed").write_bytes(b"\x6c\x1b\x01" + packed.astype("u1").tobytes())
    lines = (f"1 {name} 0 {i} {a} {b}\n" for i, (name, a, b) in enumerate(map(str.split, markers)))
    pathlib.Path(f"{stem}.bim").write_text("".join(lines))
    lines = (f"herd{i // 50} {name} 0 0 2 {TRAIT[i % 100]}\n" for i, name in enumerate(names))
    pathlib.Path(f"{stem}.fam").write_text("".join(lines))


def traits(names=NAMES):
    return pd.DataFrame({"FID": np.repeat(["herd0", "herd1"], 50), "IID": names, "milk": TRAIT})


@pytest.mark.parametrize("form", ["csv", "no header", "fam", "families"])
def test_traits_are_matched_by_identifier(run, form):
    write("herd", names=(names := NAMES[:50] * 2 if form == "families" else NAMES))
    shuffled = traits(names).sample(frac=1, random_state=0)
    if form == "csv":
        shuffled[["milk", "IID"]].rename(columns={"IID": "animal"}).to_csv("t.txt", index=False)
    else:
        shuffled.to_csv("t.txt", sep=" ", index=False, header=form != "no header")
    report = run(f"fit herd.bed {'t.txt' * (form != 'fam')} --neurons 4 --json").json
    assert report["train"]["rmse"] == pytest.approx(float(fit(FILLED, TRAIT).rmse), 1e-4)
    assert report["data"]["imputed"] == 1


def test_new_genotypes_are_matched_by_marker_and_allele(run):
    write("herd")
    run("fit herd.bed --neurons 4 --out m.npz")
    write("new", COUNTS[:, ::-1] * [1, 1, -1] + [0, 0, 2], ("m2 A C", "m1 C T", "m0 G A"))
    found = run("predict m.npz new.bed --json").json
    expected = jbrnn.predict(jbrnn.load("m.npz"), FILLED)
    np.testing.assert_allclose(found["predictions"]["predicted"], expected)
    assert found["identifiers"]["IID"] == NAMES
    write("new", markers=("m0 T C", "m1 C T", "m2 A C"))
    assert "'m0' has the alleles T/C" in run("predict m.npz new.bed").err


def test_animals_without_a_record_are_predicted(run):
    write("herd", np.vstack([COUNTS, COUNTS[:4]]), names=[*NAMES, *"abcd"])
    extra = pd.DataFrame({"FID": "herd2", "IID": ["a", "stranger"], "milk": [-9, 1]})
    pd.concat([traits(), extra]).to_csv("t.txt", sep="\t", index=False)
    notes = run("fit herd.bed t.txt --neurons 4 --predictions p.csv").err
    assert ("-9 is taken as a gap" in notes, "'stranger'" in notes) == (True, True)
    written = pd.read_csv("p.csv")
    assert written.IID[written["set"] == "new"].tolist() == list("abcd")
    np.testing.assert_allclose(written.predicted[100:], written.predicted[:4])


def test_files_that_do_not_belong_together(run):
    write("herd")
    traits([name.upper() for name in NAMES]).to_csv("other.csv", index=False)
    assert "share no identifier" in run("fit herd.bed other.csv").err
    pd.concat([traits(), traits()[:1]]).to_csv("twice.csv", index=False)
    assert "'cow0' twice, at lines 2 and 102" in run("fit herd.bed twice.csv --neurons 4").err
    (bed := pathlib.Path("herd.bed")).write_bytes(bed.read_bytes()[:-1])
    assert "cut short" in run("fit herd.bed").err
    pathlib.Path("herd.bim").unlink()
    assert "herd.bim is missing" in run("fit herd.bed").err
