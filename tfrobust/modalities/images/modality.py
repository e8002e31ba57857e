"""Images, as uint8 that spans the pixel bounds or as float32, of the shape (H, W, C)."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust import methods
from tfrobust.data import Augmentation, LoadedExamples, SourceOptions, Splits, split_names
from tfrobust.data.frames import FrameInputs
from tfrobust.data.indexed_array import IndexedArray, as_indexed_array, concatenate_arrays
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader
from tfrobust.evaluation.analysis import Analysis
from tfrobust.modalities.base import Modality
from tfrobust.modalities.images import (
    arrays,
    backbones,
    corruptions,
    directories,
    encoders,
    image_lists,
    label_files,
    presets,
    pretrained,
    symmetry,
)
from tfrobust.modalities.images.records import ImageRecords, compute_image_digests
from tfrobust.runs.model_file import StoredModel
from tfrobust.threats import Ball
from tfrobust.threats.options import UNIT_RANGE, ThreatOptions, parse_entries, parse_pixel_bounds
from tfrobust.training.presets import Preset
from tfrobust.training.teachers import Teacher
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike

if TYPE_CHECKING:
    from tfrobust.experiments.options import ExperimentOptions


@dataclasses.dataclass(frozen=True)
class ImageModality(Modality):
    """Images.

    Attributes:
        bounds: The range of the pixels.
        pixel_max: The value of white in integer images of more than 8 bits.
    """

    bounds: tuple[float, float] = UNIT_RANGE
    pixel_max: int | None = None

    name = "images"
    own_options = ("crop", "flip")
    calibration_distortion = Augmentation(warp=0.35, cutout=0.2, tone=0.35)
    teachers: ClassVar[Mapping[str, Teacher]] = {
        **Modality.teachers,
        "pretrained": pretrained.fit_pretrained_teacher,
    }

    @property
    def _has_finite_bounds(self) -> bool:
        return bool(0 < self.bounds[1] - self.bounds[0] < np.inf)

    @property
    def _pixel_range(self) -> tuple[float, float]:
        """The values of black and white."""
        return self.bounds if self._has_finite_bounds else UNIT_RANGE

    @classmethod
    def open_path(cls, path: Path, context: ReadContext) -> Source | None:
        if path.is_dir():
            return directories.open_directory(path, context)
        if not directories.is_image_file(path.name):
            return None
        read = functools.partial(directories.read_files, [str(path)], [path.name], context)
        return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}

    @classmethod
    def read_frame(
        cls, frame: pd.DataFrame, roles: np.ndarray | None, path: Path | None, context: ReadContext
    ) -> FrameInputs | None:
        if (column := image_lists.find_image_column(frame, path, context)) is None:
            return None
        cells = np.array(list(map(image_lists.format_cell, frame[column])), object)
        paths = image_lists.ImageFinder(path).find_paths(cells.tolist(), roles)

        def read_rows(_: pd.DataFrame, indices: slice | np.ndarray) -> RawSplit:
            return directories.read_files(paths[indices].tolist(), cells[indices].tolist(), context)

        return FrameInputs(read_rows, column)

    @classmethod
    def read_batches(
        cls, first: np.ndarray, others: Iterator[np.ndarray], context: ReadContext, name: str
    ) -> RawSplit | None:
        if first.ndim == 2:
            return None
        images = (arrays.convert_images(x, context, name) for x in itertools.chain([first], others))
        return RawSplit.from_inputs(IndexedArray.from_batches(images), name, cls)

    @classmethod
    def fit(
        cls,
        parts: Sequence[IndexedArray | pd.DataFrame],
        options: SourceOptions,
        context: ReadContext,
    ) -> Self:
        return cls(context.pixel_bounds, context.pixel_max)

    def configure_context(self, context: ReadContext) -> None:
        context.pixel_max = context.pixel_max or self.pixel_max

    def adopt_context(self, context: ReadContext) -> Self:
        return type(self)(context.pixel_bounds, context.pixel_max)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        low, high = content.get("bounds") or UNIT_RANGE
        return cls((low, high), content.get("pixel_max"))

    def get_bounds(self) -> tuple[float, float]:
        return self.bounds

    def encode_splits(
        self, splits: Sequence[RawSplit], warnings: list[str]
    ) -> tuple[IndexedArray, ImageRecords]:
        """uint8 images stay uint8, to save memory, unless others are floats."""
        inputs = [as_indexed_array(split.x) for split in splits]
        if len({images.dtype for images in inputs}) > 1:
            inputs = [images.to_float_pixels(*self._pixel_range) for images in inputs]
        x = concatenate_arrays(inputs)
        return x, self.decode_records(x)

    def decode_records(self, x: IndexedArray) -> ImageRecords:
        if x.dtype not in (np.uint8, np.float32):
            x = IndexedArray.from_batches(images.astype(np.float32) for images in x.iter_chunks())
        return ImageRecords.create(x, compute_image_digests(x, self._pixel_range))

    def resolve_threat(self, options: ThreatOptions) -> tuple[Ball, str]:
        if options.epsilon_unit == "std":
            raise InputError("--epsilon_unit=std is for tables only, and the data holds images.")
        if set(parse_entries("bounds", options.bounds)) - {""}:
            raise InputError("--bounds by column is for tables only, and the data holds images.")
        low, high = bounds = parse_pixel_bounds(options)
        ball, description = Modality.resolve_threat(
            dataclasses.replace(self, bounds=bounds), options
        )
        suffix = "" if bounds == UNIT_RANGE else f" on pixels from {low:g} to {high:g}"
        return ball, description + suffix

    def list_analyses(self, options: ThreatOptions) -> list[Analysis]:
        return [corruptions.measure_corruptions]

    @classmethod
    def infer_analyses(cls, threat: Ball, x: IndexedArray, **keywords: Any) -> list[Analysis]:
        return [corruptions.measure_corruptions]

    def adopt_units(
        self, examples: LoadedExamples, model: StoredModel, options: Any, reference: Modality | None
    ) -> LoadedExamples:
        if reference is not None and model.bounds not in (None, self.bounds):
            raise InputError(
                f"--baseline_model takes pixels in {model.bounds}, and --model in {self.bounds}, "
                "so no one radius applies to both."
            )
        return examples

    def select_preset(
        self,
        splits: Splits,
        options: "ExperimentOptions",
        method_class: type[methods.Method],
        network: keras.Model | None,
    ) -> Preset:
        # A reused teacher counts, so that its student gets the preset of its own run.
        has_encoder = "teacher" in method_class.stages and options.teacher != "consistency"
        has_encoder = (
            has_encoder and pretrained.select_encoder_source(splits, options.encoder) is not None
        )
        preset = presets.select_preset(splits.inputs.shape[1:], network, method_class, has_encoder)
        uses_backbone = options.backbone not in ("auto", "none")
        if network.name == backbones.NETWORK_NAME if network else uses_backbone:
            preset = presets.PRESETS["backbone"]
        if not has_encoder:
            return preset
        seconds = pretrained.estimate_seconds_per_image()
        return dataclasses.replace(preset, teacher="pretrained", labeling_seconds=seconds)

    def build_network(
        self,
        name: str,
        sample: np.ndarray,
        inputs: IndexedArray,
        classes: list[str],
        ball: Ball,
        options: "ExperimentOptions",
    ) -> keras.Model:
        if name != backbones.NETWORK_NAME:
            return super().build_network(name, sample, inputs, classes, ball, options)
        if options.preprocessing or options.backbone == "none":
            raise InputError(
                "--network=backbone takes neither --preprocessing nor --backbone=none."
            )
        shape = sample.shape[1:]
        return backbones.build_backbone_network(options.backbone, shape, self.bounds, len(classes))

    def is_flip_invariant(self, splits: Splits) -> bool:
        return symmetry.is_flip_invariant(splits.inputs, splits.labeled.x, splits.labeled.y)

    def create_augmentation(self, preset: Preset, crop: float, flip: bool) -> Augmentation:
        augmentation = self.scale_distortion(preset.augmentation if crop else Augmentation())
        return dataclasses.replace(augmentation, shift=crop, flip=flip)

    def scale_distortion(self, distortion: Augmentation) -> Augmentation:
        if self._has_finite_bounds:
            return dataclasses.replace(distortion, bounds=self.bounds)
        return Augmentation(warp=distortion.warp, cutout=distortion.cutout)

    def compute_features(self, parts: Sequence[LoadedExamples], encoder: PathLike) -> np.ndarray:
        source = encoders.resolve_encoder_source(encoder, parts[0].x.shape[1:], self.bounds)
        model = encoders.PIXEL_ENCODER if source is None else encoders.load_encoder(source)
        images = (
            arrays.read_images_at(model.image_size, part.x, part.paths, self.pixel_max)
            for part in parts
            if len(part)
        )
        return np.concatenate([pretrained.extract_features(model, x, self.bounds) for x in images])

    def write_label_files(
        self,
        path: Path,
        examples: LoadedExamples,
        columns: Mapping[str, object],
        classes: Sequence[str],
    ) -> pd.DataFrame:
        return label_files.write_label_files(
            path, examples, columns, classes, self.bounds, self.pixel_max
        )

    def describe_inputs(self, x: tf.Tensor) -> tf.Tensor:
        """Returns each channel's mean, and the log energy of the first and second differences."""
        low, high = self._pixel_range
        x = (x - low) / (high - low)
        differences = []
        for rows in (x, tf.transpose(x, [0, 2, 1, 3])):
            for _ in range(min(rows.shape[1] - 1, 2)):
                differences.append(rows := rows[:, 1:] - rows[:, :-1])
        energies = [tf.reduce_mean(values * values, [1, 2, 3])[:, None] for values in differences]
        return tf.concat([tf.reduce_mean(x, [1, 2]), *(tf.math.log(e + 1e-6) for e in energies)], 1)

    def encode_serving_inputs(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        low, high = self._pixel_range
        return inputs[0] if (low, high) == UNIT_RANGE else low + (high - low) * inputs[0]
