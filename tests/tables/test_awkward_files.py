"""Files and frames that could be misread in silence give the right table, or name the cause."""

import datetime
import pathlib

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io

from jbrnn import tables
from jbrnn.tables import dates, identifiers
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import frames, reading, to_pandas

SAMPLES = pathlib.Path(__file__).parent / "samples"
SOILS = {
    "cp1250": ["jíl", "písek", "hlína", "spraš"],
    "cp1251": ["глина", "песок", "суглинок"],
    "cp1252": ["café", "crème", "été"],
    "cp1253": ["άργιλος", "άμμος", "πηλός"],
    "gbk": ["粘土", "沙土", "壤土"],
    "shift_jis": ["粘土", "すな", "ローム"],
}
ROWS = np.arange(60)


def with_column(cells, sep=","):
    rows = np.arange(len(cells))
    return pd.DataFrame({"x": cells, "y": rows**2 + 7}).to_csv(index=False, sep=sep)


def of_frame(given):
    return to_pandas.frame_of(frames.table_of("X", given, list(given.columns), Dialect()), ())


@pytest.mark.parametrize("encoding", SOILS)
def test_a_code_page_is_detected_and_named(frame, encoding):
    cells = np.resize(SOILS[encoding], 60).tolist()
    with pytest.warns(UserWarning, match="is read as .* pass encoding="):
        assert frame(with_column(cells).encode(encoding)).x.tolist() == cells
    assert frame(with_column(cells).encode(encoding), encoding=encoding).x.tolist() == cells


@pytest.mark.filterwarnings("ignore:.* is read as")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_first_accent_may_come_late(frame, encoding):
    cells = ["clay"] * 30_000 + ["löss"]
    assert frame(with_column(cells).encode(encoding)).x.tolist() == cells


@pytest.mark.filterwarnings("ignore:.* is read as")
def test_pounds_that_another_code_page_turns_into_letters_are_refused(frame, monkeypatch):
    content = with_column([f"£{price}" for price in ROWS + 5]).encode("cp1252")
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "Windows-1250"})
    with pytest.raises(ValueError, match=r"'Ł5' could be an amount. Pass encoding=.cp1252. or"):
        frame(content)
    np.testing.assert_array_equal(frame(content, encoding="cp1252").x, ROWS + 5)


def test_a_declared_category_is_never_a_gap(frame):
    pl = pytest.importorskip("polars")
    cells = ["NA", "EU", None, "nan", "?"]
    declared = pd.DataFrame({"x": pd.Categorical(cells), "y": range(5)})
    arff = "@relation r\n@attribute x {NA,EU,nan,'?'}\n@data\nNA\nEU\n?\nnan\n'?'\n"
    for column in (
        of_frame(declared).x,
        of_frame(declared.astype({"x": pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))})).x,
        of_frame(pl.DataFrame({"x": cells}, {"x": pl.Categorical})).x,
        frame(declared.to_parquet(), "t.parquet").x,
        frame(arff, "t.arff").x,
    ):
        assert column.dropna().tolist() == ["NA", "EU", "nan", "?"]
    assert tables.read(SAMPLES / "classes.rds").region.dropna().tolist() == ["NA", "EU"]
    assert frame(declared.to_parquet(), "t.parquet", missing="NA").x.isna().sum() == 2


@pytest.mark.parametrize("cells", [["10", "20", "10"], [10, 20, 10]])
def test_parquets_categories_of_numbers_stay_categories(frame, cells):
    column = frame(pd.DataFrame({"x": pd.Categorical(cells)}).to_parquet(), "t.parquet").x
    assert (column.dtype, column.tolist()) == ("category", ["10", "20", "10"])


def test_parquets_dictionaries_are_categories_without_pandas(frame):
    def write(path):
        pa.parquet.write_table(pa.table({"x": pa.array(["10", "20"]).dictionary_encode()}), path)

    assert frame(write, "t.parquet").x.dtype == "category"


def as_workbook(cells):
    def write(path):
        book = openpyxl.Workbook()
        for row in [("x", "y"), *zip(cells, range(len(cells)), strict=True)]:
            book.active.append(row)
        book.save(path)

    return write


@pytest.mark.parametrize("wholes", [2, 20, 500])
def test_commas_among_whole_numbers_could_be_lists(frame, wholes):
    cells = [*np.resize([1, 2, 3], wholes).tolist(), "2,5", "1,3", "2,5"]
    for content, name in (with_column(cells), "t.csv"), (as_workbook(cells), "t.xlsx"):
        with pytest.raises(ValueError, match=r"'2,5' is not a.* decimal=.* categorical="):
            frame(content, name)
        assert frame(content, name, decimal=",").x.tolist()[-2:] == [1.3, 2.5]
        assert frame(content, name, categorical="x").x.tolist()[-2:] == ["1,3", "2,5"]
    with pytest.raises(ValueError, match="'2,5' is not a"):
        of_frame(pd.DataFrame({"x": cells}))
    assert frame(with_column(cells, ";")).x.tolist()[-1] == 2.5


