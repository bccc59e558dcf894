"""The encoder's features, against values worked out by hand."""

import json
import string

import numpy as np
import pandas as pd
import pytest

from jbrnn.pipeline import architecture
from jbrnn.pipeline.dataset import Dataset
from jbrnn.pipeline.design import Design
from jbrnn.pipeline.recipe import Recipe
from jbrnn.tables.dialect import Dialect
from jbrnn.tables.encoding import learning
from jbrnn.tables.encoding.encoder import Encoder
from jbrnn.tables.io import frames

pytestmark = pytest.mark.filterwarnings("ignore:X. filled")


def table(**columns):
    return frames.table_of("X", pd.DataFrame(columns), list(columns), Dialect())


def learned(given, rows=None, impute="auto"):
    """Returns the encoder of the first rows, and their features."""
    weights = 1.0 * (np.arange(len(given)) < (rows or len(given)))
    data = Dataset(given, learning.kinds(given, impute=impute), np.ones((len(given), 1)), weights)
    design = Design.of(data, Recipe())
    return design.encoder, design.training_rows().x


def test_each_kind_of_column_and_its_record():
    found = table(
        name=list("pqrs"),
        a=[1, np.nan, 2, 6],
        soil=["clay", "sand", None, "clay"],
        day=["1970-01-02", "1970-01-11", "1970-01-02 12:00", "1969-12-31"],
        wet=["TRUE", "FALSE", "TRUE", "TRUE"],
        cost=["$1", "$2.50", "$1", "$1,000"],
    )
    with pytest.warns(UserWarning, match="filled 2 gaps in 'a', 'soil'"):
        encoder, x = learned(found)
    assert encoder.features[:7] == (
        "a",
        "day",
        "wet",
        "cost",
        "soil=clay",
        "soil=sand",
        "day=Monday",
    )
    weekdays = np.array(encoder.features[6:13])[x[:, 6:13].argmax(axis=1)]
    assert weekdays.tolist() == ["day=Friday", "day=Sunday", "day=Friday", "day=Wednesday"]
    assert encoder.features[13:] == ("day=hour (sin)", "day=hour (cos)")
    np.testing.assert_allclose(x[:, 14], [1, 1, -1, 1])
    expected = [
        [1, 1, 1, 1, 1, 0],
        [3, 10, 0, 2.5, 0, 1],
        [2, 1.5, 1, 1, 2 / 3, 1 / 3],
        [6, -1, 1, 1000, 1, 0],
    ]
    np.testing.assert_allclose(x[:, :6], expected)
    again = Encoder(**json.loads(json.dumps(encoder.record())))
    np.testing.assert_array_equal(again.encode(found, np.arange(4)), x)


def test_only_the_training_rows_are_learned_from():
    found = table(a=[1, 3, 2, 2, np.nan, 99], soil=["clay"] * 3 + ["sand", "peat", "peat"])
    encoder = learned(found, rows=4)[0]
    with pytest.warns(UserWarning, match="'soil' has 'peat'.* unknown category"):
        np.testing.assert_array_equal(encoder.encode(found, np.array([4])), [[2, 0.75, 0.25]])


def test_common_gaps_get_an_indicator_and_an_empty_column_is_left_out():
    rows = np.arange(100.0)
    columns = {"often": np.where(rows < 20, np.nan, rows), "once": np.where(rows, rows, np.nan)}
    with pytest.warns(UserWarning, match="left out 'never'"):
        encoder, x = learned(table(**columns, never=rows * np.nan))
    assert encoder.features == ("often", "once", "never", "often is missing")
    np.testing.assert_array_equal(x[[0, 20]], [[59.5, 50, 0, 1], [20, 20, 0, 0]])
    assert learned(table(**columns), impute=True)[0].features == ("often", "once")
    with pytest.raises(ValueError, match="column 'often' has no value"):
        learned(table(**columns), impute=False)


def test_new_rows_are_read_in_the_training_rows_unit_and_order_of_dates():
    encoder = learned(table(day=["13/01/1970", "02/01/1970"] * 2, mass=["1 kg", "2 kg"] * 2))[0]
    new = table(day=["03/02/1970"], mass=["5 kg"])
    np.testing.assert_array_equal(encoder.encode(new, np.arange(1)), [[33, 5]])
    with pytest.raises(ValueError, match="'5 lb' is not a number in 'kg'"):
        encoder.encode(table(day=["03/02/1970"], mass=["5 lb"]), np.arange(1))


def test_many_categories_are_a_linear_term_and_of_rare_texts_those_that_repeat_are_kept():
    found = table(a=np.sin(np.arange(200)), farm=[f"f{int(i**0.75):02}" for i in range(200)])
    parts = architecture.arguments(
        Recipe(kernel=None, neurons=3), learned(found)[0], None, 200, False
    )
    assert parts["groups"] == {"categories of farm": list(range(1, 65)), "other inputs": [0]}
    assert parts["neurons"] == {"categories of farm": (), "other inputs": 3}
    with pytest.warns(UserWarning, match="26 different texts. 2 of them"):
        encoder = learned(table(s=list("aac" + string.ascii_lowercase)))[0]
    assert encoder.categories == {"s": ["a", "c"]}


def test_text_in_a_frame_is_read_by_each_columns_own_decimal_mark():
    found = table(a=["1,234.50", "7.25", None], b=["1.234,50", "7,25", "1"])
    np.testing.assert_array_equal(found.values, [[1234.5, 1234.5], [7.25, 7.25], [np.nan, 1]])


def test_codes_that_are_read_as_numbers_get_a_note():
    with pytest.warns(UserWarning, match="'zip' has 01234, and is read as numbers"):
        learning.kinds(table(zip=["10001", "01234", "10001"]), impute=False)


def test_a_weekday_is_that_of_the_local_clock():
    days = pd.date_range("2024-03-20", periods=21, tz="Europe/London")  # Summer time begins.
    encoder, x = learned(table(day=days))
    assert encoder.cycles == {"day": ["weekday"]}
    np.testing.assert_array_equal(x[:, 1:].argmax(axis=1), days.day_of_week)
