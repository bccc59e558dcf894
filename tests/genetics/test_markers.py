"""Sums and means of packed calls, against NumPy's of the counts."""

import numpy as np

from jbrnn.core import packed_calls
from jbrnn.genetics import markers

COUNTS = np.random.default_rng(0).choice([0, 0.25, 1, 2, np.nan], (2100, 9))  # Over one block.
BASE = np.arange(9) % 3 == 0


def test_totals_leave_out_missing_calls_and_other_animals():
    for mask, counts in (None, COUNTS), (BASE, COUNTS[:, BASE]):
        sums, called = packed_calls.totals(packed_calls.packed(COUNTS), mask)
        np.testing.assert_allclose(sums, np.nansum(counts, axis=1))
        np.testing.assert_array_equal(called, np.isfinite(counts).sum(axis=1))


def test_a_marker_is_centred_on_the_base_unless_it_has_no_call_there():
    nan = np.nan
    counts = np.array([[0, 1, 2, 2], [nan, 2, 0, 0], [nan, nan, 1, 2], [nan, nan, nan, nan]])
    reference, _ = markers.Reference.of(packed_calls.packed(counts), np.arange(4) < 2, (), 0)
    np.testing.assert_allclose(reference.center, [0.5, 2, 1.5, 0])
