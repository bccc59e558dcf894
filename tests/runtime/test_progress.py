"""The slices of a watched fit, by a clock that only the steps advance."""

import types

import numpy as np
import pytest

from jbrnn.runtime import progress


@pytest.mark.parametrize(
    ("seconds_a_step", "expected"),
    [(0, [1, 3, 7, 15, 20]), (0.03, [1, 3, 7, 11, 15, 19, 20]), (1, list(range(1, 21)))],
)
def test_slices_double_until_they_take_long_enough(monkeypatch, seconds_a_step, expected):
    ends = [0]

    def advance(state, until):
        ends.append(until)
        return until, progress.Report(np.True_, np.int32(until), np.float32(0))

    clock = types.SimpleNamespace(monotonic=lambda: seconds_a_step * ends[-1])
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_SECONDS", 0.1)
    result = progress.in_slices(advance, 0, 20, progress.Runner(), lambda _: False, is_watched=True)
    assert result == (20, False)
    assert ends[1:] == expected
