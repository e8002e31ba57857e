"""The students that `train` selects for images learn, with their presets' optimizers."""

from pathlib import Path

import pytest

import tfrobust


@pytest.mark.usefixtures("skip_extra_attacks")
@pytest.mark.parametrize(
    ("network", "expected_name", "min_accuracy"), [(None, "convnet", 0.85), ("photo", "photo", 0.5)]
)
def test_the_student_learns_a_robust_classifier(
    network, expected_name, min_accuracy, trained_network, tmp_path
):
    report = tfrobust.train(
        network=network,
        teacher=trained_network,
        steps=20,
        unlabeled_batch=28,
        compare=False,
        attacks="pgd-10",
        examples=60,
        radii=[],
        attack_gammas=[],
        run_dir=tmp_path,
    )
    flags = set(Path(tmp_path, "flags.cfg").read_text("utf-8").split())
    assert {f"--network={expected_name}", "--optimizer=muon", "--epsilon=0.1"} <= flags
    assert report.clean_accuracy > min_accuracy  # Guessing has 0.1.
    assert report.robust_accuracy > min_accuracy / 2
