"""Genotypes, pedigrees and relationship matrices, as people save them."""

import gzip
import pathlib

import numpy as np
import pandas as pd
import pytest

import jbrnn
from jbrnn.genetics import pedigrees
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import alleles
from jbrnn.tables.io import reading, relatives
from tests import herds
from tests.herds import COUNTS, MARKERS, NAMES


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(path, old, new, count=1):
    file = pathlib.Path(path)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, count))
    return path


def packed(path):
    pathlib.Path(f"{path}.gz").write_bytes(gzip.compress(pathlib.Path(path).read_bytes()))
    return f"{path}.gz"


def from_windows(path, encoding="utf-8"):
    file = pathlib.Path(path)
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    return path


def five_columns():
    changed(herds.bed().replace("bed", "bim"), "\t0\t", "\t", -1)
    return "herd.bed"


FORMS = {
    "bed": herds.bed,
    "bim of five columns": five_columns,
    "raw": herds.raw,
    "raw, packed, with tabs": lambda: packed(changed(herds.raw(), " ", "\t", -1)),
    "raw from Windows": lambda: from_windows(herds.raw(), "utf-16"),
    "vcf": herds.vcf,
    "vcf, packed": lambda: packed(herds.vcf()),
    "vcf from Windows": lambda: from_windows(herds.vcf()),
    "dosages before calls": lambda: herds.vcf(
        words=("0/1:0", "0/0:1.0", "1/1:.", "./.:."), form="GT:DS"
    ),
    "dosages alone": lambda: herds.vcf(words=("0", "1", "2", "."), form="DS"),
    "undeclared dosages": lambda: changed(
        herds.vcf(words=("0", "1.0", "2", "."), form="DS"), "ID=DS", "ID=XY"
    ),
    "haploid and half calls": lambda: herds.vcf(words=("0", "0/1", "1", "./1")),
    "dosages of a tetraploid": lambda: herds.vcf(words=("0", "2", "4", "."), form="DS"),
    "hapmap with XX": lambda: herds.hapmap(words=("AA", "GA", "GG", "XX")),
    "hapmap": herds.hapmap,
    "hapmap in IUPAC's letters": lambda: herds.hapmap(words=("A", "R", "G", "N")),
    "hapmap from a spreadsheet": lambda: from_windows(
        herds.hapmap("h.csv", ("A/A", "A/G", "G/G", "--"), ";"), "utf-8-sig"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_herds_counts(form):
    frame = jbrnn.tables.read(path := FORMS[form]())
    assert frame.IID.tolist() == NAMES
    np.testing.assert_array_equal(
        frame.iloc[:, -len(MARKERS) :], 2 - COUNTS if "raw" in form else COUNTS
    )
    assert reading.source(path, Dialect(), ()).calls.nbytes == COUNTS.size


def test_dosages_keep_two_decimals():
    frame = jbrnn.tables.read(herds.vcf(words=("0.07", "1.333", "1.99", "."), form="DS"))
    assert set(frame.m0) == {0.07, 1.33, 1.99}


def test_markers_that_cannot_count_are_left_out_with_a_note():
    changed(herds.bed().replace("bed", "bim"), "\t200\t", "\t-200\t")
    changed(herds.vcf(), "m1\tA\tG", "m1\tA\tG,T")
    changed(herds.hapmap(), "m1\tA/G", "m1\tA/C")
    for path in ("herd.bed", "herd.vcf", "herd.hmp.txt"):
        with pytest.warns(UserWarning, match="left out the markers .* 'm1'"):
            assert list(jbrnn.tables.read(path))[-39:] == ["m0", *MARKERS[2:]]


@pytest.mark.parametrize("write", [herds.bed, herds.raw])
def test_0_is_a_gap_only_among_cases_and_controls(write):
    def read(*values):
        return jbrnn.tables.read(write(phenotypes=np.resize(values, 60))).filter(
            regex="(?i)phenotype"
        )

    with pytest.warns(UserWarning, match="0 is a gap"):
        np.testing.assert_array_equal(read(0, 1, 2, -9)[:4].squeeze(), [np.nan, 1, 2, np.nan])
    np.testing.assert_array_equal(read(0, 1, 3, -9)[:4].squeeze(), [0, 1, 3, np.nan])
    np.testing.assert_array_equal(read(0, 1)[:2].squeeze(), [0, 1])


def cut_short(path):
    (file := pathlib.Path(path)).write_bytes(file.read_bytes()[:-41])
    return path


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda: cut_short(herds.vcf()), "after 39 variants"),
        (lambda: cut_short(packed(herds.vcf())), "damaged"),
        (lambda: changed(herds.vcf(), "#CHROM", "CHROM"), "not a VCF file"),
        (lambda: herds.vcf(words=("0", "1", "7", "."), form="DS"), "at 1:100: 7 is no count"),
        (lambda: cut_short(herds.raw()), "line 61 has 26 cells"),
        (lambda: changed(herds.raw(), " NA", " x"), "line 5 has a genotype that is no number"),
        (lambda: cut_short(herds.hapmap()), "line 41 has 58 cells"),
        (lambda: changed(herds.hapmap(), "\tNN", "\tQQ"), "line 3: 'QQ' is no call"),
    ],
)
def test_damaged_genotypes_are_refused_with_the_place(write, words):
    with pytest.raises(ValueError, match=words):
        jbrnn.tables.read(write())


