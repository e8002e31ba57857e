"""What a teacher is: anything that labels the training inputs for a student."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Protocol

import keras
import numpy as np

from tfrobust.data import Splits
from tfrobust.threats import Ball
from tfrobust.training.stage import Stage
from tfrobust.training.teachers.plain import PlainModel
from tfrobust.utils.fields import PathLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherContext:
    """What a teacher may use. It must not read `splits.test` or `splits.train_sample`.

    Attributes:
        stage: The consistency teacher's stage, on an untrained network.
        fit_stage: Trains a stage, with checkpoints, summaries and a record in the report.
    """

    splits: Splits
    ball: Ball
    seed: int
    encoder: PathLike
    stage: Stage
    fit_stage: Callable[[Stage], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherOutput:
    """Either a `network` that labels each batch, or `logits` for every row of `splits.inputs`.

    Further rows of `logits` are those of `Modality.synthesize_inputs`.

    Attributes:
        features: Further targets for the rows of `logits`, of unit norm.
        invariances: Magnitudes of `Augmentation`, by name, under which the teacher's labels hold.
        plain_model: The teacher as a classifier of new inputs, if it is no `network`.
        diagnostics: Remarks for the report.
    """

    network: keras.Model | None = None
    logits: np.ndarray | None = None
    features: np.ndarray | None = None
    invariances: Mapping[str, float] = dataclasses.field(default_factory=dict)
    plain_model: PlainModel | None = None
    diagnostics: tuple[str, ...] = ()


class Teacher(Protocol):
    def __call__(self, context: TeacherContext) -> TeacherOutput: ...
