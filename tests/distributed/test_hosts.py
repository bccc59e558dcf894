"""Two real processes, each with its own rows and two devices. `host.py` is what they run."""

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
from tests.distributed.host import PATIENCE
from tests.distributed.shared import KEY, X, alone, assert_same


def run_both(folder):
    """Returns their exit statuses and what they said. One that hangs fails the test."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        # This keeps the port from being given to another test, and lets process 0 listen on it.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        _, port = reserved.getsockname()
        started = []
        for rank in range(2):
            log = stack.enter_context(open(folder / f"{rank}.log", "w"))
            command = [sys.executable, "-m", "tests.distributed.host", str(port), str(rank), folder]
            started.append(subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log))
            stack.callback(started[-1].kill)
        statuses = [process.wait(PATIENCE) for process in started]
    return statuses, [(folder / f"{rank}.log").read_text() for rank in range(2)]


def test_two_hosts_fit_and_resume_as_one_and_when_one_is_killed_the_other_fails(tmp_path):
    statuses, logs = run_both(tmp_path)
    assert statuses == [1, -signal.SIGKILL], logs
    assert "Another process has stopped" in logs[0], logs[0]
    assert not list(tmp_path.glob("killed*.npz"))
    # The kill has left the very checkpoint from which both have resumed before.
    left = (tmp_path / "killed0.checkpoint").read_bytes()
    assert left == (tmp_path / "cut.checkpoint").read_bytes()

    for name in "resumed0", "resumed1", "afresh0", "afresh1":
        assert_same(jbrnn.load(tmp_path / f"{name}.npz"), alone())
    expected = xcm.fit(KEY, X, 4, options=xcm.Options.plain(stages=0, lloyd=True))
    clusters = [jbrnn.load(tmp_path / f"clusters{rank}.npz") for rank in range(2)]
    np.testing.assert_array_equal(np.concatenate([c.labels for c in clusters]), expected.labels)
    for each in clusters:
        np.testing.assert_allclose(each.centers, expected.centers)
