"""`model.keras`: a network with its schema, its threat and the digests of its training data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np

from tfrobust import networks
from tfrobust.data.schema import Schema
from tfrobust.networks import foreign
from tfrobust.utils.fields import PathLike


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model file's contents. A file that tfrobust did not write has only `network`.

    Attributes:
        network: The classifier of finite inputs, without the imputation step of a table's model.
            A pickled estimator takes its place, until `pipeline.estimators` adapts it.
        threat: The values of the threat options that it was trained with.
        file_digest: The identity of an estimator, whose parameters cannot be enumerated.
        threshold: What was subtracted from the attacked class's output bias. For the record only.
    """

    network: keras.Model
    schema: Schema | None = None
    threat: Mapping[str, object] = dataclasses.field(default_factory=dict)
    training_digests: np.ndarray | None = None
    file_digest: str | None = None
    threshold: float | None = None

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        return tuple(getattr(self.network, "input_shape", None) or ())[1:]

    def compute_fingerprint(self) -> str:
        return self.file_digest or networks.compute_fingerprint(self.network)


def save_model(path: Path, model: StoredModel) -> None:
    network, schema = model.network, model.schema
    if schema and schema.table:
        columns = list(schema.table.iter_numeric_columns())
        medians = {index: column.median for index, column in columns}
        marks = {index: index + 1 for index, column in columns if column.marks_missing}
        network = networks.add_imputation(network, medians, marks)
    metadata = {**(schema.to_dict() if schema else {}), "threat": model.threat}
    if model.threshold is not None:
        metadata["threshold"] = model.threshold
    networks.save(network, path, metadata, model.training_digests)


def load_model(path: PathLike, trust_model_code: bool = False) -> StoredModel:
    """Loads any of the formats of `foreign.load_any_model`."""
    path = Path(path).expanduser()
    network = foreign.load_any_model(path, trust_model_code)
    if not isinstance(network, keras.Model):
        return StoredModel(network, file_digest=foreign.compute_file_digest(path))
    if path.suffix != ".keras" or path.is_dir():
        return StoredModel(network)
    metadata = networks.read_metadata(path)
    return StoredModel(
        networks.strip_imputation(network),
        Schema.from_dict(metadata) if "classes" in metadata else None,
        metadata.get("threat", {}),
        networks.read_training_digests(path),
        threshold=metadata.get("threshold"),
    )
