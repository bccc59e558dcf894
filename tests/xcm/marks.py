"""The mark for tests of the Pallas kernels, which CI runs on the newest JAX."""

import pytest

from jbrnn.runtime import device

needs_pallas_kernels = pytest.mark.skipif(
    not device.HAS_PALLAS_KERNELS, reason="The Pallas kernels need JAX 0.11 or later."
)
