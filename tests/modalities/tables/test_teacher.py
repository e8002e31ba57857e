import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, metrics

from tfrobust import Linf, methods, networks
from tfrobust.data import Augmentation, DataOptions, load_splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.modalities.tables import ensemble
from tfrobust.modalities.tables.teacher import fit_tree_teacher
from tfrobust.training.stage import Stage
from tfrobust.training.teachers import TeacherContext


def fit_teacher(directory, steps=1, **options):
    """Returns the teacher's output, and the splits whose inputs it labeled."""
    splits, ball = load_splits(DataOptions(**options)), Linf(0.1, bounds=None)
    stage = Stage(
        name="teacher",
        network=networks.build("mlp", splits.inputs[:], len(splits.schema.classes)),
        method=methods.Consistency(ball, Augmentation(jitter=0.1)),
        steps=steps,
        learning_rate=0.002,
        pool=splits.pool,
        batch_sizes=(8, 24),
        augmentation=None,
        averaging=0.9,
    )
    initial_weights = stage.network.get_weights()
    context = TeacherContext(
        splits=splits,
        ball=ball,
        seed=0,
        encoder="",
        stage=stage,
        fit_stage=None,
    )
    output = fit_tree_teacher(context)
    for weight, expected in zip(stage.network.get_weights(), initial_weights, strict=True):
        np.testing.assert_array_equal(weight, expected)
    return output, splits


def test_a_rare_class_is_found_among_heavy_tails_categories_and_gaps(tmp_path):
    rng = np.random.default_rng(0)
    amount, kind = np.exp(4 * rng.normal(size=2000)), rng.choice(list("abc"), 2000)
    age = np.where(rng.random(2000) < 0.2, np.nan, rng.standard_cauchy(2000))
    frame = pd.DataFrame({"amount": amount, "kind": kind, "age": age})
    frame["label"] = (amount < 0.005) & (kind == "a")
    output, splits = fit_teacher(tmp_path, data=frame, label_column="label", labels=300)
    x = splits.inputs[:]
    expected = (x[:, 0] < 0.005) & (x[:, 1] == 1)
    assert expected.mean() < 0.04
    assert metrics.f1_score(expected, output.logits.argmax(1)) > 0.7
    np.testing.assert_array_equal(output.logits[: len(splits.labeled)].argmax(1), splits.labeled.y)


def test_the_consistency_teacher_joins_where_the_classes_form_clusters(tmp_path):
    x, y = datasets.make_moons(600, noise=0.05, random_state=0)
    x = x.astype(np.float32)
    output, splits = fit_teacher(tmp_path, 500, data=(x, y), labels=20)
    labels = {row.tobytes(): label for row, label in zip(x, y, strict=True)}
    expected = [labels[row.tobytes()] for row in splits.inputs[:]]
    assert "consistency training" in output.notes[0]
    assert np.mean(output.logits.argmax(1) == expected) > 0.9


def test_the_peak_memory_is_near_the_size_of_the_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(ensemble, "_CHUNK_VALUE_COUNT", 2**15)
    monkeypatch.setattr(ensemble, "_GRAPH_ROW_COUNT", 100)
    y = np.arange(15_000) % 100
    x = np.float32(np.random.default_rng(0).normal(size=(len(y), 2)) + y[:, None])
    tracemalloc.start()
    try:
        output, _ = fit_teacher(tmp_path, data=(x, y), labels=100, validation=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 6 * output.logits.nbytes
    assert output.logits.any(1).all()


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 1, 1, 2]])
def test_a_class_may_have_a_single_label(labels):
    x = IndexedArray([np.float32(labels)[:, None]])
    model = ensemble.TableEnsemble(x, np.array(labels), x, 3, 0)
    probabilities = model.predict_probabilities(x[:])
    assert model.fit_calibration().compute_logits(probabilities).argmax(1).tolist() == labels


def test_calibration_prefers_the_accurate_member_and_matches_its_error_rate():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    predictions = [labels ^ (rng.random(2000) < error_rate) for error_rate in (0.1, 0.5)]
    probabilities = 0.3 + 0.4 * np.eye(2)[np.array(predictions)]
    calibration = ensemble.Calibration.fit(probabilities, labels)
    logits = calibration.compute_logits(probabilities)
    assert calibration.weights[0] > 0.75
    assert np.mean(1 / (1 + np.exp(np.ptp(logits, 1)))) == pytest.approx(0.1, abs=0.03)
