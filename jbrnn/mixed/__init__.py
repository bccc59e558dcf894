"""Mixed models from a formula in lme4's syntax and a data frame. docs/mixed.md is the manual."""

from jbrnn.runtime import extras

with extras.needing("mixed", "jbrnn.mixed"):
    from jbrnn.mixed.fitting import fit
    from jbrnn.mixed.model import MixedModel

__all__ = ["MixedModel", "fit"]
