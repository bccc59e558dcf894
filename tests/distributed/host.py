"""One of two processes: python -m tests.distributed.host PORT RANK FOLDER [die]."""

import os
import pathlib
import signal
import sys

import jax
import numpy as np
import pytest


def main(port, rank, folder, doomed):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, heartbeat_timeout_seconds=10
    )
    import jbrnn
    from jbrnn import distributed, xcm
    from tests.distributed.shared import KEY, SETTINGS, X, Y  # A key starts JAX, so not before.

    (x, y), heard = (np.split(a, [37])[rank] for a in (X, Y)), []

    def listen(epochs, evidence):
        heard.append(epochs)
        if doomed and rank == 1 and epochs >= 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def fit(name):
        path = folder / f"{name}{rank}.checkpoint"  # Only the first host's is used.
        kept = {"checkpoint": path, "checkpoint_seconds": 0, "progress": listen}
        jbrnn.save(folder / f"{name}{rank}.npz", distributed.fit(KEY, x, y, **kept, **SETTINGS))

    fit("resumed")
    assert heard[0] >= 3
    fit("afresh")

    with pytest.raises((ValueError, RuntimeError), match="y holds NaN at row 0"):
        distributed.fit(KEY, x, y * np.nan if rank else y)
    with pytest.raises(ValueError, match="must pass the same key"):
        distributed.fit(jax.random.key(rank), x, y)
    with pytest.raises(ValueError, match="must pass the same arguments"):
        distributed.spread(jax.numpy.sum)(X + rank)

    stream, options = distributed.Stream(x, batch=10), xcm.Options.plain(stages=0, lloyd=True)
    jbrnn.save(
        folder / f"clusters{rank}.npz",
        distributed.cluster(KEY, stream, 4, options=options, devices=1),
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3]), doomed=len(sys.argv) > 4)
