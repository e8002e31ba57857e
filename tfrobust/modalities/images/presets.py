"""The default training settings for images, and the rule that selects among them."""

import dataclasses

import keras

from tfrobust import methods
from tfrobust.data import Augmentation
from tfrobust.training.presets import OptimizerDefaults, Preset
from tfrobust.utils import hardware
from tfrobust.utils.layer_utils import get_batch_norm_layers, get_leaf_layers

_MIN_PHOTOGRAPH_SIDE = 24

_IMAGES = Preset(
    network="convnet",
    crop=0.04,
    crop_example_limit=20_000,
    student_options={"beta": 0.0},
    distortion=Augmentation(warp=0.6, cutout=0.4, tone=0.6),
)
_CONVNET_STUDENT = dataclasses.replace(
    _IMAGES,
    max_steps=1400,
    short_schedule_steps=800,
    optimizer="muon",
    optimizer_defaults=OptimizerDefaults(0.008, 0.05, 0.016, 0.001, teacher_rate_ratio=0.5),
    ramp=0.03,
    student_options={"attack_steps": 2, "beta": 0.0, "overshoot": 1.2},
    teacher_step_ratio=6 / 7,
    teacher_schedule="trapezoid",
    teacher_threshold=0.8,
    baseline_preset=_IMAGES,
)
_PHOTOGRAPHS = Preset(
    network="photo",
    batch_size=64,
    max_steps=2200,
    optimizer="muon",
    optimizer_defaults=OptimizerDefaults(0.006, 0.3, 0.006, 0.001),
    averaging=0.99,
    crop=0.125,
    augmentation=Augmentation(warp=0.6, tone=0.2),
    student_options={"attack_steps": 1, "step_size": 1.25, "beta": 0.0, "overshoot": 1.5},
    teacher_preset=_IMAGES,
)
_DEEP = Preset(
    network="wrn-16-4-silu",
    optimizer="sgd",
    crop=0.125,
    student_options={"beta": 5.0, "overshoot": 1.0},
    starts_from_teacher=True,
    teacher_labeled_fraction=1 / 8,
    distortion=Augmentation(warp=0.6, cutout=0.5, tone=0.8, filters=0.15),
)

PRESETS = {
    "images": _IMAGES,
    "convnet_student": _CONVNET_STUDENT,
    "small_images": dataclasses.replace(_IMAGES, network="mlp"),
    "photographs": _PHOTOGRAPHS,
    "backbone": dataclasses.replace(
        _PHOTOGRAPHS,
        network="backbone",
        max_steps=720,
        short_schedule_steps=400,
        optimizer_defaults=OptimizerDefaults(0.006, 0.05, 0.006, 0.001),
    ),
    "deep_cpu": _DEEP,
    "deep_gpu": dataclasses.replace(
        _DEEP, batch_size=256, max_steps=19_000, averaging=0.999, teacher_step_ratio=32 / 19
    ),
    "certified": Preset(
        network="certified",
        batch_size=64,
        max_steps=14_000,
        optimizer="muon",
        optimizer_defaults=OptimizerDefaults(0.006, 0.05, 0.02, 0.001),
        ramp=0.25,
        student_options={},
        teacher_preset=dataclasses.replace(_CONVNET_STUDENT, teacher_step_ratio=2),
    ),
}


def _is_deep(network: keras.Model) -> bool:
    has_convolution = any(isinstance(x, keras.layers.Conv2D) for x in get_leaf_layers(network))
    return has_convolution and bool(get_batch_norm_layers(network))


def select_preset(
    input_shape: tuple[int, ...],
    network: keras.Model | None,
    method_class: type[methods.Method],
    has_encoder: bool,
) -> Preset:
    """`network` is None unless the user chose one. `has_encoder`: a pretrained teacher applies."""
    if issubclass(method_class, methods.Certified):
        return PRESETS["certified"]
    if (side := min(input_shape[:2])) < 5:
        return PRESETS["small_images"]
    if network.name == "photo" if network else has_encoder and not hardware.has_gpu():
        return PRESETS["photographs"]
    is_deep = _is_deep(network) if network else input_shape[2] == 3 and hardware.has_gpu()
    if is_deep and side >= _MIN_PHOTOGRAPH_SIDE:
        return PRESETS["deep_gpu" if hardware.has_gpu() else "deep_cpu"]
    return PRESETS["convnet_student" if network is None or network.name == "convnet" else "images"]
