"""Experiments on `jbrnn.xcm`."""
