"""`model.keras`: a network with its schema, its threat and the index of its training data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
from scipy import special

from tfrobust import networks
from tfrobust.data import LoadedExamples
from tfrobust.data.copies import TrainingIndex
from tfrobust.data.schema import Schema
from tfrobust.evaluation import predict_logits
from tfrobust.models import formats
from tfrobust.networks import storage
from tfrobust.threats import Linf
from tfrobust.utils.fields import PathLike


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

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        return tuple(getattr(self.network, "input_shape", None) or ())[1:]

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The range of the input values, if the file stores one."""
        return self.schema.modality.get_bounds() if self.schema and self.schema.modality else None

    def classify_examples(
        self, examples: LoadedExamples
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Returns the scores (N, classes), the predicted class indices and the class names."""
        threat = Linf(0.0, bounds=examples.modality.get_bounds())
        classes = (self.schema.classes if self.schema else None) or None
        logits, classes = predict_logits(self.network, examples.x, threat, classes)
        return special.softmax(logits, 1), logits.argmax(1), classes

    def compute_fingerprint(self) -> str:
        return self.file_digest or networks.compute_fingerprint(self.network)


def save_model(path: Path, model: StoredModel) -> None:
    network, schema = model.network, model.schema
    if schema and schema.modality:
        network = schema.modality.wrap_network(network)
    metadata = {**(schema.to_dict() if schema else {}), "threat": model.threat}
    if model.threshold is not None:
        metadata["threshold"] = model.threshold
    index_arrays = (model.training_index or TrainingIndex()).to_arrays()
    networks.save(network, path, metadata, index_arrays)


def load_model(path: PathLike, trust_model_code: bool = False) -> StoredModel:
    """Loads any of the formats of `formats.load_any_model`."""
    path = Path(path).expanduser()
    network = formats.load_any_model(path, trust_model_code)
    if not isinstance(network, keras.Model):
        return StoredModel(network, file_digest=formats.compute_file_digest(path))
    return describe_network(network)


def describe_network(network: keras.Model) -> StoredModel:
    """Returns `network` with what its provenance holds, if it has one."""
    if (provenance := storage.get_provenance(network)) is None:
        return StoredModel(network)
    metadata, index_arrays = provenance.metadata, provenance.index_arrays
    return StoredModel(
        networks.strip_imputation(network),
        Schema.from_dict(metadata) if "classes" in metadata else None,
        metadata.get("threat", {}),
        TrainingIndex.from_arrays(index_arrays) if index_arrays else None,
        threshold=metadata.get("threshold"),
    )
