"""One column of free text, as code points."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn import decomposition, feature_extraction

from tfrobust import methods
from tfrobust.data import LoadedExamples, SourceOptions, Splits, digests
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.frames import FrameInputs
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.raw_split import RawSplit, ReadContext
from tfrobust.data.schema import Schema
from tfrobust.data.sketches import normalize_rows
from tfrobust.evaluation.analysis import Analysis
from tfrobust.evaluation.criteria import Evasion, create_criterion
from tfrobust.evaluation.report import Verdicts
from tfrobust.modalities.base import Modality
from tfrobust.modalities.text import analysis, arrays, reading
from tfrobust.modalities.text.filters import StringFilter
from tfrobust.modalities.text.network import NETWORK_NAME, build_ngram_network
from tfrobust.modalities.text.teacher import (
    TextTeacher,
    count_ngrams,
    fit_text_teacher,
    sample_pool_weights,
)
from tfrobust.modalities.text.threat import TextEdits
from tfrobust.runs.model_file import StoredModel
from tfrobust.threats import Ball
from tfrobust.threats.options import ThreatOptions
from tfrobust.training.presets import OptimizerDefaults, Preset
from tfrobust.training.teachers import Teacher
from tfrobust.training.teachers.plain import PlainModel
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, format_value, parse_number

if TYPE_CHECKING:
    from tfrobust.experiments.options import ExperimentOptions

_INPUT_NAME = "code_points"
_COMPONENT_COUNT = 64
# The first code points of ranges: punctuation, digits, letters, and the larger blocks of scripts.
_RANGE_STARTS = (1, 33, 48, 58, 65, 91, 97, 123, 0x80, 0x370, 0x400, 0x530, 0x2000, 0x2E80, 0x10000)
_SERVING_SAMPLES = ("WIN a Prize: call 0800", "Ѕее уоu\u200b at n\u0303oon", "", "你好 🙂", "a")
_PRESET = Preset(
    network=NETWORK_NAME,
    max_steps=250,
    short_schedule_steps=0,
    optimizer_defaults=OptimizerDefaults(0.003, 0.0, 0.003, 0.003),
    averaging=0.0,
    student_options={},
    teacher="tfidf",
)


def _reads_strings(model: Any) -> bool:
    """Whether the first step of a pipeline is one of scikit-learn's vectorizers."""
    if hasattr(model, "steps"):
        return _reads_strings(model.steps[0][1])
    inner = getattr(model, "best_estimator_", None) or getattr(model, "estimator_", None)
    return hasattr(model, "build_analyzer") or (inner is not None and _reads_strings(inner))


