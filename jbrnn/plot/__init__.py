"""Pictures of results, by Matplotlib. Each draws on the `ax` given or a new one, and returns it."""

from jbrnn.runtime import extras

extras.require("matplotlib", "plot", "jbrnn.plot")

from jbrnn.plot.fits import history, observed, relevance  # noqa: E402
from jbrnn.plot.functions import curve, surface  # noqa: E402
from jbrnn.plot.markers import genome, manhattan  # noqa: E402
from jbrnn.plot.points import clusters  # noqa: E402

__all__ = [
    "clusters",
    "curve",
    "genome",
    "history",
    "manhattan",
    "observed",
    "relevance",
    "surface",
]
