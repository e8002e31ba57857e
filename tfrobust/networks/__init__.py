"""Built-in architectures, and the outputs, storage and identity of any Keras classifier."""

from tfrobust.networks.architectures import NAMES, build
from tfrobust.networks.fingerprint import compute_fingerprint
from tfrobust.networks.imputation import add_imputation, strip_imputation
from tfrobust.networks.outputs import OutputFormat, convert_to_logits, preserve_output_activations
from tfrobust.networks.preprocessing import PREPROCESSING, get_unwhitening_matrix
from tfrobust.networks.snapshot import preserve_weights
from tfrobust.networks.storage import load, read_metadata, save

__all__ = [
    "NAMES",
    "PREPROCESSING",
    "OutputFormat",
    "add_imputation",
    "build",
    "compute_fingerprint",
    "convert_to_logits",
    "get_unwhitening_matrix",
    "load",
    "preserve_output_activations",
    "preserve_weights",
    "read_metadata",
    "save",
    "strip_imputation",
]
