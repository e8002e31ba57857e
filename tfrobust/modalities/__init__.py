"""Kinds of input. Each is one package with a registered subclass of `base.Modality`."""
