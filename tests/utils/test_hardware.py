import types

import numpy as np
import pytest
import tensorflow as tf

from tfrobust.utils import hardware


def test_batches_have_few_sizes_and_little_padding():
    sizes = {count: hardware.round_up_batch_size(count) for count in range(129)}
    assert all(max(n, 2) <= size <= 1.25 * n + 2 for n, size in sizes.items())
    assert len(set(sizes.values())) == 24


def test_padded_indices_include_every_masked_index():
    for fraction in (0, 0.1, 0.3, 0.6):
        mask = np.random.default_rng(0).random(64) < fraction
        indices = hardware.get_padded_indices(tf.constant(mask)).numpy()
        assert (mask[indices].sum(), len(indices)) == (
            mask.sum(),
            hardware.round_up_batch_size(mask.sum()),
        )


def test_disable_tf32_restores_the_setting_after_an_error():
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    with pytest.raises(KeyError, match="False"), hardware.disable_tf32():
        raise KeyError(is_enabled())
    assert is_enabled()


def test_describe_device_names_the_cores_or_the_gpus(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    assert hardware.describe_device() == "2 CPU cores"
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda _: {"device_name": "X"}
    )
    assert hardware.describe_device(types.SimpleNamespace(num_replicas_in_sync=4)) == "4 × X"
