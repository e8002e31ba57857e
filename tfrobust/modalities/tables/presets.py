"""The default training settings for rows."""

import dataclasses

from tfrobust.data import Augmentation
from tfrobust.training.presets import CERTIFIED, OptimizerDefaults, Preset

_ROWS = Preset(
    network="mlp",
    max_steps=3000,
    optimizer_defaults=OptimizerDefaults(0.004, 0.05, 0.005, 0.001),
    student_options={"attack_steps": 2, "beta": 1.0},
    detector_options={"beta": 6.0},
    teacher="trees",
    distortion=Augmentation(jitter=0.8),
)
PRESETS = {
    "rows": _ROWS,
    "certified": dataclasses.replace(
        CERTIFIED, max_steps=4000, teacher=_ROWS.teacher, teacher_preset=_ROWS
    ),
}
