import joblib
import keras
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

from tfrobust import InputError
from tfrobust.commands.evaluate import evaluate_file
from tfrobust.evaluation import comparison
from tfrobust.reporting.comparison import format_comparison


def create_table(labels, predictions, robust):
    columns = {"label": labels, "prediction": list(predictions), "robust": pd.array(robust, "Int8")}
    return pd.DataFrame({"input": np.arange(len(labels)) + 1, **columns})


def test_the_p_value_is_the_two_sided_binomial_tail():
    assert comparison.compute_p_value(9, 1) == pytest.approx(2 * (1 + 10) / 2**10)
    assert comparison.compute_p_value(0, 0) == 1


@pytest.mark.parametrize("rates", [(0.02, 0.0), (0.1, 0.1), (0.3, 0.05)])
def test_the_interval_covers_the_true_difference(rates):
    counts = np.array([(g, k, 40 - g - k) for g in range(41) for k in range(41 - g)])
    probabilities = stats.multinomial.pmf(counts, 40, [*rates, 1 - sum(rates)])
    low, high = np.transpose([comparison.compute_paired_interval(g, k, 40) for g, k, _ in counts])
    difference = rates[0] - rates[1]
    assert probabilities[(low <= difference) & (difference <= high)].sum() > 0.94
    assert probabilities @ (high - low) < 0.4


def test_differences_count_labeled_examples_and_the_rarest_class():
    labels = ["a", "a", "a", "b", ""]
    model = create_table(labels, "aaaba", [1, 1, 1, 0, 1])
    baseline = create_table(labels, "abaab", [1, 0, 0, 1, 0])
    result, columns = comparison.compare_examples(
        model, baseline, "balanced_robust_accuracy", "old.keras", False
    )
    keys = "metric", "class_name", "examples", "gained", "lost", "difference"
    assert [[entry[key] for key in keys] for entry in result["differences"]] == [
        ["clean_accuracy", None, 4, 2, 0, 0.5],
        ["robust_accuracy", None, 4, 2, 1, 0.25],
        ["robust_accuracy", "b", 1, 0, 1, -1.0],
        ["balanced_robust_accuracy", None, 4, 2, 1, pytest.approx((2 / 3 - 1) / 2)],
    ]
    assert (result["gained_inputs"], result["lost_inputs"]) == (["2", "3"], ["4"])
    assert columns["change"].tolist() == ["", "gained", "gained", "lost", ""]
    sentences = format_comparison(result)
    assert "NOT TRUSTED" in sentences[0]
    assert sentences[1].startswith("Balanced robust accuracy: 50.0% against 66.7%, -16.7 points")
    assert sentences[3].startswith("Robust accuracy: 75.0% against 50.0%, +25.0 points")


@pytest.mark.parametrize(
    ("label", "robust", "metric"), [("", 1, "stability"), ("a", None, "clean_accuracy")]
)
def test_only_measured_metrics_are_compared(label, robust, metric):
    table = create_table([label], "a", [robust])
    result, _ = comparison.compare_examples(table, table, "robust_accuracy", "old.keras", True)
    assert [(entry["metric"], entry["p_value"]) for entry in result["differences"]] == [(metric, 1)]


def test_copies_within_a_group_add_no_evidence():
    tables = [create_table(["a"] * 20, "a" * 20, np.arange(20) < count) for count in (12, 8)]
    copies = [table.assign(group=table.index).loc[table.index.repeat(30)] for table in tables]
    expected, grouped = (
        comparison.compare_examples(*pair, "robust_accuracy", "old.keras", True)[0]
        for pair in (tables, [table.reset_index(drop=True) for table in copies])
    )
    assert expected["differences"][1]["p_value"] == pytest.approx(2 / 2**4)
    for key in ("difference", "interval", "p_value"):
        assert grouped["differences"][1][key] == pytest.approx(expected["differences"][1][key])
    assert "count 20 groups" in format_comparison(grouped)[1]


