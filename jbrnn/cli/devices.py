"""What --devices means on this machine."""

import jax

from jbrnn.runtime import device


def count(wanted: str | None) -> int:
    if wanted is None:
        return 1
    present = jax.local_device_count()
    if wanted == "all":
        return present
    if not wanted.isdecimal() or not 1 <= int(wanted) <= present:
        cpu = " On a CPU, JAX_NUM_CPU_DEVICES sets that." * device.on_cpu()
        raise ValueError(
            f"--devices must be all, or from 1 to the {present} that JAX sees, not {wanted!r}.{cpu}"
        )
    return int(wanted)
