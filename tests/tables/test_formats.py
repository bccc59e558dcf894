"""Packed files, and the formats of other programs. R and Octave wrote the samples."""

import bz2
import datetime
import errno
import gzip
import lzma
import pathlib
import zipfile
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jbrnn import tables
from jbrnn.tables import limits
from jbrnn.tables.io import text

SAMPLES = pathlib.Path(__file__).parent / "samples"
CLEAN = "rain,soil,y\n1.5,clay,2\n,sand,3\n4.25,clay,5\n"
FRAME = pd.DataFrame(
    {"rain": [1.5, np.nan, 4.25], "soil": ["clay", "sand", "clay"], "y": [2, 3, 5]}
)
X, Y = np.arange(1, 13).reshape(3, 4).T / 2, [0.5, np.nan, 2.5, 3.5]


def zipped(**members):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return write


PACKINGS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda data: zipped(**{"in/t.csv": data, "__MACOSX/in/._t.csv": "x"}),
}


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_packed_file_is_the_file(frame, ending):
    found = frame(PACKINGS[ending](CLEAN.encode("utf-16")), f"t.csv.{ending}")
    pd.testing.assert_frame_equal(found, FRAME)


def test_other_formats_can_be_packed_too(frame):
    pd.testing.assert_frame_equal(
        frame(zipped(**{"t.parquet": FRAME.to_parquet()}), "t.zip"), FRAME
    )
    with pytest.raises(ValueError, match=r"holds 'a\.csv', 'b\.csv'. Unpack it"):
        frame(zipped(**{"a.csv": CLEAN, "b.csv": CLEAN}), "t.zip")


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_packed_file_past_a_limit_is_refused_before_it_is_unpacked(frame, ending, monkeypatch):
    """Only its first block is within the limit, and the count shows that it was foreseen."""
    monkeypatch.setattr(text, "_BLOCK", 2**12)
    monkeypatch.setattr(limits, "MOST_CELLS", 10_000)
    with pytest.raises(ValueError, match=r"about 1\d,\d{3} cells, and the limit is 10,000"):
        frame(PACKINGS[ending](b"3,4\n" * 10**5), f"t.csv.{ending}")
    monkeypatch.setattr(limits, "MOST_LINE", 2**13)
    with pytest.raises(ValueError, match="a line of over 8,192"):
        frame(PACKINGS[ending](b"a" * 10**5), f"t.csv.{ending}")


def test_arff(frame):
    found = frame(
        "% Plots\n@RELATION plots\n@attribute 'rain fall' numeric\n@attribute block {1,2}\n"
        '@attribute day date "yyyy-MM-dd"\n@attribute note string\n@data\n'
        "1.5,1,2021-01-02,'wet, cold'\n?,2,?,dry\n",
        "t.arff",
    )
    np.testing.assert_array_equal(found["rain fall"], [1.5, np.nan])
    assert (found.block.dtype, found.note.tolist()) == ("category", ["wet, cold", "dry"])
    assert found.day.tolist() == [pd.Timestamp(2021, 1, 2), pd.NaT]


@pytest.mark.parametrize("name", ["plots.rds", "plots.RData"])
def test_rs_data_frames(name):
    found = tables.read(SAMPLES / name)
    numbers = [[1.5, np.nan, 3, 4.25], [1, 2, np.nan, 4], [1, 0, np.nan, 1]]
    np.testing.assert_array_equal(found[["rain", "count", "wet"]].T, numbers)
    assert found.row.tolist() == list("abcd")
    assert found.soil.dropna().tolist() == ["clay", "löss", "clay"]
    assert found.block.cat.categories.tolist() == ["10", "20"]
    assert found.day[1:3].tolist() == [pd.Timestamp(2021, 3, 4), pd.NaT]


@pytest.mark.filterwarnings("ignore:.*(picks among|as trainbr has them)")
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("markers.RData", "m1 m2 m3 y"),
        ("several.RData:X,y", "m1 m2 m3 y"),
        ("spectra.rds", "nir.m1 nir.m2 nir.m3 y"),
        ("rows.mat", "x1 x2 x3 t"),
        ("columns.mat", "x1 x2 x3 t"),
    ],
)
def test_a_matrix_and_a_vector_are_one_table(name, columns):
    found = tables.read(SAMPLES / name)
    assert sorted(found) == sorted(columns.split())
    np.testing.assert_array_equal(found[columns.split()], np.column_stack([X, Y]))


