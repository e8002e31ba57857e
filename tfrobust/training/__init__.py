"""The Keras model that trains a network by a `Method`."""

from tfrobust.training.model import RobustModel

__all__ = ["RobustModel"]
