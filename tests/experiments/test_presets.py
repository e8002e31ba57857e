import re
from pathlib import Path

import keras
import numpy as np
import pytest

from tfrobust import methods
from tfrobust.commands.train import TrainOptions
from tfrobust.data import DataOptions, load_splits
from tfrobust.experiments.method import resolve_method
from tfrobust.experiments.training_config import resolve_training
from tfrobust.modalities.images import presets as image_presets
from tfrobust.modalities.images.presets import select_preset
from tfrobust.modalities.tables import presets as table_presets
from tfrobust.utils import hardware

PRESETS = image_presets.PRESETS | {
    "rows": table_presets.PRESETS["rows"],
    "mlp_rows": table_presets.PRESETS["mlp_student"],
    "certified_rows": table_presets.PRESETS["certified"],
}


def build_batch_norm_network(shape, first_layer):
    return keras.Sequential([keras.Input(shape), first_layer, keras.layers.BatchNormalization()])


@pytest.mark.parametrize(
    ("shape", "first_layer", "has_gpu", "expected"),
    [
        ((40, 1, 1), None, False, "small_images"),
        ((28, 28, 1), None, True, "convnet_student"),
        ((32, 32, 3), None, False, "convnet_student"),
        ((32, 32, 3), None, True, "deep_gpu"),
        ((32, 32, 3), keras.layers.Conv2D(4, 3), False, "deep_cpu"),
        ((8, 8, 1), keras.layers.Conv2D(4, 3), False, "images"),
        ((28, 28, 1), keras.layers.Flatten(), False, "images"),
    ],
)
def test_the_preset_follows_from_data_network_and_device(
    shape, first_layer, has_gpu, expected, monkeypatch
):
    monkeypatch.setattr(hardware, "has_gpu", lambda: has_gpu)
    network = first_layer and build_batch_norm_network(shape, first_layer)
    assert (
        select_preset(shape, network, methods.SelfTraining, has_encoder=False) is PRESETS[expected]
    )


def test_the_preset_follows_from_the_encoder_and_the_method():
    assert select_preset((64, 64, 3), None, methods.SelfTraining, True) is PRESETS["photographs"]
    assert select_preset((64, 64, 3), None, methods.Certified, True) is PRESETS["certified"]


@pytest.mark.parametrize(
    ("method_class", "name"),
    [(methods.SelfTraining, "rows"), (methods.Certified, "certified_rows")],
)
def test_a_users_network_for_rows_gets_the_long_preset(method_class, name, row_splits):
    network = build_batch_norm_network((4,), keras.layers.Dense(4))
    assert (
        row_splits.modality.select_preset(row_splits, TrainOptions(), method_class, network)
        is PRESETS[name]
    )


def test_more_labels_give_the_student_of_rows_more_steps():
    presets = [table_presets.select_preset(n, None, methods.SelfTraining) for n in (999, 1000)]
    assert [preset.max_steps for preset in presets] == [600, 1200]


@pytest.mark.parametrize(
    ("teacher", "expected"), [(None, True), ("runs/first", True), ("consistency", False)]
)
def test_a_reused_teacher_keeps_the_preset_of_photographs(teacher, expected):
    x = np.random.default_rng(0).integers(256, size=(20, 64, 64, 3), dtype=np.uint8)
    photographs = load_splits(DataOptions(data=(x, np.arange(20) % 2)))
    options = TrainOptions(teacher=teacher)
    preset = photographs.modality.select_preset(photographs, options, methods.SelfTraining, None)
    assert (preset.network == "photo") == expected


@pytest.fixture(scope="module")
def splits():
    x = np.random.default_rng(0).random((60_000, 2, 2, 1), np.float32)
    return load_splits(DataOptions(data=(x, np.arange(len(x)) % 2), labels=1000))


@pytest.fixture(scope="module")
def row_splits(splits):
    x = np.random.default_rng(0).random((60_000, 4), np.float32)
    return load_splits(DataOptions(data=(x, np.arange(len(x)) % 2), labels=1000))


