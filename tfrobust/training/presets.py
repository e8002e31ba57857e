"""The type of the default training settings. Each modality has its own table of them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from tfrobust.data import Augmentation


class OptimizerDefaults(NamedTuple):
    learning_rate: float
    weight_decay: float
    short_schedule_rate: float  # for a student that `is_short_schedule`
    custom_network_rate: float  # for a user's network, which may be pretrained
    teacher_rate_ratio: float = 1.0  # the consistency teacher's learning rate over the student's


OPTIMIZER_DEFAULTS = {
    "adam": OptimizerDefaults(0.002, 0.05, 0.005, 0.001),
    "muon": OptimizerDefaults(0.004, 0.05, 0.008, 0.001),
    "sgd": OptimizerDefaults(0.1, 5e-4, 0.1, 0.1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """Defaults for one kind of data and network.

    Attributes:
        max_steps: Training takes `epochs` epochs, but at least 500 steps and at most this many.
        optimizer_defaults: Replace the entry of `OPTIMIZER_DEFAULTS` for `optimizer`.
        crop: The largest random shift. It is 0 from `crop_example_limit` examples on.
        augmentation: Further distortions of the training images, unless `crop` is 0.
        student_options: Defaults of the method's options, where the method has a teacher.
        short_schedule_options: Override those where `is_short_schedule`. Such a student underfits,
            so a training radius above epsilon would cost clean accuracy.
        detector_options: Override those where only one class is attacked.
        student_labeled_fraction: The labeled part of a student's batch.
        repeats_rare_classes: Whether the pool repeats the rare classes of a teacher's fixed labels.
        starts_from_teacher: Whether the student is initialized with the teacher's weights.
        teacher: A key of `Modality.teachers`.
        labeling_seconds: That teacher's time for each input, where it dominates.
        teacher_preset: If set, the consistency teacher has that preset's network and schedule.
        baseline_preset: If set, it replaces this preset for a method without a teacher.
        teacher_step_ratio: The consistency teacher's steps over the student's.
        teacher_schedule: If set, it replaces `--schedule` for that teacher.
        teacher_threshold: The least confidence of that teacher's pseudo-labels.
        teacher_labeled_fraction: The labeled part of that teacher's batch.
        distortion: That teacher's strong augmentation. `jitter` is in standard deviations.
    """

    network: str
    batch_size: int = 128
    epochs: int = 100
    max_steps: int = 4000
    short_schedule_steps: int = 2000
    optimizer: str = "adam"
    optimizer_defaults: OptimizerDefaults | None = None
    ramp: float = 0.1
    averaging: float = 0.995
    crop: float = 0.0
    crop_example_limit: float = float("inf")
    augmentation: Augmentation = Augmentation()
    student_options: Mapping[str, float]
    short_schedule_options: Mapping[str, float] = dataclasses.field(
        default_factory=lambda: {"overshoot": 1.0}
    )
    detector_options: Mapping[str, float] = dataclasses.field(default_factory=dict)
    student_labeled_fraction: float = 1 / 16
    repeats_rare_classes: bool = True
    starts_from_teacher: bool = False
    teacher: str = "consistency"
    labeling_seconds: float = 0.0
    teacher_preset: "Preset | None" = None
    baseline_preset: "Preset | None" = None
    teacher_step_ratio: float = 1.5
    teacher_schedule: str | None = None
    teacher_threshold: float = 0.9
    teacher_labeled_fraction: float = 1 / 4
    distortion: Augmentation = Augmentation()


def is_short_schedule(preset: Preset, steps: int, batch_size: int, example_count: int) -> bool:
    """True under `short_schedule_steps` and 25 epochs, where a student underfits."""
    return steps < preset.short_schedule_steps and steps * batch_size < 25 * example_count
