"""`model.keras`: a network with its schema, its threat and the index of its training data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from scipy import special

from tfrobust import networks
from tfrobust.data import LoadedExamples
from tfrobust.data.copies import TrainingIndex
from tfrobust.data.schema import Schema
from tfrobust.evaluation import predict_logits
from tfrobust.evaluation.inputs import validate_inputs, validate_logits
from tfrobust.evaluation.predictor import Predictor
from tfrobust.models import formats
from tfrobust.networks import storage
from tfrobust.networks.calibration import Calibration, get_calibration
from tfrobust.networks.outliers import OutlierDetector
from tfrobust.threats import Linf
from tfrobust.utils.fields import PathLike


class Predictions(NamedTuple):
    """`scores` and the calibrated `probabilities` have the shape (examples, classes)."""

    scores: np.ndarray
    indices: np.ndarray
    classes: list[str]
    probabilities: np.ndarray | None = None
    outlier_mask: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model file's contents. A file that tfrobust did not write has only `network`.

    Attributes:
        network: The classifier of finite inputs, without the imputation step of a table's model.
            For a file that holds no Keras model, it is whatever its format loads.
        threat: The values of the threat options that it was trained with.
        file_digest: The identity of such a model, whose parameters cannot be enumerated.
        threshold: What was subtracted from the attacked class's output bias. For the record only.
    """

    network: keras.Model
    schema: Schema | None = None
    threat: Mapping[str, object] = dataclasses.field(default_factory=dict)
    training_index: TrainingIndex | None = None
    file_digest: str | None = None
    threshold: float | None = None
    calibration: Calibration | None = None
    outlier_detector: OutlierDetector | None = None

    @property
    def is_own(self) -> bool:
        """Whether tfrobust trained the model. Only then does its file hold a schema."""
        return self.schema is not None and (self.file_digest is None or bool(self.threat))

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        return tuple(getattr(self.network, "input_shape", None) or ())[1:]

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The range of the input values, if the file stores one."""
        return self.schema.modality.get_bounds() if self.schema and self.schema.modality else None

    def classify_examples(self, examples: LoadedExamples) -> Predictions:
        modality, classes = examples.modality, self.schema.classes if self.schema else []
        threat = Linf(0.0, bounds=modality.get_bounds())
        if self.outlier_detector is None:
            logits, classes = predict_logits(self.network, examples.x, threat, classes or None)
            outlier_mask = None
        else:  # The first examples validate the shape and the classes.
            predict_logits(self.network, examples.x.select(slice(2)), threat, classes)
            validate_inputs(threat, examples.x, "The inputs")
            predictor = Predictor(self.network, modality)
            logits, outlier_mask = predictor.classify_inputs(examples.x, self.outlier_detector)
            outlier_mask |= modality.find_invalid_examples(examples)
        calibrated = self.calibration.transform_logits(logits) if self.calibration else None
        return Predictions(
            special.softmax(validate_logits(logits), 1),
            logits.argmax(1),
            classes,
            None if calibrated is None else special.softmax(calibrated, 1),
            outlier_mask,
        )

    def compute_fingerprint(self) -> str:
        return self.file_digest or networks.compute_fingerprint(self.network)


def save_model(path: Path, model: StoredModel) -> None:
    network, schema = model.network, model.schema
    if schema and schema.modality:
        network = schema.modality.wrap_network(network)
    metadata = {**(schema.to_dict() if schema else {}), "threat": model.threat}
    if model.threshold is not None:
        metadata["threshold"] = model.threshold
    if model.calibration is not None:
        metadata["calibration"] = dataclasses.asdict(model.calibration)
    index_arrays = (model.training_index or TrainingIndex()).to_arrays()
    outlier_arrays = model.outlier_detector.to_arrays() if model.outlier_detector else None
    networks.save(network, path, metadata, index_arrays, outlier_arrays)


def load_model(path: PathLike, trust_model_code: bool = False) -> StoredModel:
    """Loads any of the formats of `formats.load_any_model`."""
    path = Path(path).expanduser()
    network = formats.load_any_model(path, trust_model_code)
    if isinstance(network, keras.Model):
        return describe_network(network)
    # A format whose content lies in several files gives its own digest.
    digest = getattr(network, "content_digest", None) or formats.compute_file_digest(path)
    return dataclasses.replace(describe_network(network), file_digest=digest)


def describe_network(network: keras.Model) -> StoredModel:
    """Returns `network` with what its provenance holds, if it has one."""
    if (provenance := storage.get_provenance(network)) is None:
        return StoredModel(network)
    metadata, index_arrays, outlier_arrays = vars(provenance).values()
    return StoredModel(
        networks.strip_imputation(network),
        Schema.from_dict(metadata) if "classes" in metadata else None,
        metadata.get("threat", {}),
        TrainingIndex.from_arrays(index_arrays) if index_arrays else None,
        threshold=metadata.get("threshold"),
        calibration=get_calibration(network),
        outlier_detector=OutlierDetector.from_arrays(outlier_arrays) if outlier_arrays else None,
    )
