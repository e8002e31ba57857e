"""Models as ONNX files or SavedModels that contain all preprocessing."""

from tfrobust.export.graph import ServedModel
from tfrobust.export.writer import ExportSummary, select_format, write_model

__all__ = ["ExportSummary", "ServedModel", "select_format", "write_model"]