@pytest.mark.parametrize(
    ("unknown", "columns", "settings"),
    [
        ("0", {}, {}),
        ("", {"animal": "Line", "sire": "Vater", "dam": "Mutter"}, {"sep": ";"}),
        ("0000", {}, {}),
        ("NA", {}, {"index": True}),
        ("0", {}, {"header": False, "sep": " "}),
        (".", {}, {"header": False, "sep": "\t"}),
        ("*", {"sire": "Father"}, {"columns": ["dam", "animal", "Father"]}),
    ],
)
def test_a_pedigree_in_any_order_gives_the_relationship_matrix(unknown, columns, settings):
    frame = herds.pedigree(unknown).rename(columns=columns)[2:].sample(frac=1, random_state=0)
    frame.to_csv("p.csv", **{"index": False} | settings)
    parents = relatives.pedigree("p.csv", Dialect(), ())
    assert sorted(parents) == sorted(NAMES)
    np.testing.assert_allclose(pedigrees.matrix(NAMES, parents), herds.kinship())


def test_selfing_and_one_known_parent():
    names, matrix = jbrnn.genetics.pedigree([2, 3, 4, 1], [1, 2, 3, 0], [1, 2, np.nan, 0])
    assert (names, matrix.diagonal().tolist()) == ([2, 3, 4, 1], [1.5, 1.75, 1, 1])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("a,b,0\nb,c,0\nc,0,a", "loop: '.' is a parent of"),
        ("007,0,0\n008,7,0", "the parent '7' and the animal '007'"),
        ("a,a,0\nb,a,0", "loop: 'a' is a parent of 'a'"),
        ("a,b,c\nd,0,0\na,b,d", "'a' twice, with different parents"),
        ("a,b,c\n,b,c", "line 3, column 1 has parents, but names no animal"),
    ],
)
def test_a_pedigree_that_cannot_be(rows, words):
    pathlib.Path("p.csv").write_text(f"id,sire,dam\n{rows}\n")
    with pytest.raises(ValueError, match=words):
        relatives.pedigree("p.csv", Dialect(), ())


@pytest.mark.parametrize("names", [NAMES, [str(100 + i) for i in range(60)]])
@pytest.mark.parametrize(
    "settings",
    [{}, {"index": False}, {"header": False}, {"index_label": False, "sep": " "}, {"columns": 0}],
)
def test_a_relationship_matrix_is_read_by_its_names(names, settings):
    settings = {"columns": names[::-1]} if "columns" in settings else settings
    pd.DataFrame(herds.kinship(), names, names).to_csv("a.csv", **settings)
    found = relatives.relationship("a.csv", Dialect())
    assert found[0] == names
    np.testing.assert_allclose(found[1], herds.kinship())


