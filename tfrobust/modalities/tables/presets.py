"""The default training settings for rows."""

import dataclasses

import keras

from tfrobust import methods
from tfrobust.data import Augmentation
from tfrobust.training.presets import OptimizerDefaults, Preset

_MIN_MANY_LABELS = 1000

_ROWS = Preset(
    network="mlp",
    max_steps=3000,
    optimizer_defaults=OptimizerDefaults(0.004, 0.05, 0.005, 0.001),
    student_options={"attack_steps": 2, "beta": 1.0, "temperature": 1.0},
    detector_options={"beta": 6.0},
    student_labeled_fraction=1 / 128,
    repeats_rare_classes=False,
    teacher="trees",
    distortion=Augmentation(jitter=0.8),
)
_MLP_STUDENT = dataclasses.replace(
    _ROWS,
    max_steps=600,
    short_schedule_steps=300,
    optimizer="muon",
    optimizer_defaults=OptimizerDefaults(0.016, 0.05, 0.016, 0.001),
    teacher_preset=_ROWS,
    baseline_preset=_ROWS,
)
PRESETS = {
    "rows": _ROWS,
    "mlp_student": _MLP_STUDENT,
    "many_labels": dataclasses.replace(_MLP_STUDENT, max_steps=1200),
    "certified": dataclasses.replace(
        _MLP_STUDENT,
        network="certified",
        max_steps=800,
        ramp=0.25,
        averaging=0.98,
        student_options={"temperature": 1.0},
        detector_options={},
    ),
}


def select_preset(
    label_count: int, network: keras.Model | None, method_class: type[methods.Method]
) -> Preset:
    """`network` is None unless the user chose one. More labels give a more complex teacher."""
    if issubclass(method_class, methods.Certified):
        return PRESETS["certified"]
    if network is not None and network.name != "mlp":
        return PRESETS["rows"]
    return PRESETS["mlp_student" if label_count < _MIN_MANY_LABELS else "many_labels"]
