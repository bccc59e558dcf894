"""However a table was written, it reads as the same table or as a message that names the cause."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jbrnn.tables import limits, meaning
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import grid, reading

pytestmark = pytest.mark.filterwarnings("ignore:.* is read as Windows")

CLEAN = "größe,soil,y\n1.5,clay,-2\n20.25,löss,0.003\n3,clay,4000\n4.5,sand,5\n"
FRAME = pd.read_csv(io.StringIO(CLEAN))
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="table.csv", expected=(), **dialect):
        if callable(content):
            content(folder / name)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return reading.table(folder / name, Dialect(**dialect), expected)

    return read


def assert_clean(table):
    assert table.names[-3:] == tuple(FRAME) or not table.named
    np.testing.assert_array_equal(table.values[:, [-3, -1]], FRAME[["größe", "y"]])
    assert table.labels(table.names[-2]).tolist() == FRAME.soil.tolist()


VARIANTS = {
    "clean": CLEAN,
    **{f"separator {sep!r}": CLEAN.replace(",", sep) for sep in [*";\t |", ", ", "  \t "]},
    "decimal commas": EUROPEAN,
    "decimal commas and spaces": EUROPEAN.replace(";", " "),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "thousands": EUROPEAN.replace("4000", "4.000,0").replace("-", "\N{MINUS SIGN}"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n")},
    "no last line end": CLEAN.strip(),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n", 1),
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "title": "Trial of 2024, site 3\n\n" + CLEAN,
    "padded title": "Trial,,\n,,\n" + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "comments": "# made by hand\n# " + CLEAN + "# end\n",
    "no header": CLEAN.partition("\n")[2],
    "title and no header": "Trial\n" + CLEAN.partition("\n")[2],
    "shape line": "4 3\n" + CLEAN.partition("\n")[2].replace(",", " "),
    "write.csv": FRAME.rename(index=lambda i: str(i + 1)).to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "write.table": FRAME.to_csv(sep=" ", index_label=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variation_reads_as_the_clean_table(read, variant):
    table = read(VARIANTS[variant])
    assert_clean(table)
    assert table.named == ("no header" not in variant and "shape" not in variant)
    assert table.names[:-3] == ("row",) * variant.startswith("write")


def test_workbooks_parquet_and_arrays(read):
    def sheets(path):
        with pd.ExcelWriter(path) as book:
            FRAME.drop(columns="y").to_excel(book, sheet_name="old", index=False)
            FRAME.to_excel(book, sheet_name="new", index=False, startrow=2, startcol=1)
        (book := openpyxl.load_workbook(path))["new"]["B1"] = "Trial"
        book.save(path)

    assert_clean(table := read(sheets, "book.xlsx", sheet="new"))
    assert table.place(0, "y").endswith("row 4, column 'y'")
    with pytest.warns(UserWarning, match="read the sheet 'old'"):
        read(sheets, "book.xlsx")
    with pytest.warns(UserWarning, match="read the sheet 'new'"):
        assert_clean(read(sheets, "book.xlsx", expected=["y"]))
    assert_clean(read(FRAME.astype({"soil": "category"}).to_parquet, "table.parquet"))
    assert_clean(read(lambda path: np.save(path, FRAME.to_numpy().astype(str)), "text.npy"))
    assert read(lambda path: np.save(path, [1, 2]), "y.npy").values.tolist() == [[1], [2]]


TSP = "NAME : t\nDIMENSION: 3\nNODE_COORD_SECTION\n 1 2.5e1 3\n2 4 5\n3 6 7\nEOF\n"


def test_tsplib(read):
    table = read(TSP, "points.tsp")
    assert (table.names, table.values[0].tolist()) == (("id", "x", "y"), [1, 25, 3])


@pytest.mark.parametrize("mark", ["", "NA", "?", " ", "nan", "#N/A", "-999"])
def test_gaps(read, mark):
    table = read(f"a,b,c\n{mark},{mark},1\n1,x,2\n3,y,{mark}\n", missing=["-999"])
    assert np.isnan(table.values[:, [0, 2]]).tolist() == [[1, 0], [0, 0], [0, 1]]
    assert (table.words.tolist(), table.text("b").tolist()) == ([0, 2, 0], ["", "x", "y"])


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("y\n1,5\n2,25\n", ("y",), [1.5, 2.25]),
        ("1,5\n2\n3,25\n", None, [1.5, 2, 3.25]),
        ("NA\n1\n2\n", None, [np.nan, 1, 2]),
        ("0,1\n1,3\n", None, [0, 1, 1, 3]),
        ("Title\na,b\n1,5\n2,3\n", ("a", "b"), [1, 5, 2, 3]),
        ("id,400,410\n7,1.5,2\n", ("id", "400", "410"), [7, 1.5, 2]),
        (",0,1\n0,1.5,2\n", ("row", "0", "1"), [0, 1.5, 2]),
        ("grade\nvery good\nbad\nbad\n", ("grade",), [np.nan] * 3),
        ("bad\nvery good\nbad\n", None, [np.nan] * 3),
    ],
)
@pytest.mark.filterwarnings("ignore:.* is read as two columns")
def test_narrow_tables_and_odd_headers(read, text, names, values):
    table = read(text)
    assert (table.names if table.named else None) == names
    np.testing.assert_array_equal(table.values.ravel(), values)


@pytest.mark.parametrize(
    ("text", "message", "settled"),
    [
        ("a;b\n1,234;5\n2,500;6\n", "decimal=", {"decimal": ","}),
        ("a;b\n1.234;5\n2.500;6\n", "decimal=", {"decimal": "."}),
        ("0,1,2\n1.5,2,3\n", "header=True or header=False", {"header": True}),
        ("400,410,420\n1.5,2,3\n", "header=True or header=False", {"header": True}),
        ("my,data\na,b\n1,2\n", "skip=1", {"skip": 1}),
        ("my,data\na,b\n1,2\n", "line 1 or 2", {"expected": ["b"]}),
    ],
)
def test_a_doubt_names_the_setting_that_settles_it(read, text, message, settled):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert read(text, **settled).named


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "no rows"),
        ("a,b\n", "t.csv", "a header and no rows"),
        (CLEAN + "1,clay", "t.csv", "line 6: most rows have 3 cells, and this one has 2"),
        (CLEAN + "\n1,clay,2,3", "t.csv", "line 7: .* this one has 4"),
        (CLEAN + '1,"clay,2\n', "t.csv", "line 6: a quotation mark"),
        (CLEAN + "Total,,4003\n", "t.csv", "line 6: 'Total' is not a row"),
        ("a,a\n1,2\n", "t.csv", "several columns named 'a'"),
        (bytes(range(256)), "t.csv", "cannot be read as text"),
        (CLEAN, "t.csv.gz", "is damaged"),
        *((CLEAN, f"t.{ending}", "is damaged") for ending in ("xlsx", "parquet", "npy")),
        (lambda path: np.save(path, np.array([{}])), "t.npy", "is damaged"),
        (lambda path: np.save(path, np.ones((2, 2, 2))), "t.npy", "not rows"),
        (TSP.replace("3 6 7\n", ""), "t.tsp", "2 nodes, and its DIMENSION is 3"),
        (CLEAN, "t.tsp", "no NODE_COORD_SECTION"),
    ],
)
def test_a_broken_file_is_named(read, content, name, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(content, name)


def test_size_limits(read, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CELLS", 10_000)
    with pytest.raises(ValueError, match="about 20,000 cells, and the limit is 10,000"):
        read("3,4\n" * 10_000)
    monkeypatch.setattr(limits, "MOST_LINE", 100)
    with pytest.raises(ValueError, match="a line of over 100"):
        read("1," * 100)


def test_what_comes_after_the_first_rows_is_read_alike(read, monkeypatch):
    monkeypatch.setattr(grid, "_BATCH", 100)
    rows = "".join(f'{i},"two\nlines {i % 2}"\n' for i in range(3000))
    table = read(f"a,b\n{rows}x,é\n".encode("cp1252"))
    assert table.text("b")[-2:].tolist() == ["two\nlines 1", "é"]
    np.testing.assert_array_equal(table.values[:-1, 0], np.arange(3000))
    with pytest.raises(ValueError, match="line 6002, column 'a': 'x' is not a number"):
        meaning.numbers(table, "a")


NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
WORDS = st.text(' ,;|\t"\nabé', max_size=6).map(lambda middle: f"w{middle}w")


@pytest.mark.filterwarnings("ignore:.*totals or averages")
@given(
    st.lists(st.tuples(NUMBERS, WORDS, NUMBERS), min_size=2, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_what_pandas_writes_reads_back_exactly(read, rows, sep, decimal, encoding, end, header):
    frame = pd.DataFrame([*rows, (0.25, "w", 0.5)], columns=["a", "b", "c"])
    text = frame.to_csv(sep=sep, decimal=decimal, lineterminator=end, header=header, index=False)
    table = read(text.encode(encoding))
    assert (table.named, table.text(table.names[1]).tolist()) == (header, frame.b.tolist())
    np.testing.assert_array_equal(table.values[:, [0, 2]], frame[["a", "c"]])


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.text(',;\t \n\r"#.-012aé', max_size=40).map(str.encode) | st.binary(max_size=40))
@example(b"a,b\n,NA\n")
def test_any_bytes_give_a_table_or_a_message_about_the_file(read, content):
    try:
        found = read(content)
    except ValueError as error:
        found = str(error)
    if isinstance(found, str):
        assert "table.csv" in found
    else:
        assert found.values.shape == (len(found.text(found.names[-1])), len(found.names))


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("a, b\n6, 7.984\n4, 1.065\n", ["6", "7.984"]),
        ("a b, c\n2, 883\n4, 704\n", ["2", "883"]),
        ('"a", "b"\n"3", "5 stars"\n"4", "6 stars"\n', ["3", "5 stars"]),
        ('"id" "grade"\n"p1" "very good"\n"p2" "bad"\n', ["p1", "very good"]),
        ("a\tb\nx; y\t1\nx; z\t2\n", ["x; y", "1"]),
        ("grade\n" + "5 stars\n4 stars\nbad\n" * 4, ["5 stars"]),
    ],
)
def test_spaces_and_marks_beside_the_separator_are_not_taken_for_it(read, text, row):
    table = read(text)
    assert table.named
    assert [table.text(name)[0] for name in table.names] == row


def test_a_number_with_an_exponent_has_no_thousands(read):
    assert read("a;b\n1,043e+02;1\n2,500E-01;2\n").column("a").tolist() == [104.3, 0.25]


def test_a_column_of_decimal_commas_without_a_header_gets_a_note(read):
    with pytest.warns(UserWarning, match="two columns.*decimal="):
        assert read("34,6\n-17,25\n").values.tolist() == [[34, 6], [-17, 25]]
    assert read("34,6\n-17,25\n", decimal=",").values.tolist() == [[34.6], [-17.25]]


def test_a_mark_for_gaps_matches_its_number_however_that_is_written(read):
    table = read("a;b\n-999,0;00\n1,5;0\n-999;2\n", missing=["-999", "00"])
    np.testing.assert_array_equal(table.values, [[np.nan, np.nan], [1.5, 0], [np.nan, 2]])


def test_years_beside_a_word_are_a_header_unless_they_lie_over_years(read):
    assert read("land,2019,2020\nA,1,2\nB,3,4\n").names == ("land", "2019", "2020")
    assert not read("C,2019,2020\nA,2001,2002\nB,1999,2004\n").named


def test_a_stray_word_or_a_unit_in_a_narrow_table(read):
    assert read("x;y\n<0.05;3\n1.5;2\n2.5;1\n").text("x")[0] == "<0.05"
    assert read("price;y\n950 €;3\n120 €;4\n30 €;5\n").names == ("price", "y")


def test_the_advice_skips_a_whole_preamble(read):
    text = "Device:;UV\nOperator:;Bob\n\nnm;Abs\n400;0.5\n410;0.6\n420;0.7\n430;0.8\n"
    with pytest.raises(ValueError, match="skip=3"):
        read(text)
    assert read(text, skip=3).names == ("nm", "Abs")


@pytest.mark.parametrize("expected", [["b"], ["a", "b", "y"]])
def test_a_cell_that_equals_a_columns_name_does_not_make_its_row_the_header(read, expected):
    assert read("a,b,y\n1.5,2,b\n2.5,3,c\n", expected=expected).names == ("a", "b", "y")
