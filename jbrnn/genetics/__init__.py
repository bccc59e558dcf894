"""Relationship matrices, and what a breeder reads off a mixed model."""

from jbrnn.genetics.estimates import (
    Estimate,
    Values,
    correlations,
    heritability,
    total_heritability,
    values,
)
from jbrnn.genetics.marker_tests import Associations, associations
from jbrnn.genetics.pedigrees import pedigree, relationships

__all__ = [
    "Associations",
    "Estimate",
    "Values",
    "associations",
    "correlations",
    "heritability",
    "pedigree",
    "relationships",
    "total_heritability",
    "values",
]
