"""Fits on several devices and hosts, and on more rows than memory holds."""

from jbrnn.distributed.clusters import cluster
from jbrnn.distributed.networks import cross_validate, fit
from jbrnn.distributed.sources import Stream
from jbrnn.distributed.spreading import spread

__all__ = ["Stream", "cluster", "cross_validate", "fit", "spread"]