@pytest.mark.parametrize("cells", [["2,5", "3", "0,05"], ["2,5", "1,3", "7,2", "3,1", "4"]])
def test_commas_that_are_plainly_decimal_are_read(frame, cells):
    assert frame(with_column(cells)).x.tolist() == [float(a.replace(",", ".")) for a in cells]


@pytest.mark.parametrize(
    ("word", "unit"), [("<1.30", ""), ("≥ 9", ""), ("ND", ""), ("<1.30 mg", " mg")]
)
@pytest.mark.parametrize("count", [2, 50])
def test_a_limit_of_detection_is_refused_however_common(frame, word, unit, count):
    cells = [word] * count + [f"{value}{unit}" for value in 1.5 + ROWS[count:] / 8]
    with pytest.raises(ValueError, match=f"line 2, column 'x': '{word}' is not a number"):
        frame(with_column(cells))
    assert frame(with_column(cells), missing=word).x.isna().sum() == count


def test_a_limit_that_is_only_named_is_refused(frame):
    with pytest.raises(ValueError, match="'<LOD' is not a number"):
        frame(with_column(["<LOD"] * 3 + ["1.2", "3.4"]))


@pytest.mark.parametrize("cells", [["<18", "18-65", ">65"], ["none", "few", "many", "1", "2"]])
def test_bands_and_words_beside_a_few_numbers_are_categories(frame, cells):
    assert frame(with_column(cells * 4)).x.tolist() == cells * 4


@pytest.mark.parametrize("sep", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12", "1 173", "40"], [12, 1173, 40]),
        (["2 040", "1\N{NO-BREAK SPACE}173", "1 000 000"], [2040, 1173, 1e6]),
        (["2 040", "1 173", "5 001"], [2040, 1173, 5001]),
        (["12", "(3.5)", "(1 200)"], [12, -3.5, -1200]),
        (["12%", "(3.5%)", "4%"], [12, -3.5, 4]),
        (["\N{EN DASH}2.5", "\N{EN DASH}1", "4"], [-2.5, -1, 4]),
        (["$(39.63)", "$  12.00", "$ -", "$ (1,200.00)"], [-39.63, 12, 0, -1200]),
        (["#DIV/0!", "2.5", "#VALUE!", "4"], [np.nan, 2.5, np.nan, 4]),
    ],
)
def test_numbers_as_a_spreadsheet_shows_them(frame, cells, values, sep):
    np.testing.assert_array_equal(frame(with_column(cells, sep)).x, values)
    np.testing.assert_array_equal(of_frame(pd.DataFrame({"x": cells})).x, values)


def plots():
    rng = np.random.default_rng(0)
    numbers = {"rain": rng.integers(200, 1900, 60), "ears": rng.integers(4, size=60)}
    return pd.DataFrame(numbers | {"soil": np.resize(["clay", "sand"], 60), "y": 30 + ROWS % 7})


@pytest.mark.parametrize("title", ["Mean", "Median", "Total"])
@pytest.mark.parametrize("rounded", [round, int, lambda value: float(f"{value:.2g}")])
def test_a_last_row_of_rounded_averages_is_refused(frame, title, rounded):
    rain, ears, y = plots().drop(columns="soil").agg(title.lower().replace("total", "sum"))
    last = f"{rounded(rain)},{rounded(ears)},{title},{rounded(y)}\n"
    with pytest.raises(ValueError, match=f"line 62: '{title}' is not a row of data"):
        frame(plots().to_csv(index=False) + last)


def test_a_category_called_average_is_kept_with_a_note(frame):
    with pytest.warns(UserWarning, match="line 62 looks like"):
        assert len(frame(plots().to_csv(index=False) + "250,3,average,36\n")) == 61


@pytest.mark.parametrize("name", ["classes.rds", "clock.rds"])
def test_rs_classes_are_converted(name):
    read = tables.read(SAMPLES / name)
    np.testing.assert_allclose(read[["hours", "minutes"]].T, [[5 / 24, 0.5, np.nan]] * 2)
    np.testing.assert_array_equal(read["count"], [1, -5e9, np.nan])
    in_utc = pd.Timestamp("2021-07-03 03:30"), pd.Timestamp("2021-01-02 13:00"), pd.NaT
    assert tuple(read.start) == in_utc
    in_new_york = dates.local_days(reading.table(SAMPLES / name, Dialect()), "start", "")
    np.testing.assert_allclose(24 * (in_new_york % 1), [23.5, 8, np.nan])