EXPECTED_FLAGS = {
    "rows": "network=mlp steps=3000 teacher=trees beta=1.0 overshoot=1.1",
    "mlp_rows": "network=mlp steps=600 optimizer=muon learning_rate=0.016 overshoot=1.1",
    "images": "network=convnet learning_rate=0.002 labeled_batch=8 crop=0.0 beta=0.0",
    "convnet_student": "steps=1400 teacher_steps=1200 optimizer=muon attack_steps=2 overshoot=1.2",
    "small_images": "network=mlp beta=0.0",
    "photographs": "network=photo optimizer=muon attack_steps=1 crop=0.125",
    "certified": "network=certified teacher_steps=2800",
    "backbone": "network=backbone steps=720 weight_decay=0.05 overshoot=1.5",
    "certified_rows": "network=certified",
    "deep_cpu": "steps=4000 optimizer=sgd learning_rate=0.1 crop=0.125 beta=5.0 overshoot=1.0",
    "deep_gpu": "network=wrn-16-4-silu unlabeled_batch=240 averaging=0.999 weight_decay=0.0005",
}


def resolve_flags(splits, preset, is_built_in=True, **options):
    options = TrainOptions(flip=False, **options)
    flags = resolve_training(
        options, resolve_method(options), PRESETS[preset], splits, is_built_in
    ).flags
    return {f"{name}={value}" for name, value in flags.items()}


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_resolves_to_its_expected_flags(preset, splits, row_splits):
    splits = row_splits if preset.endswith("rows") else splits
    assert set(EXPECTED_FLAGS[preset].split()) <= resolve_flags(splits, preset)


@pytest.mark.parametrize(
    ("heading", "preset"),
    [
        ("Rows", "mlp_rows"),
        ("Other rows", "rows"),
        ("Convnet", "convnet_student"),
        ("Photo", "photographs"),
        ("Deep", "deep_cpu"),
        ("Other images", "images"),
        ("Certified", "certified"),
    ],
)
def test_each_preset_resolves_to_its_column_in_the_manual(heading, preset, splits, row_splits):
    page = (Path(__file__).parents[2] / "docs/methods.md").read_text("utf-8")
    table = re.search(r"^\| Setting \|.*?\n\n", page, re.M | re.S)[0].strip()
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    cells = {
        match[1]: row[header.index(heading)].split(";")[0].strip("`").replace(",", "")
        for row in rows
        if (match := re.search(r"`--(\w+)`", row[0]))
    }
    expected = {f"{name}={cell}" for name, cell in cells.items() if not cell.startswith("no")}
    options = {"method": "certified"} if preset == "certified" else {}
    actual = resolve_flags(row_splits if preset.endswith("rows") else splits, preset, **options)
    if PRESETS[preset].crop_example_limit < len(splits.inputs):
        expected.remove(f"crop={PRESETS[preset].crop}")  # These splits are too large for a shift.
    assert len(expected) >= 7
    assert expected <= {flag.removesuffix(".0") for flag in actual}


def test_a_baseline_keeps_its_own_defaults(splits):
    expected = resolve_flags(splits, "images", method="pgd")
    assert resolve_flags(splits, "convnet_student", method="pgd") == expected


def test_requested_options_a_short_schedule_and_a_users_network_change_the_defaults(
    splits, row_splits
):
    assert {"beta=2", "averaging=0"} <= resolve_flags(row_splits, "rows", beta=2, averaging=0)
    assert "beta=6.0" in resolve_flags(row_splits, "rows", attacked_class="1")
    assert {"learning_rate=0.005", "overshoot=1.0"} <= resolve_flags(splits, "images", steps=500)
    expected = {"learning_rate=0.016", "attack_steps=2"}
    assert expected <= resolve_flags(splits, "convnet_student", steps=500)
    assert {"learning_rate=0.001", "optimizer=adam"} <= resolve_flags(splits, "deep_cpu", False)
    assert {"labeled_batch=128", "steps=742"} <= resolve_flags(splits, "images", method="pgd")
