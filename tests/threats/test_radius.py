"""A radius that is negligible for the range of the inputs."""

import numpy as np
import pytest

from tfrobust import L2, InputError, Linf

RNG = np.random.default_rng(0)
IMAGES = np.float32(np.clip(RNG.uniform(-0.5, 1.5, (32, 12, 12, 1)), 0, 1))
FLAT_IMAGES = IMAGES.reshape(32, -1)
ROWS = np.float32(RNG.lognormal(0, 2, (500, 3)) * [1, 1e3, 1e6])


@pytest.mark.parametrize(
    ("threat", "x", "likely_epsilon"),
    [
        (Linf(8 / 255, bounds=(-124, 131.5)), 255 * IMAGES - 124, 8),
        (Linf(8 / 255, bounds=(0, 255)), np.zeros((1, 8, 8, 1), np.uint8), 8),
        (Linf(0.3, bounds=(0, 255)), 255 * IMAGES, 76),
        (Linf(8 / 255, bounds=(-1000, 1000)), 255 * IMAGES, 8),
        (Linf(8 / 255, bounds=(0, np.inf)), 255 * IMAGES, 8),
        (Linf(8 / 255, bounds=None), 255 * IMAGES, 8),
        (Linf(8 / 255, bounds=([-1.0], [256.0])), 255 * IMAGES, 8.1),
        (Linf(8 / 255, bounds=None), 255 * FLAT_IMAGES, 8),
        (Linf(8 / 255, bounds=None, scale=np.arange(144) % 2), 255 * FLAT_IMAGES, 8),
        (Linf(0.1, bounds=(0, 100)), 100 * IMAGES, 10),
        (Linf(8, bounds=(0, 65535)), 65535 * IMAGES, 2100),
        (Linf(8 / 255 / 255), IMAGES, 0.031),
        (Linf(1e-9), IMAGES, 0.031),
        (L2(1.5, bounds=(0, 255)), 255 * IMAGES, 380),
        (L2(0.5, bounds=None), 255 * IMAGES - 124, 130),
    ],
)
def test_a_negligible_radius_is_refused_with_the_likely_value(threat, x, likely_epsilon):
    with pytest.raises(InputError, match=f"negligible.*--epsilon={likely_epsilon} "):
        threat.validate_inputs(x)


@pytest.mark.parametrize(
    ("threat", "x"),
    [
        (Linf(0.0, bounds=(0, 255)), 255 * IMAGES),
        (Linf(0.5 / 255), IMAGES),
        (Linf(0.001), IMAGES),
        (L2(0.01), IMAGES),
        (Linf(1 / 255, bounds=(-1, 1)), 2 * IMAGES - 1),
        (Linf(1 / 255, bounds=None), (IMAGES - 0.45) / 0.22),
        (Linf(1 / 255, bounds=(-1000, 1000)), IMAGES),
        (Linf(0.5, bounds=(-124, 131.5)), 255 * IMAGES - 124),
        (Linf(4, bounds=(0, 4095)), 4095 * IMAGES),
        (Linf(8 / 255, bounds=(0, 255), scale=255), 255 * IMAGES),
        (L2(5, bounds=(0, 255)), 255 * IMAGES),
        (Linf(0.001, bounds=None, scale=ROWS.std(0)), ROWS),
        (Linf(1, bounds=None, scale=[0, 0, 1]), ROWS),
        (Linf(1, bounds=None), ROWS),
        (Linf(0.1, bounds=None), ROWS[:1]),
    ],
)
def test_a_small_radius_in_the_right_unit_is_accepted(threat, x):
    assert threat.validate_inputs(x) is None
