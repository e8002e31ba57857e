"""The training configuration: the requested options, with a preset's values in every gap."""

import dataclasses
import math
from typing import TypeVar

import numpy as np

from tfrobust.data import Splits
from tfrobust.evaluation.criteria import create_criterion
from tfrobust.experiments.flags import Flags, format_flag, format_flags
from tfrobust.experiments.method import MethodConfig
from tfrobust.experiments.options import ExperimentOptions, TrainingOptions, list_teacher_names
from tfrobust.training import presets
from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.fields import get_option_specs, parse_numbers

Value = TypeVar("Value")

MIN_DEFAULT_STEPS = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """`TrainingOptions`, resolved. An option that does not apply is "" or 0."""

    preset: presets.Preset
    method: MethodConfig
    network: str
    preprocessing: str
    steps: int
    labeled_batch: int
    unlabeled_batch: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    schedule: str
    decay_at: tuple[float, ...]
    ramp: float
    averaging: float
    crop: float
    flip: bool
    keep_best: bool
    teacher: str
    encoder: str
    backbone: str
    teacher_steps: int
    teacher_learning_rate: float
    compare: bool
    precision: str
    starts_from_teacher: bool

    @property
    def flags(self) -> Flags:
        values = {name: getattr(self, name) for name in get_option_specs(TrainingOptions)}
        for name in ("preprocessing", "teacher", "encoder", "backbone", "teacher_steps"):
            values[name] = values[name] or None
        return format_flags(values | {"method": self.method.name} | dict(self.method.options))


def _get_or_default(requested: Value | None, default: Value) -> Value:
    return default if requested is None else requested


def _compute_steps(preset: presets.Preset, example_count: int) -> int:
    steps = preset.epochs * example_count // preset.batch_size
    return int(np.clip(steps, MIN_DEFAULT_STEPS, preset.max_steps))


def resolve_training(
    options: ExperimentOptions,
    method: MethodConfig,
    preset: presets.Preset,
    splits: Splits,
    is_built_in: bool,
) -> TrainingConfig:
    """Fills in every option left open. `is_built_in` is False for a user's own network."""
    modality, criterion = splits.modality, create_criterion(options.attacked_class)
    preset = preset if method.has_teacher else preset.baseline_preset or preset
    decay_at = tuple(parse_numbers(options.decay_at, "--decay_at"))
    if not decay_at or not all(0 <= fraction < 1 for fraction in decay_at):
        raise InputError(f"--decay_at must be fractions below 1, such as 0.4,0.8; got {decay_at}.")

    uses_unlabeled, label_count = method.method_class.uses_unlabeled, len(splits.labeled)
    example_count = len(splits.inputs) if uses_unlabeled else label_count
    batch_size = preset.batch_size
    labeled_size = batch_size // (4 if uses_unlabeled else 1)
    if method.has_teacher:
        labeled_size = round(batch_size * preset.student_labeled_fraction)
    labeled_batch = options.labeled_batch or min(labeled_size, label_count)
    unlabeled_batch = _get_or_default(options.unlabeled_batch, batch_size - labeled_size)
    steps = options.steps or _compute_steps(preset, example_count)
    is_short = method.has_teacher and presets.is_short_schedule(
        preset, steps, labeled_batch + unlabeled_batch, example_count
    )

    optimizer = options.optimizer or (preset.optimizer if is_built_in else "adam")
    rates = presets.OPTIMIZER_DEFAULTS[optimizer]
    rates = preset.optimizer_defaults or rates if optimizer == preset.optimizer else rates
    rate = rates.short_schedule_rate if is_short else rates.learning_rate
    rate = options.learning_rate or (rate if is_built_in else rates.custom_network_rate)
    student_options = {
        **preset.student_options,
        **(preset.short_schedule_options if is_short else {}),
    }
    student_options |= criterion.get_student_options(preset)
    teacher = (
        format_flag("teacher", options.teacher or preset.teacher) if method.has_teacher else ""
    )
    if teacher in list_teacher_names() and teacher not in modality.teachers:
        raise InputError(
            f"--teacher={teacher} is not for {modality.name}. Choose from: "
            f"{format_names(modality.teachers)}."
        )
    teacher_preset = preset.teacher_preset or preset
    teacher_steps = options.steps or _compute_steps(teacher_preset, example_count)
    teacher_steps = math.floor(teacher_steps * teacher_preset.teacher_step_ratio + 1e-9)
    flip = modality.is_flip_invariant(splits) if options.flip is None else options.flip
    network = format_flag("network", options.network or preset.network)
    preprocessing = options.preprocessing or modality.select_preprocessing(network)
    return TrainingConfig(
        preset=preset,
        method=method.with_defaults(student_options if method.has_teacher else {}),
        network=network,
        preprocessing=preprocessing if is_built_in and network != "backbone" else "",
        steps=steps,
        labeled_batch=labeled_batch,
        unlabeled_batch=unlabeled_batch,
        optimizer=optimizer,
        learning_rate=rate,
        weight_decay=_get_or_default(options.weight_decay, rates.weight_decay),
        schedule=options.schedule,
        decay_at=decay_at,
        ramp=_get_or_default(options.ramp, preset.ramp),
        averaging=_get_or_default(options.averaging, preset.averaging),
        crop=_get_or_default(
            options.crop, preset.crop if example_count < preset.crop_example_limit else 0.0
        ),
        flip=flip,
        keep_best=options.keep_best,
        teacher=teacher,
        encoder=format_flag("encoder", options.encoder) if teacher == "pretrained" else "",
        backbone=format_flag("backbone", options.backbone) if network == "backbone" else "",
        teacher_steps=(options.teacher_steps or teacher_steps)
        if teacher in modality.teachers
        else 0,
        teacher_learning_rate=rate * rates.teacher_rate_ratio,
        compare=bool(options.compare),
        precision=options.precision,
        starts_from_teacher=preset.starts_from_teacher or (is_short and optimizer != "muon"),
    )
