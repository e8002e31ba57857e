"""`tfrobust export`."""

import dataclasses
from pathlib import Path

from tfrobust.data.schema import Schema
from tfrobust.experiments import stored_model
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.export import ExportSummary, ServedModel, select_format, write_model
from tfrobust.modalities.base import Modality
from tfrobust.networks.precision import use_float32
from tfrobust.utils import outputs
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, define_option


@dataclasses.dataclass(frozen=True)
class ExportOptions(stored_model.ModelOptions):
    """Export"""

    model: PathLike | None = define_option(None, "The model.keras of a run, or another network.")
    out: PathLike | None = define_option(None, "FILE.onnx, or a directory for a SavedModel.")


@accept_keywords(ExportOptions)
def export_model(options: ExportOptions) -> ExportSummary:
    """Writes a model with all its preprocessing, after checking its scores against `predict`.

    Returns:
        The path, the names and shapes of the inputs, the classes, and the result of the check.
    """
    if not options.out:
        raise InputError("Name the output with --out=FILE.onnx, or a directory for a SavedModel.")
    path = Path(options.out).expanduser()
    select_format(path)  # An invalid --out is refused before the model is loaded.
    is_directory = path.suffix.lower() != ".onnx"
    with outputs.guard_output(path, "export", vars(options), is_directory):
        model = stored_model.load_classifier(options)
        schema = model.schema or Schema()
        modality = schema.modality or Modality()
        served = ServedModel(model.network, modality, model.calibration, model.outlier_detector)
        with use_float32(model.network):
            return write_model(served, schema, model.threat, path)
