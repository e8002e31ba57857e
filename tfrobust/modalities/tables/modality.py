"""Rows of a table, as vectors of numbers, missing marks and one-hot categories."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust import methods, networks
from tfrobust.data import Augmentation, LoadedExamples, SourceOptions, Splits
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.frames import FrameInputs
from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray, concatenate_arrays
from tfrobust.data.raw_split import RawSplit, ReadContext, validate_column_count
from tfrobust.evaluation.analysis import Analysis
from tfrobust.evaluation.report import Verdicts
from tfrobust.modalities.base import Modality
from tfrobust.modalities.tables import (
    estimators,
    presets,
    serving,
    single_edit,
    threat_units,
)
from tfrobust.modalities.tables.adversarial_rows import build_changes_table
from tfrobust.modalities.tables.encoder import Column, TableEncoder
from tfrobust.modalities.tables.records import RowRecords, compute_identifiers
from tfrobust.modalities.tables.teacher import (
    create_plain_model,
    fit_ensemble,
    fit_tree_teacher,
    sample_pool_weights,
)
from tfrobust.modalities.tables.threat import resolve_audit_threat, resolve_table_threat
from tfrobust.runs.model_file import StoredModel
from tfrobust.threats import Ball
from tfrobust.threats.options import ThreatOptions
from tfrobust.training.presets import Preset
from tfrobust.training.teachers import Teacher
from tfrobust.training.teachers.plain import PlainModel
from tfrobust.utils.fields import PathLike, parse_list

if TYPE_CHECKING:
    from tfrobust.experiments.options import ExperimentOptions

_MAX_STANDARD_SCORE = 3.0
_SWAPPED_FRACTION = 0.3


class _ExpandedRows:
    """Parsed rows that are one-hot encoded on access, as that can take 200 times the memory."""

    dtype = np.dtype(np.float32)

    def __init__(self, values: np.ndarray, table: TableEncoder) -> None:
        self._values, self._table = values, table
        self.shape: tuple[int, ...] = (len(values), table.feature_count)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._table.expand_values(self._values[indices])


def _encode_rows(values: np.ndarray, table: TableEncoder) -> IndexedArray:
    is_plain = all(c.categories is None and not c.marks_missing for c in table.columns)
    if is_plain and not np.isnan(values.min()):
        return IndexedArray([values])
    rows = IndexedArray([_ExpandedRows(values, table)])
    is_small = len(rows) * table.feature_count <= 4 * CHUNK_VALUE_COUNT
    return IndexedArray.from_batches(rows.iter_chunks()) if is_small else rows


@dataclasses.dataclass(frozen=True)
class TableModality(Modality):
    table: TableEncoder

    name = "tables"
    own_options = (
        "text_columns",
        "ignore",
        "reference_data",
        "frozen",
        "mutable_columns",
        "integer_columns",
        "increase_only",
        "decrease_only",
    )
    teachers: ClassVar[Mapping[str, Teacher]] = {
        **Modality.teachers,
        "trees": fit_tree_teacher,
    }
    test_example_count = 10_000
    can_weight_pool = True

    @classmethod
    def read_frame(
        cls, frame: pd.DataFrame, roles: np.ndarray | None, path: Path | None, context: ReadContext
    ) -> FrameInputs:
        def read_rows(rows: pd.DataFrame, _: object) -> RawSplit:
            return dataclasses.replace(RawSplit.from_inputs(rows, "", cls), has_named_columns=True)

        return FrameInputs(read_rows)

    @classmethod
    def read_batches(
        cls, first: np.ndarray, others: Iterator[np.ndarray], context: ReadContext, name: str
    ) -> RawSplit:
        validate_column_count(first.shape[1], name)
        rows = np.concatenate([first, *rest]) if (rest := list(others)) else first
        rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
        columns = list(map(str, range(rows.shape[1])))
        return RawSplit.from_inputs(pd.DataFrame(rows, columns=columns, copy=False), name, cls)

    @classmethod
    def fit(
        cls,
        parts: Sequence[IndexedArray | pd.DataFrame],
        options: SourceOptions,
        context: ReadContext,
    ) -> Self:
        text_columns, ignore = (
            parse_list(getattr(options, "text_columns", None)),
            context.ignored_columns,
        )
        return cls(
            TableEncoder.fit(parts, context.warnings, options.label_column, text_columns, ignore)
        )

    @classmethod
    def fit_external(
        cls, split: RawSplit, options: SourceOptions, context: ReadContext, for_labeling: bool
    ) -> Self:
        frame = pd.DataFrame(split.x)
        frame = frame.loc[:, [normalize_name(name) != context.group_column for name in frame]]
        return (
            cls.fit([frame], options, context)
            if for_labeling
            else cls(TableEncoder.fit_numbers(frame))
        )

    def configure_context(self, context: ReadContext) -> None:
        names = {normalize_name(column.name) for column in self.table.columns}
        context.expects_table = True
        context.known_columns |= names
        context.declared_columns |= names
        context.text_columns.update(map(normalize_name, self.list_category_columns()))

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        columns = [Column(**column) for column in content["table"]["columns"]]
        return cls(TableEncoder(columns, content["table"]["label_column"]))

    def get_label_column(self) -> str | None:
        return self.table.label_column

    def list_category_columns(self) -> list[str]:
        return [column.name for column in self.table.columns if column.categories is not None]

    def list_feature_names(self) -> list[str]:
        return self.table.features

    def encode_splits(
        self, splits: Sequence[RawSplit], warnings: list[str]
    ) -> tuple[IndexedArray, RowRecords]:
        parts = [self.table.parse_frame(split.x, split.name, warnings) for split in splits]
        x = concatenate_arrays(_encode_rows(values, self.table) for values in parts)
        identifiers = np.concatenate([compute_identifiers(split.x, self.table) for split in splits])
        records = RowRecords.from_values(IndexedArray(parts), self.table)
        return x, dataclasses.replace(records, identifiers=identifiers)

    def decode_records(self, x: IndexedArray) -> RowRecords:
        values = IndexedArray.from_batches(map(self.table.collapse_features, x.iter_chunks()))
        return RowRecords.from_values(values, self.table)

    def resolve_threat(self, options: ThreatOptions) -> tuple[Ball, str]:
        return resolve_table_threat(options, self.table)

    def list_analyses(self, options: ThreatOptions) -> list[Analysis]:
        if (edit_threat := resolve_audit_threat(options, self.table)) is None:
            return []
        names = [column.name for column in self.table.columns for _ in column.features]
        return [single_edit.SingleEditAudit(edit_threat, names)]

    @classmethod
    def infer_analyses(cls, threat: Ball, x: IndexedArray, **keywords: Any) -> list[Analysis]:
        audit = single_edit.plan_audit(threat, x, keywords["edit_threat"], keywords["column_names"])
        return [audit] if audit else []

    def build_report_tables(self, verdicts: Verdicts, names: np.ndarray) -> dict[str, pd.DataFrame]:
        return {"adversarial.csv": build_changes_table(verdicts, names, self.table)}

    @classmethod
    def adapt_model(cls, model: StoredModel, options: SourceOptions) -> StoredModel:
        if not hasattr(model.network, "predict_proba"):
            return model
        return estimators.adapt_estimator(model, options, cls)

    def adopt_units(
        self, examples: LoadedExamples, model: StoredModel, options: Any, reference: Modality | None
    ) -> LoadedExamples:
        other = reference.table if isinstance(reference, TableModality) else None
        table, warnings = threat_units.resolve_units(self.table, other, examples, model, options)
        warnings = [*examples.warnings, *warnings]
        return dataclasses.replace(examples, modality=TableModality(table), warnings=warnings)

    def select_preset(
        self,
        splits: Splits,
        options: "ExperimentOptions",
        method_class: type[methods.Method],
        network: keras.Model | None,
    ) -> Preset:
        return presets.select_preset(len(splits.labeled), network, method_class)

    def select_preprocessing(self, network_name: str) -> str:
        return "tanh" if network_name in ("mlp", "certified") else "standard"

    def adapt_method(self, method: methods.Method, options: ThreatOptions) -> methods.Method:
        """Bounds on a ball say nothing of an edit, so `certified` also trains against one."""
        if not isinstance(method, methods.Certified):
            return method
        edit_threat = method.edit_threat or resolve_audit_threat(options, self.table)
        return dataclasses.replace(method, edit_threat=edit_threat)

    def synthesize_inputs(self, splits: Splits, count: int) -> IndexedArray:
        """Each row is a training row with some cells from another. The result has a fixed seed."""
        rng = np.random.default_rng(0)

        def sample_rows() -> np.ndarray:
            rows = splits.inputs.select(rng.integers(len(splits.inputs), size=count))
            return np.concatenate(list(map(self.table.collapse_features, rows.iter_chunks())))

        is_swapped = rng.random((count, len(self.table.columns))) < _SWAPPED_FRACTION
        return _encode_rows(
            np.where(is_swapped, sample_rows(), sample_rows()).astype("f"), self.table
        )

    def scale_distortion(self, distortion: Augmentation) -> Augmentation:
        deviations = np.zeros(self.table.feature_count, np.float32)
        for index, column in self.table.iter_numeric_columns():
            deviations[index] = column.deviation
        return Augmentation(jitter=np.asarray(distortion.jitter, np.float32) * deviations)

    def sample_pool_weights(
        self, splits: Splits, class_index: int, seed: int
    ) -> Iterator[np.ndarray]:
        return sample_pool_weights(splits, class_index, seed)

    def fit_plain_model(
        self,
        splits: Splits,
        ball: Ball,
        teacher: Callable[..., Any] | None,
        student: keras.Model,
        seed: int,
    ) -> PlainModel:
        return create_plain_model(fit_ensemble(splits, seed))

    def _compute_standard_scores(self, x: Any) -> Any:
        centers, scales = np.zeros((2, self.table.feature_count), np.float32)
        for index, column in self.table.iter_numeric_columns():
            centers[index], scales[index] = column.median, column.deviation
        return (x - centers) / np.where(scales > 0, scales, 1)

    def compute_features(self, parts: Sequence[LoadedExamples], encoder: PathLike) -> np.ndarray:
        scores = self._compute_standard_scores(super().compute_features(parts, encoder))
        return scores.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)

    def describe_inputs(self, x: tf.Tensor) -> tf.Tensor:
        return tf.asinh(self._compute_standard_scores(x))

    def find_invalid_inputs(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor | bool:
        return serving.find_invalid_rows(self.table, inputs)

    def find_invalid_examples(self, examples: LoadedExamples) -> np.ndarray:
        values = self.table.parse_frame(examples.frame, "--data", [])
        return np.asarray(serving.find_invalid_rows(self.table, values.T))

    def wrap_network(self, network: keras.Model) -> keras.Model:
        columns = list(self.table.iter_numeric_columns())
        medians = {index: column.median for index, column in columns}
        marks = {index: index + 1 for index, column in columns if column.marks_missing}
        return networks.add_imputation(network, medians, marks)

    def get_serving_specs(self, input_shape: Sequence[int | None]) -> dict[str, tf.TensorSpec]:
        return {
            column.name: tf.TensorSpec([None], tf.string if column.categories else tf.float32)
            for column in self.table.columns
        }

    def encode_serving_inputs(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        pairs = zip(self.table.columns, inputs, strict=True)
        return tf.concat([feature for pair in pairs for feature in serving.encode_column(*pair)], 1)

    def create_serving_samples(
        self, input_shape: Sequence[int | None]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        columns = serving.sample_columns(self.table)
        return columns, self.table.encode(pd.DataFrame(columns))
