"""Two real processes, each with its own rows and two devices."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import numpy as np

import jbrnn
from jbrnn import xcm
from tests.cases import ROOT
from tests.distributed.shared import KEY, X, alone, assert_same


def both(folder, *more):
    """Their exit statuses and what they said. One that hangs fails the test."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(2):
            log = stack.enter_context(open(folder / f"{rank}.log", "w"))
            arguments = map(str, ("tests.distributed.host", port, rank, folder, *more))
            command = [sys.executable, "-m", *arguments]
            started.append(subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log))
            stack.callback(started[-1].kill)
        statuses = [process.wait(240) for process in started]
    return statuses, [(folder / f"{rank}.log").read_text() for rank in range(2)]


def test_when_one_is_killed_the_other_fails_and_both_resume_to_the_same_result(tmp_path):
    statuses, logs = both(tmp_path, "die")
    assert statuses[0] != 0
    assert statuses[1] == -signal.SIGKILL, logs[1]
    assert "Another process has stopped" in logs[0], logs[0]
    assert not list(tmp_path.glob("*.npz"))

    statuses, logs = both(tmp_path)
    assert statuses == [0, 0], logs
    for name in "resumed0", "resumed1", "afresh0", "afresh1":
        assert_same(jbrnn.load(tmp_path / f"{name}.npz"), alone())
    expected = xcm.fit(KEY, X, 4, options=xcm.Options.plain(stages=0, lloyd=True))
    clusters = [jbrnn.load(tmp_path / f"clusters{rank}.npz") for rank in range(2)]
    np.testing.assert_array_equal(np.concatenate([c.labels for c in clusters]), expected.labels)
    for each in clusters:
        np.testing.assert_allclose(each.centers, expected.centers)
