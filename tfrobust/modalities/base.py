"""The interface between the core and one kind of input."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust import methods, networks
from tfrobust.data import Augmentation, LoadedExamples, SourceOptions, Splits
from tfrobust.data.frames import FrameInputs
from tfrobust.data.indexed_array import IndexedArray, concatenate_arrays
from tfrobust.data.raw_split import RawSplit, ReadContext, Source
from tfrobust.data.records import Records
from tfrobust.evaluation.analysis import Analysis
from tfrobust.evaluation.report import Verdicts
from tfrobust.networks.certified import build_certified_network
from tfrobust.registries import MODALITIES
from tfrobust.reporting import labeling
from tfrobust.runs.model_file import StoredModel
from tfrobust.threats import BALLS, Ball
from tfrobust.threats.options import NORM_SYMBOLS, ThreatOptions
from tfrobust.training.presets import Preset
from tfrobust.training.teachers import Teacher, fit_consistency_teacher, plain
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, format_value, parse_number

if TYPE_CHECKING:
    from tfrobust.experiments.options import ExperimentOptions

TENSOR_INPUT_NAME = "inputs"
_SERVING_SAMPLE_COUNT, _DEFAULT_SIDE = 8, 64  # The latter is for an axis of any size.
_DEFAULT_PRESET = Preset(network="mlp", student_options={})


@dataclasses.dataclass(frozen=True)
class Modality:
    """One kind of input: how it is read, encoded, threatened, trained on, reported and served.

    An instance is fitted to the training data, and stored with the model. The defaults suit arrays
    of real numbers. A new modality overrides a reader and what else differs, and is registered in
    `registries.MODALITIES`.

    Attributes:
        name: The plural noun in messages and in the model file.
        own_options: The options that no other modality takes.
        teachers: The values of `--teacher`.
        test_example_count: The most test examples that `train` scores by default.
        calibration_distortion: Changes that keep the class. See `average_distorted_predictions`.
        can_weight_pool: Whether `sample_pool_weights` is defined.
    """

    name: ClassVar[str] = "arrays"
    own_options: ClassVar[tuple[str, ...]] = ()
    teachers: ClassVar[Mapping[str, Teacher]] = {"consistency": fit_consistency_teacher}
    test_example_count: ClassVar[int] = 1000
    calibration_distortion: ClassVar[Augmentation] = Augmentation()
    can_weight_pool: ClassVar[bool] = False

    # Reading. Each reader returns None for a source that is not this modality's.

    @classmethod
    def open_path(cls, path: Path, context: ReadContext) -> Source | None:
        """Lists the splits of a directory, or of a file that is no table or array."""
        return None

    @classmethod
    def read_frame(
        cls, frame: pd.DataFrame, roles: np.ndarray | None, path: Path | None, context: ReadContext
    ) -> FrameInputs | None:
        """Finds the inputs in a table. `roles` are those of its split column, if it has one."""
        return None

    @classmethod
    def read_batches(
        cls, first: np.ndarray, others: Iterator[np.ndarray], context: ReadContext, name: str
    ) -> RawSplit | None:
        """Reads numeric arrays. It must not consume `others` if it returns None."""
        return None

    @classmethod
    def validate_options(cls, options: object) -> None:
        """Raises `InputError` if `options` sets an option of another modality."""
        for name in ("encoder", "backbone") if "pretrained" not in cls.teachers else ():
            if getattr(options, name, "auto") not in ("auto", "none"):
                raise InputError(
                    f"--{name} takes images, and the data holds {cls.name}. Remove it."
                )
        for other in MODALITIES:
            for name in (name for name in other.own_options if name not in cls.own_options):
                value = getattr(options, name, None)
                if value is not None and not (
                    isinstance(value, str | float | int | list) and not value
                ):
                    raise InputError(
                        f"--{name} is for {other.name} only, and the data holds {cls.name}."
                    )

    @classmethod
    def fit(
        cls,
        parts: Sequence[IndexedArray | pd.DataFrame],
        options: SourceOptions,
        context: ReadContext,
    ) -> Self:
        """Returns the instance for the training inputs, which have one part for each source."""
        return cls()

    @classmethod
    def fit_external(
        cls, split: RawSplit, options: SourceOptions, context: ReadContext, for_labeling: bool
    ) -> Self:
        """Returns the instance for a model that stores none, or for no model if `for_labeling`."""
        return cls.fit([split.x], options, context)

    def configure_context(self, context: ReadContext) -> None:
        """Makes `context` read new examples as the training examples were read."""

    def adopt_context(self, context: ReadContext) -> Self:
        """Returns this instance, changed by what the options or the new examples determine."""
        return self

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON values that the model file stores."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. `content` has other keys too."""
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})

    # Encoding.

    def get_bounds(self) -> tuple[float, float] | None:
        """Returns the range of every input value, if the modality has one."""
        return None

    def get_label_column(self) -> str | None:
        return None

    def list_category_columns(self) -> list[str]:
        """Returns the columns that the model reads as categories, which are never repeated ids."""
        return []

    def list_feature_names(self) -> list[str] | None:
        return None

    def encode_splits(
        self, splits: Sequence[RawSplit], warnings: list[str]
    ) -> tuple[IndexedArray, Records]:
        """Returns the model inputs of all `splits`, concatenated, and their records."""
        x = concatenate_arrays(split.x for split in splits)
        return x, self.decode_records(x)

    def decode_records(self, x: IndexedArray) -> Records:
        """Returns the records of the model inputs `x`, by which copies are found."""
        return Records.create(x)

    # The threat, and evaluation.

    def resolve_threat(self, options: ThreatOptions) -> tuple[Ball, str]:
        """Returns the threat in the units of the model inputs, and its description."""
        if kind := {"l0": "tables", "edit": "texts"}.get(str(options.norm)):
            raise InputError(
                f"--norm={options.norm} is for {kind} only, and the data holds {self.name}."
            )
        radius = format_value("epsilon", options.epsilon)
        ball = BALLS[str(options.norm)](parse_number(radius, "--epsilon"), bounds=self.get_bounds())
        return ball, f"{NORM_SYMBOLS[ball.norm]} radius {radius}"

    def list_analyses(self, options: ThreatOptions) -> list[Analysis]:
        """Returns what a command's evaluation adds to the attacks and the curves."""
        return []

    @classmethod
    def infer_analyses(cls, threat: Ball, x: IndexedArray, **keywords: Any) -> list[Analysis]:
        """Likewise for `tfrobust.evaluate`, which has only `x` and its own `keywords`."""
        return []

    def build_report_tables(self, verdicts: Verdicts, names: np.ndarray) -> dict[str, pd.DataFrame]:
        """Returns further CSV files of a run, by file name. `names` are those of the examples."""
        return {}

    @classmethod
    def adapt_model(cls, model: StoredModel, options: SourceOptions) -> StoredModel:
        """Returns a model that tfrobust did not train, in the form that takes encoded inputs."""
        return model

    def adopt_units(
        self,
        examples: LoadedExamples,
        model: StoredModel,
        options: Any,
        reference: "Modality | None",
    ) -> LoadedExamples:
        """Returns `examples` with a modality that has the units of the threat in `options`.

        `reference` is the modality of `--model` if `model` is the baseline, and gives those units.
        """
        return examples

    # Training.

    def select_preset(
        self,
        splits: Splits,
        options: "ExperimentOptions",
        method_class: type[methods.Method],
        network: keras.Model | None,
    ) -> Preset:
        """Returns the defaults of training. `network` is None unless the user chose one."""
        return _DEFAULT_PRESET

    def select_preprocessing(self, network_name: str) -> str:
        return "standard"

    def build_network(
        self,
        name: str,
        sample: np.ndarray,
        inputs: IndexedArray,
        classes: list[str],
        ball: Ball,
        options: "ExperimentOptions",
    ) -> keras.Model:
        """`inputs` are all that the method trains on, and `sample` fits the normalization."""
        preprocessing, class_count = (
            options.preprocessing or self.select_preprocessing(name),
            len(classes),
        )
        if name != "certified":
            return networks.build(name, sample, class_count, preprocessing, inputs.iter_chunks())
        if preprocessing not in ("standard", self.select_preprocessing(name)):
            raise InputError(
                "--network=certified has its own input encoding. Remove --preprocessing."
            )
        low, high, _ = ball.limits
        linf_epsilon = ball.epsilon if ball.norm == "linf" else 0.0
        return build_certified_network(
            sample,
            class_count,
            linf_epsilon,
            (low.min(), high.max()),
            inputs.iter_chunks(),
            preprocessing,
        )

    def adapt_method(self, method: methods.Method, options: ThreatOptions) -> methods.Method:
        return method

    def synthesize_inputs(self, splits: Splits, count: int) -> IndexedArray:
        """Returns the further inputs that a teacher has labeled, after those of `splits.inputs`."""
        raise NotImplementedError

    def is_flip_invariant(self, splits: Splits) -> bool:
        return False

    def create_augmentation(self, preset: Preset, crop: float, flip: bool) -> Augmentation | None:
        """Returns the random transformation of the student's batches."""
        return None

    def scale_distortion(self, distortion: Augmentation) -> Augmentation:
        """Converts a preset's augmentation to the units of the data."""
        return distortion

    def sample_pool_weights(
        self, splits: Splits, class_index: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Yields draws of the probability of another class, for each of `splits.held_out`."""
        raise NotImplementedError

    def fit_plain_model(
        self,
        splits: Splits,
        ball: Ball,
        teacher: Callable[..., Any] | None,
        student: keras.Model,
        seed: int,
    ) -> plain.PlainModel:
        """Returns a model without a defence, where the teacher's output has none."""
        distortion = self.scale_distortion(self.calibration_distortion)
        return plain.PlainModel(
            name="the teacher" if teacher else "logistic regression",
            model=teacher or plain.fit_linear_model(splits, ball),
            estimate_probabilities=functools.partial(
                plain.average_distorted_predictions, teacher or student, ball, distortion, splits
            ),
            label_weight=plain.DISTORTION_LABEL_WEIGHT,
        )

    # Labeling and serving.

    def describe_inputs(self, x: tf.Tensor) -> tf.Tensor:
        """Maps model inputs to (N, features), in which an outlier lies far from the others."""
        return tf.reshape(x, [-1, x.shape[1:].num_elements()])

    def find_invalid_inputs(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor | bool:
        """Returns which of the tensors of `get_serving_specs` are outliers whatever their score."""
        return False

    def find_invalid_examples(self, examples: LoadedExamples) -> np.ndarray | bool:
        """Likewise for the examples of `predict`."""
        return False

    def compute_features(self, parts: Sequence[LoadedExamples], encoder: PathLike) -> np.ndarray:
        """Returns a row for each example of `parts`, where distance measures similarity."""
        x = np.concatenate([part.x[:] for part in parts])
        return x.reshape(len(x), -1)

    def write_label_files(
        self,
        path: Path,
        examples: LoadedExamples,
        columns: Mapping[str, object],
        classes: Sequence[str],
    ) -> pd.DataFrame:
        """Writes the table that a person labels, and its page. See `labeling.write_label_files`."""
        return labeling.write_label_files(path, examples, columns, classes)

    def wrap_network(self, network: keras.Model) -> keras.Model:
        """Returns the model that `model.keras` holds."""
        return network

    def get_serving_specs(self, input_shape: Sequence[int | None]) -> dict[str, tf.TensorSpec]:
        """Returns the inputs of an exported model, by name."""
        return {TENSOR_INPUT_NAME: tf.TensorSpec([None, *input_shape])}

    def encode_serving_inputs(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Maps the tensors of `get_serving_specs` to the network's input."""
        return inputs[0]

    def create_serving_samples(
        self, input_shape: Sequence[int | None]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns synthetic inputs for the export, and the same as `predict` encodes them."""
        shape = [_SERVING_SAMPLE_COUNT, *(size or _DEFAULT_SIDE for size in input_shape)]
        x = np.random.default_rng(0).random(shape, np.float32)
        return {TENSOR_INPUT_NAME: x}, np.asarray(self.encode_serving_inputs([x]), np.float32)
