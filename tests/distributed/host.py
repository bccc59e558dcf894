"""One of two processes: python -m tests.distributed.host PORT RANK FOLDER.

Neither ends well. In the last fit, process 1 is killed, and process 0 then fails.
"""

import gc
import os
import pathlib
import signal
import sys
import traceback

import jax
import numpy as np
import pytest

PATIENCE = 1200  # Seconds. Only a fault makes anything wait so long.


class Cut(Exception):
    pass


def main(port, rank, folder):
    gc.disable()  # Tracing makes many objects that last.
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        initialization_timeout=PATIENCE,
        heartbeat_timeout_seconds=PATIENCE,
    )
    import jbrnn
    from jbrnn import distributed, xcm
    from jbrnn.runtime import progress
    from tests.distributed.shared import KEY, SETTINGS, X, Y  # A key starts JAX, so not before.

    progress._SECONDS = 0  # Every slice is one epoch, however quick the machine is.
    x, y = (np.split(array, [37])[rank] for array in (X, Y))

    def fit(name, listener):
        path = folder / f"{name}{rank}.checkpoint"  # Only the first host's is used.
        kept = {"checkpoint": path, "checkpoint_seconds": 0, "progress": listener}
        jbrnn.save(folder / f"{name}{rank}.npz", distributed.fit(KEY, x, y, **kept, **SETTINGS))

    def cut_off(epochs, evidence):
        if epochs == 3:
            raise Cut

    def kill_process_1(epochs, evidence):
        if epochs == 3 and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    fit("afresh", lambda *_: None)
    with pytest.raises(Cut):
        fit("resumed", cut_off)
    if rank == 0:
        (folder / "cut.checkpoint").write_bytes((folder / "resumed0.checkpoint").read_bytes())
    heard = []
    fit("resumed", lambda epochs, _: heard.append(epochs))
    assert heard[0] == 3

    with pytest.raises((ValueError, RuntimeError), match="y holds NaN at row 0"):
        distributed.fit(KEY, x, y * np.nan if rank else y)
    with pytest.raises(ValueError, match="must pass the same key"):
        distributed.fit(jax.random.key(rank), x, y)
    with pytest.raises(ValueError, match="must pass the same arguments"):
        distributed.spread(jax.numpy.sum)(X + rank)

    stream = distributed.Stream(x, batch=10)
    options = xcm.Options.plain(stages=0, lloyd=True)
    clusters = distributed.cluster(KEY, stream, 4, options=options, devices=1)
    jbrnn.save(folder / f"clusters{rank}.npz", clusters)

    fit("killed", kill_process_1)


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3]))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # An ordinary exit would wait until JAX has missed the other's heartbeat.
