"""Fits on several devices and hosts, and on more rows than memory holds.

The methods themselves are written once, for one shard of the rows. This package checks the rows,
places them, and runs those methods' programs. `runner.py` is the place to start reading.
"""

from jbrnn.distributed.clusters import cluster
from jbrnn.distributed.device_map import spread
from jbrnn.distributed.networks import cross_validate, fit
from jbrnn.distributed.sources import Stream

__all__ = ["Stream", "cluster", "cross_validate", "fit", "spread"]