def test_the_sampling_error_of_the_thresholds_is_no_significant_difference():
    rng, is_positive, p_values = np.random.default_rng(0), np.arange(900) < 600, []
    for _ in range(30):
        scores = rng.normal(size=(2, 900)) + 2 * is_positive
        is_detected = scores > np.sort(scores[:, ~is_positive])[:, [-4]]
        labels = np.where(is_positive, "a", "b")
        tables = [create_table(labels, np.where(d, "a", "b"), [None] * 900) for d in is_detected]
        result, _ = comparison.compare_examples(
            *tables, "robust_recall", "old", True, comparison.DetectorScores("a", 0.01, *scores)
        )
        p_values.append(result["differences"][-1]["p_value"])
    assert np.mean(np.array(p_values) < 0.05) <= 0.1


@pytest.fixture
def detector_rows(tmp_path, monkeypatch):
    """Writes two linear detectors that differ only in their bias, and rows for them."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    y = (np.arange(300) % 3 == 0).astype(int)
    rows = pd.DataFrame(rng.normal(size=(300, 2)) + 1.5 * y[:, None], columns=["a", "b"])
    rows.assign(y=y).to_csv("rows.csv", index=False)
    rows.assign(y=1).to_csv("positives.csv", index=False)
    for name, bias in [("old", -4.0), ("new", -0.5)]:
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
        model.set_weights([np.ones((2, 1)), np.array([bias])])
        model.save(f"{name}.keras")
    return rows.assign(y=y)


def evaluate_detector(model, **options):
    options = {"data": "rows.csv", "attacks": "fgsm", "radii": [], "attack_gammas": []} | options
    return evaluate_file(
        model=model,
        label_column="y",
        attacked_class="1",
        epsilon=0.1,
        epsilon_unit="raw",
        **options,
    )


def test_a_shifted_bias_is_no_difference_between_detectors(detector_rows):
    report = evaluate_detector("new.keras", baseline_model="old.keras", false_positive_rate=0.02)
    scores, is_positive = detector_rows.a + detector_rows.b, detector_rows.y == 1
    threshold = np.sort(scores[~is_positive])[-5]
    entries = {entry["metric"]: entry for entry in report.comparison["differences"]}
    assert [(e["gained"], e["lost"], e["p_value"]) for e in entries.values()] == [(0, 0, 1)] * 3
    for metric, margin in [("recall", 0), ("robust_recall", 0.2)]:
        expected = np.mean(scores[is_positive] - margin > threshold)
        assert entries[metric]["model"] == pytest.approx(expected)
    assert "rate of 2%, with thresholds set on the 200" in format_comparison(report.comparison)[1]
    assert not report.trusted
    assert "above --false_positive_rate=0.02" in report.warnings[0]


def test_a_requested_rate_gives_the_recall_of_an_estimator_at_that_rate(detector_rows):
    x, y = detector_rows[["a", "b"]], detector_rows.y
    tree = DecisionTreeClassifier(max_depth=3, random_state=0).fit(x, y)
    joblib.dump(tree, "tree.joblib")
    report = evaluate_detector(
        "tree.joblib", trust_model_code=True, false_positive_rate=0.3, attacks="quick"
    )
    scores = tree.predict_proba(x)[:, 1]
    recall = np.mean(scores[y == 1] > np.sort(scores[y == 0])[-61])
    assert recall > report.recall
    assert f"on these examples, recall is {recall:.1%} and robust" in report.warnings[-1]


def test_only_a_requested_rate_is_checked_and_recorded(detector_rows, tmp_path):
    report = evaluate_detector("new.keras", attacks="none", run_dir="run")
    assert "false_positive_rate" not in "".join(report.warnings)
    assert "false_positive_rate" not in (tmp_path / "run/flags.cfg").read_text("utf-8")
    with pytest.raises(InputError, match="and of another class"):
        evaluate_detector("new.keras", data="positives.csv", false_positive_rate=0.1)
