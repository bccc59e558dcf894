"""Gaussian priors on the weights: which share an alpha, and how the evidence updates it."""

from jbrnn.priors.base import ByGroup, ByInput, Flat, Group, Prior, Shared

__all__ = ["ByGroup", "ByInput", "Flat", "Group", "Prior", "Shared"]
