"""What columns mean: quantities, dates, identifiers, and lines that are no data."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbrnn.tables import identifiers
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.io import frames

pytestmark = pytest.mark.filterwarnings("ignore:.* is read as Windows")

DAYS = pd.to_datetime(["2021-01-02", "2021-03-24", "1999-12-31", "2020-02-29"]).as_unit("us")


def column(cells, sep=","):
    rows = pd.DataFrame({"x": cells, "y": np.arange(len(cells)) ** 2 + 0.5})
    return rows.to_csv(index=False, sep=sep, decimal=",."[sep == ","])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12%", "7.5%", "-3%"], [12, 7.5, -3]),
        (["$1,200.00", "$15.50", "-$3.00", "($4.00)"], [1200, 15.5, -3, -4]),
        (["$1,200", "$15", "$3,000"], [1200, 15, 3000]),
        (["1.200,50 €", "15,00 €", "3,25 €"], [1200.5, 15, 3.25]),
        (["CHF 1'200.50", "CHF 15", "CHF 3"], [1200.5, 15, 3]),
        (["12 kg", "", "7.5 kg", "0"], [12, np.nan, 7.5, 0]),
        (["12kg", "9kg", "12kg"], [12, 9, 12]),
        (["21.5°C", "-3°C", "4°C"], [21.5, -3, 4]),
        (["1 year", "2 years", "10 years"], [1, 2, 10]),
        (["3.1 mg/dL", "4 mg/dL", "5.25 mg/dL"], [3.1, 4, 5.25]),
    ],
)
def test_one_unit_is_dropped(frame, cells, values):
    np.testing.assert_array_equal(frame(column(cells)).x, values)


@pytest.mark.parametrize("cells", [["2WD", "4WD", "2WD"], ["1st", "2nd", "1st"], ["007", "012"]])
def test_codes_stay_text(frame, cells):
    assert frame(column(cells)).x.tolist() == cells


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y"),
        *("%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p"),
    ],
)
def test_a_date_is_one_day_however_it_is_spelt(frame, spelling):
    assert frame(column(DAYS.strftime(spelling))).x.tolist() == DAYS.tolist()


def test_dates_whose_day_and_month_could_swap_need_the_flag(frame):
    text = column(["01/02/2021", "03/04/2021", "05/04/2021"])
    with pytest.raises(ValueError, match=r"line 2, column 'x'.* dates=.dmy. or dates=.mdy."):
        frame(text)
    assert frame(text, dates="dmy").x.dt.month.tolist() == [2, 4, 4]
    assert frame(text, dates="mdy").x.dt.month.tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (column(["12 kg", "7 lb", "3 kg"]), "line 3, column 'x': '7 lb' is not a number in 'kg'"),
        (column(["$12", "$7", "€3"]), "line 4, column 'x'.* one unit"),
        (column(["2021-01-02", "2021-02-30", "2021-03-04"]), "line 3.* is not a date"),
        (column(["2021-01-02", "today", "2021-03-04"]), "line 3.* is not a date"),
        (column(["13/01/2021", "01/13/2021"]), "no one order of day and month"),
        ("x;y\n" + "200;1\n350;2\n" * 300 + "1.234;3\n", "'1.234' could be .* decimal="),
        ("x,s,y\n1,a,10\n2,b,30\n6,a,20\n3,Average,20\n", "line 5: 'Average' is not a row"),
        ("x,s,y\n1,a,10\n2,b,30\n6,a,20\n9,Summe,60\n", "line 5: 'Summe' is not a row"),
    ],
    ids=range(8),
)
def test_what_could_be_misread_is_refused(frame, text, message):
    with pytest.raises(ValueError, match=message):
        frame(text)


@pytest.mark.parametrize("units", ["mm,,t/ha", "[mm],[-],[kg]", "(°C),,(%)"])
def test_a_line_of_units_is_left_out_and_named(frame, units):
    with pytest.warns(UserWarning, match="line 2, .* is taken for units"):
        found = frame(f"rain,soil,y\n{units}\n1,clay,2\n3,sand,4\n")
    assert found.to_dict("list") == {"rain": [1, 3], "soil": ["clay", "sand"], "y": [2, 4]}


def test_a_header_that_looks_like_data_is_noted(frame):
    with pytest.warns(UserWarning, match="looks like data.* skip=1"):
        frame("240,3,low,high\n1,2,0,4\n5,7,1,8\n")


def test_a_comma_and_a_space_separate_at_the_comma(frame):
    found = frame("1, 5, clay, 2, yes\n3, 8, sand, 4, no\n2, 6, clay, 9, no\n")
    assert found.to_numpy().tolist()[0] == [1, 5, "clay", 2, "yes"]


def test_a_long_header_of_quoted_names(frame):
    names = [f"AX-{j:07}_chr1_pos{j * 977}" for j in range(1000)]
    counts = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (4, 1000)), list("abcd"), names)
    found = frame(counts.to_csv(quoting=csv.QUOTE_NONNUMERIC))
    pd.testing.assert_frame_equal(found.set_index("row").rename_axis(None), counts)


ROWS = np.arange(60)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        *((name, ROWS + 1, True) for name in ("No", "No.", "#", "Nr", "obs", "Sl No", "X")),
        ("plot_id", ROWS + 1.0, True),
        ("SampleID", ROWS[::-1] * 7, True),
        ("Unnamed: 0", ROWS % 30, True),
        ("animal", [f"cow{i}" for i in ROWS], True),
        ("year", ROWS + 1950, False),
        ("dose", ROWS + 1, False),
        ("number", ROWS % 7, False),
        ("site_id", ROWS % 4, False),
        ("price", [f"${i}.50" for i in ROWS], False),
    ],
)
def test_which_columns_are_identifiers(name, values, expected):
    found = pd.DataFrame({name: values, "a": np.sin(ROWS), "b": np.cos(ROWS)})
    table = frames.table_of("X", found, list(found), Dialect())
    assert identifiers.find(table) == [name] * expected


@given(
    seed=st.integers(0, 99),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", " .", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    gap=st.sampled_from(["NA", "?", "NaN", "#N/A"]),
    unit=st.sampled_from(["{}", "{}%", "{} kg", "€{}", "{} €"]),
    spelling=st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y"]),
    truths=st.sampled_from([("False", "True"), ("FALSE", "TRUE")]),
    title=st.sampled_from(["", "Trial\n\n", "# Made in 2021\n"]),
    packed=st.booleans(),
)
def test_a_table_in_any_dialect_reads_back(
    frame, seed, marks, encoding, end, quoting, gap, unit, spelling, truths, title, packed
):
    rng, (sep, decimal) = np.random.default_rng(seed), marks
    clean = pd.DataFrame(
        {
            "größe": [0.25, np.nan, *rng.normal(size=2).round(4)],
            "cost": [0.5, *rng.integers(1, 10**5, 3) / 100],
            "soil": rng.choice(["clay", "löss", "sandy loam", "a,b;c"], 4),
            "day": DAYS,
            "wet": rng.random(4) < 0.5,
        }
    )
    cells = clean.assign(
        größe=[str(a).replace(".", decimal).replace("nan", gap) for a in clean.größe],
        cost=[unit.format(str(a).replace(".", decimal)) for a in clean.cost],
        day=DAYS.strftime(spelling),
        wet=[truths[a] for a in clean.wet],
    )
    text = title + cells.to_csv(sep=sep, quoting=quoting, index=False, lineterminator="\n")
    data = text.replace("\n", end).encode(encoding)
    found = frame(gzip.compress(data), "t.csv.gz") if packed else frame(data)
    pd.testing.assert_frame_equal(found, clean)
