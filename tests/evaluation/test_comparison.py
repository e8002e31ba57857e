import numpy as np
import pandas as pd
import pytest
from scipy import stats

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
    ]
    assert (result["gained_inputs"], result["lost_inputs"]) == (["2", "3"], ["4"])
    assert columns["change"].tolist() == ["", "gained", "gained", "lost", ""]
    sentences = format_comparison(result)
    assert "NOT TRUSTED" in sentences[0]
    assert sentences[2].startswith("Robust accuracy: 75.0% against 50.0%, +25.0 points")


@pytest.mark.parametrize(
    ("label", "robust", "metric"), [("", 1, "stability"), ("a", None, "clean_accuracy")]
)
def test_only_measured_metrics_are_compared(label, robust, metric):
    table = create_table([label], "a", [robust])
    result, _ = comparison.compare_examples(table, table, "robust_accuracy", "old.keras", True)
    assert [(entry["metric"], entry["p_value"]) for entry in result["differences"]] == [(metric, 1)]
