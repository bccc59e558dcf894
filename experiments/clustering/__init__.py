"""Experiments on `jbrnn.xcm`. Run one as `python -m experiments.clustering.NAME`."""