def test_a_matrix_is_mended_for_rounding_and_for_nothing_else():
    def read(matrix, **settings):
        pd.DataFrame(matrix, NAMES, NAMES).to_csv("a.csv", **settings)
        return relatives.relationship("a.csv", Dialect())[1]

    singular = np.corrcoef(np.nan_to_num(COUNTS))
    with pytest.warns(UserWarning, match="added .* to the diagonal"):
        assert -1e-12 < np.linalg.eigvalsh(read(singular.round(3)))[0] < 1e-12
    for matrix, settings, words in (
        (np.tril(singular), {}, "not symmetric: it has 0 for 'cow"),
        (
            singular - 0.2 * np.eye(60),
            {},
            "not positive semi-definite: its least eigenvalue is -0.2",
        ),
        (np.where(np.eye(60, k=1), np.nan, singular), {}, "line 2, column 'cow1' has no value"),
        (singular, {"header": False, "index": False}, "with the animals' names"),
    ):
        with pytest.raises(ValueError, match=words):
            read(matrix, **settings)


def sites(*lines):
    """Writes a VCF file of three samples from each site's ID to its calls, at one place."""
    header = pathlib.Path(herds.vcf()).read_text().split("#CHROM")[0]
    header += "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c\n".replace(" ", "\t")
    body = "".join(f"1 100 {line}\n".replace(" ", "\t") for line in lines)
    pathlib.Path("sites.vcf").write_text(header + body)
    return jbrnn.tables.read("sites.vcf").drop(columns="IID")


@pytest.mark.parametrize(
    ("calls", "counts"),
    [
        ("1:1 0:0.1 0/1:0.9", [2, 0.2, 0.9]),
        ("1:2 0:0 0/1:1", [2, 0, 1]),
        (".:1 1/1:2 0/0:0", [1, 2, 0]),
        (".:0.5 1:1 0:0", [1, 2, 0]),
        ("0/1/1/1:3 0/0/0/1:0.8 1/1/1/1:.", [1.5, 0.4, 2]),
    ],
)
def test_a_dosage_follows_its_calls_ploidy(calls, counts):
    np.testing.assert_allclose(sites(f"m A G . . . GT:DS {calls}").m, counts)


def test_an_insertion_and_a_deletion_at_one_place_are_two_markers():
    read = sites(". A AT . . . GT 0/0 0/1 1/1", ". AT A . . . GT 0/1 0/0 0/0")
    assert read.to_dict("list") == {"1:100:A>AT": [0, 1, 2], "1:100:AT>A": [1, 0, 0]}
    names, pairs = list(read), ["AT/A", "A/AT"]
    assert alleles.positions_of("new", names, pairs, {"1:100:A:AT": "A/AT"}).tolist() == [1]
    with pytest.raises(ValueError, match="lacks 1 of the model's 1 markers"):
        alleles.positions_of("new", names[1:], pairs[1:], {names[0]: pairs[0]})


def test_sites_that_failed_a_filter_are_left_out_and_counted():
    filters = {"a": "PASS", "b": "q10", "c": ".", "d": "q10;s50"}
    with pytest.warns(UserWarning, match="left out 2 of 4 sites, by their FILTER"):
        read = sites(*(f"{name} A G . {text} . GT 0/0 0/1 1/1" for name, text in filters.items()))
    assert list(read) == ["a", "c"]


def test_a_fam_may_have_further_traits():
    herds.bed(phenotypes=[f"{i} {-9 if i == 1 else i / 2}" for i in range(60)])
    read = jbrnn.tables.read("herd.bed")
    np.testing.assert_array_equal(
        read[["phenotype", "phenotype2"]][:3].T, [[0, 1, 2], [0, np.nan, 1]]
    )
    assert relatives.pedigree("herd.fam", Dialect(), ()) == dict.fromkeys(NAMES, (None, None))


def test_a_fam_whose_names_repeat_between_families_is_a_pedigree():
    lines = (f"{family} {trio} 1 -9\n" for family in "AB" for trio in ("1 0 0", "2 0 0", "3 1 2"))
    pathlib.Path("p.fam").write_text("".join(lines))
    parents = relatives.pedigree("p.fam", Dialect(), ())
    assert (len(parents), parents["B 3"]) == (6, ("B 1", "B 2"))


def test_a_stray_dosage_does_not_make_a_diploid_a_tetraploid():
    with pytest.raises(ValueError, match="a few dosages above 2"):
        jbrnn.tables.read(
            changed(herds.vcf(words=("0", "1", "2", "."), form="DS"), "\t2\t", "\t3\t")
        )


def test_a_vcfs_bases_may_be_in_lower_case():
    assert list(sites(". a g . . . GT 0/0 0/1 1/1")) == ["1:100:A:G"]