def test_two_of_rs_columns_with_one_name_are_refused():
    with pytest.raises(ValueError, match="several columns named 'a'"):
        tables.read(SAMPLES / "twice.rds")


def test_an_empty_cell_of_matlabs_is_a_gap(frame):
    def cells(*values):
        column = np.empty((len(values), 1), object)
        column[:, 0] = values
        return column

    empty = np.zeros((0, 0))
    variables = {"soil": cells("clay", empty, "", "sand"), "rain": cells(1.5, empty, 3.0, 4.0)}
    with pytest.warns(UserWarning, match="picks among"):
        read = frame(lambda path: scipy.io.savemat(path, variables), "t.mat")
    assert read.soil.isna().tolist() == [False, True, True, False]
    np.testing.assert_array_equal(read.rain, [1.5, np.nan, 3, 4])
    nested = {"rain": cells(1.5, np.ones(2), 3.0)}
    with pytest.raises(ValueError, match="'rain' holds lists or arrays"):
        frame(lambda path: scipy.io.savemat(path, nested), "t.mat")


def test_arffs_ranges(frame):
    head = "@relation r\n@attribute a real [0,1]\n@attribute 'b c' INTEGER [0, 10]\n@data\n"
    assert frame(head + "0.5,3\n0.25,4\n", "t.arff").to_numpy().tolist() == [[0.5, 3], [0.25, 4]]


def test_polars_wide_integers_are_read_and_its_objects_refused():
    pl = pytest.importorskip("polars")
    wide = pl.DataFrame({"x": [1, None, -7]}, {"x": pl.Int128})
    np.testing.assert_array_equal(of_frame(wide).x, [1, np.nan, -7])
    for column in pl.Series("x", [object()], pl.Object), pl.Series("x", [[1]], pl.List(pl.Int128)):
        with pytest.raises(ValueError, match="column 'x' holds"):
            of_frame(column.to_frame())


@pytest.mark.parametrize("title", ["", "合计", "Razem"])
def test_exact_totals_are_refused_under_any_title(frame, title):
    rows = plots()[:10][["soil", "ears", "y"]]
    with pytest.raises(ValueError, match="line 12 holds the other rows' totals"):
        frame(rows.to_csv(index=False) + f"{title},{rows.ears.sum()},{rows.y.sum()}\n")


def test_a_series_that_doubles_is_no_total(frame):
    assert len(frame("a,b\n" + "".join(f"{a},{3 * a}\n" for a in (1, 1, 2, 4, 8, 16)))) == 6


def test_a_mark_for_gaps_spares_a_code_with_zeros_in_front(frame):
    read = frame("id,x\n004,5\n005,5.0\n006,2\n", missing="5")
    assert (read["id"].tolist(), read.x.isna().sum()) == (["004", "005", "006"], 2)


def test_dates_that_a_spreadsheet_has_half_swapped_are_refused(frame):
    texts = ["13/01/2021", "25/01/2021"]
    with pytest.raises(ValueError, match="column 1 has dates up to the 12th as dates"):
        frame(as_workbook([datetime.date(2021, 5, 1), *texts]), "t.xlsx")
    assert frame(as_workbook([datetime.date(2021, 5, 21), *texts]), "t.xlsx").x[1].day == 13


def test_parquets_periods_are_dates(frame):
    months = pd.DataFrame({"x": pd.PeriodIndex(["2021-01", None, "2021-03"], freq="M"), "y": 1})
    assert frame(months.to_parquet(), "t.parquet").x.dt.month.fillna(0).tolist() == [1, 0, 3]


def test_a_text_may_end_with_ctrl_z(frame):
    assert frame("x,y\r\n1,2\r\n3,5\r\n\x1a").y.tolist() == [2, 5]


def test_a_lazy_frame_is_refused():
    pl = pytest.importorskip("polars")
    with pytest.raises(ValueError, match="collect"):
        frames.is_frame(pl.LazyFrame({"x": [1]}))


@pytest.mark.parametrize("names", [ROWS * 3, [f"p{i}" for i in ROWS]])
def test_a_few_copied_rows_leave_an_identifier_one(names):
    def identifiers_of(rows):
        return identifiers.find(frames.table_of("X", rows, list(rows), Dialect()))

    rows = plots().assign(plot_id=names)
    assert identifiers_of(pd.concat([rows, rows[:5]])) == ["plot_id"]
    assert identifiers_of(pd.concat([rows, rows[:5].assign(soil="peat")])) == []
    assert identifiers_of(pd.concat([rows] * 3)) == []
