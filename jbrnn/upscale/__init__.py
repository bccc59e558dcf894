"""Doubles an image by least-squares filters, chosen by the 12-bit class of each pixel's block."""

from jbrnn.upscale.doubling import apply, halve
from jbrnn.upscale.filters import Filters
from jbrnn.upscale.training import fit

__all__ = ["Filters", "apply", "fit", "halve"]
