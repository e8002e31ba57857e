"""From files, arrays and data sets to splits, examples and training streams."""

from tfrobust.data.augmentation import Augmentation
from tfrobust.data.digests import compute_digest
from tfrobust.data.examples import LoadedExamples, load_examples, sample_examples
from tfrobust.data.options import DataOptions, DataSource, SourceOptions
from tfrobust.data.schema import Schema
from tfrobust.data.splits import Examples, Splits, load_splits
from tfrobust.data.streams import mix

__all__ = [
    "Augmentation",
    "DataOptions",
    "DataSource",
    "Examples",
    "LoadedExamples",
    "Schema",
    "SourceOptions",
    "Splits",
    "compute_digest",
    "load_examples",
    "load_splits",
    "mix",
    "sample_examples",
]
