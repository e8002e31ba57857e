import os
import subprocess
import sys

import numpy as np
import pytest

import tfrobust
from tfrobust import L2, InputError, Linf
from tfrobust.reporting.text import format_headline

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 0.8, (40, 6, 6, 1)).astype("f")
WEIGHTS = RNG.normal(size=36).astype("f")
LABELS = ((X.reshape(40, -1) - 0.5) @ WEIGHTS > 0).astype(int)


def compute_margins(x):
    return (x.reshape(len(x), -1) - 0.5) @ WEIGHTS


OUTPUTS = {
    "scores": lambda x: np.stack([-compute_margins(x), compute_margins(x)], 1),
    "indices": lambda x: (compute_margins(x) > 0).astype(int),
    "names": lambda x: np.where(compute_margins(x) > 0, "1", "0").tolist(),
}


@pytest.mark.parametrize(
    ("kind", "threat", "x"),
    [
        ("scores", Linf(0.03), X),
        ("indices", Linf(0.03), X),
        ("indices", L2(0.15), X),
        ("names", Linf(0.03), X.reshape(40, -1)),
    ],
)
def test_a_function_gets_nearly_its_exact_figure_within_the_budget(kind, threat, x):
    batch_sizes = []

    def classify(x):
        assert isinstance(x, np.ndarray)
        batch_sizes.append(len(x))
        return OUTPUTS[kind](x)

    report = tfrobust.evaluate(classify, (x, LABELS), threat, query_budget=3000)
    dual_norm = np.linalg.norm(WEIGHTS, 1 if threat.norm == "linf" else 2)
    expected = np.mean(np.abs(compute_margins(X)) > threat.epsilon * dual_norm)
    assert 0.2 < expected <= report.robust_accuracy <= expected + 0.051
    assert report.queries == pytest.approx(sum(batch_sizes), abs=20)
    assert sum(batch_sizes) <= 3000 * (len(x) * report.robust_accuracy + 16)
    assert len(batch_sizes) <= 3000  # One call takes a query of each example.
    assert "a budget of 3,000 queries" in format_headline(report)
    assert (report.auc is None) == (kind != "scores")


def test_no_example_exceeds_the_budget_and_a_falling_figure_is_not_trusted():
    report = tfrobust.evaluate(OUTPUTS["indices"], (X, LABELS), Linf(0.002), query_budget=60)
    assert report.queries <= 60 * len(X)
    assert "too few" in report.warnings[0]
    report = tfrobust.evaluate(OUTPUTS["indices"], (X, LABELS), Linf(0.05), query_budget=150)
    assert not report.trusted
    assert "still falling" in report.warnings[0]


def test_bad_outputs_and_budgets_are_refused():
    with pytest.raises(InputError, match="one row of class scores"):
        tfrobust.evaluate(lambda x: x, (X, LABELS), Linf(0.03))
    with pytest.raises(InputError, match="at least 50"):
        tfrobust.evaluate(OUTPUTS["scores"], (X, LABELS), Linf(0.03), query_budget=5)


@pytest.mark.parametrize(
    ("transform", "advice"), [(lambda x: x / 2 + 0.5, "--input_mean=0.5"), (lambda x: x, None)]
)
def test_wrong_preprocessing_fails_a_check_that_names_the_flag(transform, advice):
    labels = (X.mean((1, 2, 3)) > 0.5).astype(int)
    report = tfrobust.evaluate(
        lambda x: 0.5 * np.stack([0.5 + 0 * x[:, 0, 0, 0], transform(x).mean((1, 2, 3))], 1) - 9,
        (X, labels),
        Linf(0.001),
        query_budget=50,
    )
    messages = [warning for warning in report.warnings if "preprocessing" in warning]
    assert [advice in message for message in messages] == ([True] if advice else [])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_function_that_calls_tensorflow_does_not_deadlock_on_one_core():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import tfrobust, numpy as np, tensorflow as tf
network = tf.function(lambda x: tf.concat([tf.sin(x), tf.cos(x)], 1))
x = np.float32([[0.1], [0.9]])
report = tfrobust.evaluate(lambda x: network(x).numpy(), (x, [1, 0]), tfrobust.Linf(0.01), "none")
assert report.clean_accuracy == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_function_of_arrays_and_tensors_alike_keeps_its_gradients():
    report = tfrobust.evaluate(lambda x: x - 0.5, np.float32([[0.55]]), Linf(0.1), "fgsm")
    assert (report.queries, report.stability) == (None, 0)