@dataclasses.dataclass(frozen=True)
class TextModality(Modality):
    """`column` is the name of the text's column in training, if it is known."""

    column: str | None = None
    label_column: str | None = None

    name = "texts"
    teachers: ClassVar[Mapping[str, Teacher]] = {"tfidf": fit_text_teacher}
    test_example_count = 10_000
    can_weight_pool = True

    @classmethod
    def read_frame(
        cls, frame: pd.DataFrame, roles: np.ndarray | None, path: Path | None, context: ReadContext
    ) -> FrameInputs | None:
        if (column := reading.find_text_column(frame, context)) is None:
            return None
        context.norm = TextEdits.norm  # The other sources hold text too.
        texts = pd.DataFrame({column: reading.read_texts(frame, column)}, dtype=object)
        arrays.validate_lengths(texts[column].to_numpy(), str(path or "the table"))
        return FrameInputs(lambda _, rows: RawSplit.from_inputs(texts.iloc[rows], "", cls), column)

    @classmethod
    def fit(cls, parts: Sequence[Any], options: SourceOptions, context: ReadContext) -> Self:
        return cls(parts[0].columns[0], options.label_column)

    def configure_context(self, context: ReadContext) -> None:
        context.norm = TextEdits.norm
        context.text_columns.update(map(normalize_name, filter(None, [self.column])))

    def get_label_column(self) -> str | None:
        return self.label_column

    def encode_splits(
        self, splits: Sequence[RawSplit], warnings: list[str]
    ) -> tuple[IndexedArray, arrays.TextRecords]:
        texts = np.concatenate([pd.DataFrame(split.x).iloc[:, 0].to_numpy() for split in splits])
        x = arrays.TextArray.from_texts(texts, arrays.validate_lengths(texts, "the data"))
        return x, arrays.TextRecords.create(x, digests.hash_texts(map(str.strip, texts)))

    def decode_records(self, x: IndexedArray) -> arrays.TextRecords:
        return arrays.TextRecords.create(x, digests.hash_texts(map(str.strip, arrays.get_texts(x))))

    def resolve_threat(self, options: ThreatOptions) -> tuple[Ball, str]:
        if options.norm != TextEdits.norm or options.attacked_class is None or options.bounds:
            raise InputError(
                "The data holds free text. Text supports a detector under edits only: pass "
                "--attacked_class=CLASS --norm=edit --epsilon=EDITS, and no --bounds."
            )
        threat = TextEdits(parse_number(format_value("epsilon", options.epsilon), "--epsilon"))
        edits = f"{threat.epsilon:.0f} character edit{'s' * (threat.epsilon != 1)}"
        return threat, f"{edits}, with any look-alikes and any added text"

    def list_analyses(self, options: ThreatOptions) -> list[Analysis]:
        return [analysis.analyze_texts]

    @classmethod
    def infer_analyses(cls, threat: Ball, x: IndexedArray, **keywords: Any) -> list[Analysis]:
        return [analysis.analyze_texts] if isinstance(threat, TextEdits) else []

    def build_report_tables(self, verdicts: Verdicts, names: np.ndarray) -> dict[str, pd.DataFrame]:
        return {"adversarial.csv": analysis.build_edited_table(verdicts, names)}

    @classmethod
    def adapt_model(cls, model: StoredModel, options: SourceOptions) -> StoredModel:
        estimator, is_requested = model.network, getattr(options, "norm", None) == TextEdits.norm
        if not hasattr(estimator, "predict_proba") or not (
            is_requested or _reads_strings(estimator)
        ):
            return model
        function = StringFilter(estimator, np.array(_SERVING_SAMPLES, object))
        schema = Schema(function.classes or [], cls())
        return dataclasses.replace(model, network=function, schema=schema)

    def select_preset(
        self,
        splits: Splits,
        options: "ExperimentOptions",
        method_class: type[methods.Method],
        network: keras.Model | None,
    ) -> Preset:
        is_supported = issubclass(method_class, methods.Certified) and not options.compare
        if (
            not is_supported
            or len(splits.classes) != 2
            or options.network not in (None, NETWORK_NAME)
        ):
            raise InputError(
                f"Text supports two classes, --method=certified and --network={NETWORK_NAME}, "
                f"without --compare. The data has {len(splits.classes)} classes."
            )
        return _PRESET

    def build_network(
        self,
        name: str,
        sample: np.ndarray,
        inputs: IndexedArray,
        classes: list[str],
        ball: Ball,
        options: "ExperimentOptions",
    ) -> keras.Model:
        criterion = create_criterion(options.attacked_class)
        assert isinstance(criterion, Evasion)
        return build_ngram_network(min(criterion.find_class_index(classes), 1))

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
        return TextTeacher(splits, seed).create_plain_model()

    def compute_features(self, parts: Sequence[LoadedExamples], encoder: PathLike) -> np.ndarray:
        counts = count_ngrams(np.concatenate([arrays.get_texts(part.x) for part in parts]))
        features = feature_extraction.text.TfidfTransformer(sublinear_tf=True).fit_transform(counts)
        features = features[:, np.union1d(features.indices, [0, 1])]
        count = min(_COMPONENT_COUNT, *features.shape)
        return normalize_rows(
            decomposition.TruncatedSVD(count, random_state=0).fit_transform(features)
        )

    def describe_inputs(self, x: tf.Tensor) -> tf.Tensor:
        """Returns the logarithm of the length, and the root of each range's share of it."""
        counts = [tf.reduce_sum(tf.cast(x >= start, tf.float32), 1) for start in _RANGE_STARTS]
        counts = tf.stack(counts, 1)
        shares = (counts - tf.pad(counts[:, 1:], [(0, 0), (0, 1)])) / (counts[:, :1] + 1)
        return tf.concat([0.1 * tf.math.log1p(counts[:, :1]), tf.sqrt(shares)], 1)

    def get_serving_specs(self, input_shape: Sequence[int | None]) -> dict[str, tf.TensorSpec]:
        return {_INPUT_NAME: tf.TensorSpec([None, None], tf.int32)}

    def encode_serving_inputs(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.cast(inputs[0], tf.float32)

    def create_serving_samples(
        self, input_shape: Sequence[int | None]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        x = arrays.encode_texts([*_SERVING_SAMPLES, chr(sys.maxunicode) * 9])
        return {_INPUT_NAME: x}, x.astype(np.float32)