def test_several_matrices_need_a_choice():
    with pytest.raises(ValueError, match=r"X \(4 x 3\), y \(4\), A \(4 x 4\). Pick with sheet="):
        tables.read(SAMPLES / "several.RData")
    np.testing.assert_array_equal(tables.read(SAMPLES / "several.RData", sheet="A"), np.eye(4))


@pytest.mark.parametrize("name", ["plots.rds", "plots.RData", "spectra.rds", "columns.mat"])
def test_a_file_that_is_cut_short_is_named(frame, name):
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        frame((SAMPLES / name).read_bytes()[:150], name)


@pytest.mark.parametrize(
    "error", [DeprecationWarning("soon"), OSError(errno.EMFILE, "no handles"), ImportError("gone")]
)
def test_an_error_that_is_not_the_files_is_not_blamed_on_it(frame, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("python_calamine.CalamineWorkbook", SimpleNamespace(from_filelike=fail))
    with pytest.raises(type(error)):
        frame(workbook([["a"], [1]]), "t.xlsx")


def test_a_library_that_lacks_what_we_call_is_not_blamed_on_the_file(frame, monkeypatch):
    monkeypatch.setattr("python_calamine.CalamineWorkbook", object)
    with pytest.raises(AttributeError):
        frame(workbook([["a"], [1]]), "t.xlsx")


def test_an_array_with_a_damaged_header_is_named(frame):
    def write(path):
        np.save(path, X)
        path.write_bytes(path.read_bytes().replace(b"(4, 3)", b"(4, 3 "))

    with pytest.raises(ValueError, match=r"^\S*t\.npy is damaged[^\n]*$"):
        frame(write, "t.npy")


def test_parquet_takes_marks_for_gaps_as_text_does(frame):
    found = frame(FRAME.to_parquet(), "t.parquet", missing=["sand", "5"])
    pd.testing.assert_frame_equal(found, frame(CLEAN, missing=["sand", "5"]))
    assert found.isna().sum().tolist() == [1, 1, 1]


def workbook(rows, change=lambda book: None):
    def write(path):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book)
        book.save(path)

    return write


def test_a_workbooks_typed_cells_keep_their_values(frame):
    day, time = datetime.date(2021, 2, 1), datetime.datetime(2021, 3, 4, 12)
    rows = [["a", "b", "day", "wet"], [1.001, "2,5", day, True], [2.002, "1.001", time, False]]
    found = frame(workbook(rows), "t.xlsx", decimal=",")
    assert found.T.to_numpy().tolist() == [
        [1.001, 2.002],
        [2.5, 1001],
        [pd.Timestamp(day), time],
        [True, False],
    ]


def test_a_workbooks_errors_are_gaps_and_a_merged_cell_holds_for_its_rows(frame):
    rows = [["site", "a"], ["north", 1.5], [None, "#DIV/0!"], ["south", 3]]
    with pytest.warns(UserWarning, match="errors such as #DIV/0!"):
        found = frame(workbook(rows, lambda book: book.active.merge_cells("A2:A3")), "t.xlsx")
    assert found.site.tolist() == ["north", "north", "south"]
    np.testing.assert_array_equal(found.a, [1.5, np.nan, 3])


def test_a_hidden_sheet_is_read_only_by_name(frame):
    def hide(book):
        book.active.sheet_state, shown = "hidden", book.create_sheet()
        shown.append(["new"])
        shown.append([2])
        book.active = 1

    assert list(frame(workbook([["old"], [1]], hide), "t.xlsx")) == ["new"]
    assert list(frame(workbook([["old"], [1]], hide), "t.xlsx", sheet="Sheet")) == ["old"]


def test_arff_keeps_an_integers_fraction_and_says_the_order_of_its_dates(frame):
    head = '@relation r\n@attribute a integer\n@attribute d date "dd/MM/yyyy"\n@data\n'
    found = frame(head + "1.5,01/02/2021\n2,03/04/2021\n", "t.arff")
    assert (found.a.tolist(), found.d.dt.month.tolist()) == ([1.5, 2], [2, 4])
