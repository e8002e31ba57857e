"""Kinds of model. Each is one file with a registered `Classifier`, `ModelFormat`, or both."""
