"""The modalities, kinds of model and file formats. The core knows them only through these lists."""

from typing import TYPE_CHECKING

from tfrobust.utils.registry import Registry

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality
    from tfrobust.models.base import Classifier
    from tfrobust.models.formats import ModelFormat

MODALITIES: "Registry[type[Modality]]" = Registry(
    "tfrobust.modalities.text.modality:TextModality",
    "tfrobust.modalities.images.modality:ImageModality",
    "tfrobust.modalities.tables.modality:TableModality",
)
CLASSIFIER_TYPES: "Registry[type[Classifier]]" = Registry(
    "tfrobust.models.estimator:EstimatorClassifier",
    "tfrobust.models.keras_model:KerasClassifier",
    "tfrobust.models.torch_model:TorchClassifier",
    "tfrobust.models.onnx_model:OnnxClassifier",
    "tfrobust.models.standardized:StandardizedClassifier",
    "tfrobust.models.function:FunctionClassifier",
    "tfrobust.models.base:Classifier",
)
MODEL_FORMATS: "Registry[ModelFormat]" = Registry(
    "tfrobust.models.keras_model:FORMAT",
    "tfrobust.models.saved_model:FORMAT",
    "tfrobust.models.estimator:FORMAT",
    "tfrobust.models.torch_model:FORMAT",
    "tfrobust.models.onnx_model:FORMAT",
    "tfrobust.models.boosters:FORMAT",
)
