import tracemalloc
import types

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, metrics

from tfrobust.data import DataOptions, load_splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.modalities.tables import ensemble
from tfrobust.modalities.tables.teacher import fit_tree_teacher
from tfrobust.training.teachers import TeacherContext


def fit_teacher(**options):
    """Returns the teacher's output, and the splits whose inputs it labeled, with none synthetic."""
    splits, unused = (
        load_splits(DataOptions(**options)),
        dict.fromkeys(["ball", "encoder", "fit_stage"]),
    )
    stage = types.SimpleNamespace(steps=0, batch_sizes=(1, 127))
    return fit_tree_teacher(TeacherContext(splits=splits, stage=stage, seed=0, **unused)), splits


def test_a_rare_class_is_found_among_heavy_tails_categories_and_gaps():
    rng = np.random.default_rng(0)
    amount, kind = np.exp(4 * rng.normal(size=2000)), rng.choice(list("abc"), 2000)
    age = np.where(rng.random(2000) < 0.2, np.nan, rng.standard_cauchy(2000))
    frame = pd.DataFrame({"amount": amount, "kind": kind, "age": age})
    frame["label"] = (amount < 0.005) & (kind == "a")
    output, splits = fit_teacher(data=frame, label_column="label", labels=300)
    x = splits.inputs[:]
    expected = (x[:, 0] < 0.005) & (x[:, 1] == 1)
    assert expected.mean() < 0.04
    assert metrics.f1_score(expected, output.logits.argmax(1)) > 0.7
    np.testing.assert_array_equal(output.logits[: len(splits.labeled)].argmax(1), splits.labeled.y)


def test_labels_spread_where_the_classes_form_clusters():
    x, y = datasets.make_moons(600, noise=0.05, random_state=0)
    x = x.astype(np.float32)
    output, splits = fit_teacher(data=(x, y), labels=20)
    labels = {row.tobytes(): label for row, label in zip(x, y, strict=True)}
    expected = [labels[row.tobytes()] for row in splits.inputs[:]]
    assert np.mean(output.logits.argmax(1) == expected) > 0.9


def test_the_peak_memory_is_near_the_size_of_the_logits(monkeypatch):
    monkeypatch.setattr(ensemble, "_CHUNK_VALUE_COUNT", 2**15)
    monkeypatch.setattr(ensemble, "_GRAPH_ROW_COUNT", 100)
    y = np.arange(15_000) % 100
    x = np.float32(np.random.default_rng(0).normal(size=(len(y), 2)) + y[:, None])
    tracemalloc.start()
    try:
        output, _ = fit_teacher(data=(x, y), labels=100, validation=0)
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
    assert model.combination.compute_logits(probabilities).argmax(1).tolist() == labels


def test_calibration_prefers_the_accurate_member_and_matches_its_error_rate():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    predictions = [labels ^ (rng.random(2000) < error_rate) for error_rate in (0.1, 0.5)]
    probabilities = 0.3 + 0.4 * np.eye(2)[np.array(predictions)]
    calibration = ensemble.Combination.fit(probabilities, labels)
    logits = calibration.compute_logits(probabilities)
    assert calibration.weights[0] > 0.75
    assert np.mean(1 / (1 + np.exp(np.ptp(logits, 1)))) == pytest.approx(0.1, abs=0.03)
