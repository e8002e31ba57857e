"""Calibrated probabilities, the outlier flag and the plain baseline, from `train` to an export."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics

import tfrobust
from tfrobust.export import saved_model_format
from tfrobust.networks.outliers import OutlierDetector

CURVES = {"radii": [], "attack_gammas": []}


def sample_rows(count, seed):
    """Returns rows with a rare class, and the true probability of that class."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.uniform(18, 90, count), "outlier": rng.normal(size=count)})
    frame["city"] = rng.choice(["Oslo", "Rome"], count)
    probabilities = special.expit(1.5 * frame.outlier + (frame.city == "Oslo") - 3.5)
    frame["income"] = np.where(rng.random(count) < 0.2, np.nan, rng.normal(size=count))
    return frame.assign(
        label=np.where(rng.random(count) < probabilities, "yes", "no")
    ), probabilities


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, test = tmp_path_factory.mktemp("run"), sample_rows(1500, 1)[0]
    options = {"labels": 800, "epsilon": 0.1, "steps": 200, "attacks": "pgd-5", **CURVES}
    report = tfrobust.train(data=sample_rows(5000, 0)[0], test=test, run_dir=directory, **options)
    return directory, report, tfrobust.predict(directory / "model.keras", test)


def test_probabilities_undo_the_balancing_and_leave_the_decisions(run):
    _, report, predictions = run
    test, expected = sample_rows(1500, 1)
    assert np.abs(predictions.probability_yes - expected).mean() < 0.035
    assert np.abs(predictions.score_yes - expected).mean() > 0.12
    is_yes, labels = predictions.prediction == "yes", test.label == "yes"
    assert is_yes.equals(predictions.score_yes > 0.5)
    assert predictions.confidence.equals(
        predictions.probability_yes.where(is_yes, predictions.probability_no)
    )
    assert report.calibration_error < 0.03
    assert report.auc == pytest.approx(
        metrics.roc_auc_score(labels, predictions.score_yes), abs=1e-3
    )
    assert report.brier_score == pytest.approx(
        metrics.brier_score_loss(labels, predictions.probability_yes), abs=1e-3
    )
    np.testing.assert_allclose(
        report.confusion_matrix, metrics.confusion_matrix(labels, is_yes), atol=2
    )
    assert report.classes[1]["precision"] == pytest.approx(labels[is_yes].mean(), abs=0.01)
    point = next(point for point in report.thresholds if point["probability"] == 0.2)
    assert point["recall"] == pytest.approx(
        (predictions.probability_yes[labels] >= 0.2).mean(), abs=0.02
    )


def test_the_student_ranks_as_well_as_the_plain_model_which_is_attacked(run):
    directory, report, _ = run
    plain = report.plain_baseline
    assert plain["name"] == "logistic regression"
    assert report.auc > plain["auc"] - 0.015 > 0.8
    assert plain["balanced_robust_accuracy"] < plain["balanced_clean_accuracy"]
    page = (directory / "report.html").read_text("utf-8")
    headings = "Can I trust it?", "How good is it?", "Where does it fail?", "What should I do next?"
    positions = [page.index(heading) for heading in headings]
    assert positions == sorted(positions)
    assert "Label more training examples" in page or not report.trusted


@pytest.mark.parametrize("name", ["model.onnx", "saved_model"])
def test_an_export_gives_the_flags_and_probabilities_of_predict(run, name, tmp_path):
    directory, _, predictions = run
    assert 0.003 < predictions.outlier.mean() < 0.05
    rows = sample_rows(300, 2)[0].drop(columns="label")
    rows.loc[:2, "age"] = -5000, np.nan, 200
    expected = tfrobust.predict(directory / "model.keras", rows)
    assert expected.outlier[:3].all()

    tfrobust.export_model(directory / "model.keras", tmp_path / name)
    inputs = {k: v.to_numpy(object if k == "city" else "f", copy=True) for k, v in rows.items()}
    inputs["age"][0] = np.inf
    names = ["probabilities", "calibrated_probabilities", "outlier_"]
    if name == "saved_model":
        outputs = list(map(saved_model_format.compute_outputs(tmp_path / name, inputs).get, names))
    else:
        session = onnxruntime.InferenceSession(tmp_path / name)
        assert [output.name for output in session.get_outputs()] == names
        outputs = session.run(None, inputs)
    np.testing.assert_allclose(outputs[1][1:], expected.filter(like="probability_")[1:], atol=1e-5)
    assert outputs[2].tolist() == expected.outlier.tolist()


def test_an_export_is_compared_with_its_source(run, tmp_path, skip_checks):
    source, export = run[0] / "model.keras", tmp_path / "model.onnx"
    tfrobust.export_model(source, export)
    options = {"data": sample_rows(200, 3)[0], "attacks": "pgd-5", "run_dir": tmp_path / "run"}
    report = tfrobust.runs.evaluate_file(model=export, baseline_model=source, **options, **CURVES)
    assert report.queries is None
    assert report.robust_accuracy < report.clean_accuracy
    assert {(entry["gained"], entry["lost"]) for entry in report.comparison["differences"]} == {
        (0, 0)
    }


def test_the_detector_keeps_its_rate_and_stores_no_example():
    rng = np.random.default_rng(0)
    training, held_out, new = (rng.normal(size=(n, 5)).astype("f") for n in (600, 2000, 5000))
    training[0] = 30
    detector = OutlierDetector.from_arrays(OutlierDetector.fit([training], [held_out]).to_arrays())
    assert np.mean(detector.find_outliers([new])) == pytest.approx(0.02, abs=0.008)
    assert detector.find_outliers([np.float32([training[0], [np.nan] * 5])]).numpy().all()
