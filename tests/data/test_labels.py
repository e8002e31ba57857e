import numpy as np
import pytest

from tfrobust import InputError
from tfrobust.data.labels import LabelEncoder, has_rare_class, oversample_rare_classes


@pytest.mark.parametrize(
    "labels",
    [
        [10, 2, -1],
        [[10.0], [2.0], [np.nan]],
        np.array(["10", "2 ", ""]),
        np.array([b"10", b"2", None], object),
        np.eye(11)[[10, 2, 0]] * [[1], [1], [0]],
    ],
)
def test_encoder_accepts_every_label_form(labels):
    encoder = LabelEncoder.fit(labels)
    assert encoder.classes == ["2", "10"]
    assert encoder.encode(labels).tolist() == [1, 0, -1]
    assert encoder.decode([1, 0, -1]).tolist() == ["10", "2", ""]


def test_minus_one_is_a_class_if_the_encoder_has_it():
    assert LabelEncoder(["-1", "1"]).encode([1, -1]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([3], "lacks the class '3'"), ([0.05], "got 0.05"), ([np.inf], "got inf")],
)
def test_encode_rejects_invalid_labels(labels, message):
    with pytest.raises(InputError, match=message):
        LabelEncoder.for_indices(3).encode(labels)


def test_for_model_infers_classes_or_names_the_flag():
    assert LabelEncoder.for_model([2], 3).classes == ["0", "1", "2"]
    assert LabelEncoder.for_model([1, 3], 3).classes == ["1", "2", "3"]
    with pytest.raises(InputError, match="--classes"):
        LabelEncoder.for_model(["a", "b"], 3)


def test_class_count_limit():
    with pytest.raises(InputError, match="limit is 10,000"):
        LabelEncoder.fit(np.arange(10_001))


@pytest.mark.parametrize(
    ("counts", "expected"), [((97, 3), True), ((15, 2), True), ((15, 3), False), ((14, 1), False)]
)
def test_has_rare_class(counts, expected):
    assert has_rare_class(np.repeat([0, 4, -1], [*counts, 1])) is expected


def test_oversampling_balances_only_rare_classes():
    indices = np.repeat([0, 1], [97, 3])
    assert np.bincount(indices[oversample_rare_classes(indices)]).tolist() == [97, 96]
    assert oversample_rare_classes([0, 1, 1]).tolist() == [0, 1, 2]
