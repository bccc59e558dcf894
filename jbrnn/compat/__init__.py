"""R's `brnn` package, by its argument names and to its numbers."""

from jbrnn.compat.calls import brnn, brnn_extended, brnn_ordinal, coef

__all__ = ["brnn", "brnn_extended", "brnn_ordinal", "coef"]
