"""Relationship matrices, and what a breeder reads off a mixed model."""

from typing import TYPE_CHECKING

from jbrnn.core import lazy

if TYPE_CHECKING:
    from jbrnn.genetics import markers as markers
    from jbrnn.genetics.estimates import (
        Estimate,
        Values,
        correlations,
        heritability,
        total_heritability,
        values,
    )
    from jbrnn.genetics.pedigrees import pedigree

__all__ = [
    "Estimate",
    "Values",
    "correlations",
    "heritability",
    "pedigree",
    "total_heritability",
    "values",
]

lazy.attach(__name__)
