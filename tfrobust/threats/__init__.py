"""Threat models, the regions that they allow around a batch, and gradient ascent in a region."""

from tfrobust.threats.balls import BALLS, L0, L2, Ball, Linf, StructuredThreat
from tfrobust.threats.base import Threat
from tfrobust.threats.wasserstein import Wasserstein

__all__ = ["BALLS", "L0", "L2", "Ball", "Linf", "StructuredThreat", "Threat", "Wasserstein"]
