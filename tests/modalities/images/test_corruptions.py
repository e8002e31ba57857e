import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tfrobust.modalities.images.corruptions import CORRUPTIONS, corrupt_images
from tfrobust.reporting.advice import list_advice
from tfrobust.reporting.text import format_headline


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_change_grows_with_its_severity_on_any_pixel_range(name, channel_count, digits):
    x = tf.image.resize(digits[0][:8], (24, 20)).numpy().repeat(channel_count, 3)
    changes = []
    for magnitudes in CORRUPTIONS[name][1]:
        changed = corrupt_images(x, name, magnitudes[0], (0, 1))
        scaled = corrupt_images(2 * x - 1, name, magnitudes[0], (-1, 1))
        assert np.abs(scaled - (2 * changed - 1)).mean() < 0.01
        changes.append(np.abs(changed - x).mean())
    assert 0 < changes[0] < changes[1] < changes[2]


def test_the_headline_names_a_mild_change_that_costs_more_than_the_attack(skip_checks):
    levels = np.resize(np.float32([0.3, 0.6]), 40)
    x = levels[:, None, None, None] + np.random.default_rng(0).uniform(0, 0.02, (40, 8, 8, 1))

    def classify(x):
        return 9 * (tf.reduce_mean(x, [1, 2]) - 0.5)

    threat, data = tfrobust.Linf(0.01), (x.astype("f"), levels > 0.5)
    report = tfrobust.evaluate(classify, data, threat, "fgsm", radii=())
    mild = {p["name"]: p["accuracy"] for p in report.corruptions if p["severity"] == 1}
    assert mild == dict.fromkeys(CORRUPTIONS, 1) | {"brightness": 0.5}
    assert "less than the attack does: brightness 50.0%" in format_headline(report)
    assert any(sentence.endswith("brightness.") for sentence in list_advice(report))
