"""`model.keras`: a network with its schema, its threat and the index of its training data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import keras

from tfrobust import networks
from tfrobust.data.copies import TrainingIndex
from tfrobust.data.schema import Schema
from tfrobust.networks import foreign, storage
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
    training_index: TrainingIndex | None = None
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
    index_arrays = (model.training_index or TrainingIndex()).to_arrays()
    networks.save(network, path, metadata, index_arrays)


def load_model(path: PathLike, trust_model_code: bool = False) -> StoredModel:
    """Loads any of the formats of `foreign.load_any_model`."""
    path = Path(path).expanduser()
    network = foreign.load_any_model(path, trust_model_code)
    if not isinstance(network, keras.Model):
        return StoredModel(network, file_digest=foreign.compute_file_digest(path))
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
