import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError
from tfrobust.data import mix, streams

X = np.arange(10, dtype=np.float32)[:, None]
Y = np.arange(10) % 2


def read_rows(batches, step_count):
    return [
        [*batch["x"][:, 0], *batch["unlabeled"][:, 0]]
        for batch in batches.take(step_count).as_numpy_iterator()
    ]


def test_streams_visit_each_example_once_per_epoch_and_resume_at_any_step():
    batches = mix((X, Y), X[:7], (4, 3), seed=5)
    rows = read_rows(batches, 5)
    assert sorted(value for row in rows for value in row[:4]) == sorted([*range(10)] * 2)
    assert read_rows(mix((X, Y), X[:7], (4, 3), seed=5, start=3), 2) == rows[3:]
    assert read_rows(streams.skip_batches(batches, 3), 2) == rows[3:]


def test_teacher_logits_follow_their_examples():
    batches = mix((X, Y), X, (2, 6), teacher_logits=X * [1, -1])
    batch = next(streams.skip_batches(batches, 1).as_numpy_iterator())
    np.testing.assert_array_equal(batch["teacher_logits"], batch["unlabeled"] * [1, -1])
    with pytest.raises(InputError, match="3 rows; expected 10"):
        mix((X, Y), X, teacher_logits=X[:3])


def test_mix_keeps_the_encoder_of_class_names():
    assert streams.get_label_encoder(mix((X, np.array(["b", "a"])[Y]))).classes == ["a", "b"]
    assert streams.get_label_encoder(mix((X, Y))) is None


def test_fractional_dataset_labels_are_rejected():
    with pytest.raises(InputError, match=r"got 0\.05"):
        mix(tf.data.Dataset.from_tensor_slices((X, 0.05 + 0.9 * Y)))
    late_fraction = np.append(np.zeros(2000), 0.5)
    batches = mix(
        tf.data.Dataset.from_tensor_slices((late_fraction[:, None], late_fraction)), None, (2001, 0)
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be integers"):
        next(iter(batches))
