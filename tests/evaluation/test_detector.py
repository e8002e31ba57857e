import types

import numpy as np
import pytest

from tfrobust.evaluation.detector import Detector, check_false_positive_rate
from tfrobust.evaluation.intervals import compute_interval

LABELS = (np.arange(200) < 40).astype(int)
NOISE = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        (NOISE + 2 * LABELS - 100, LABELS, None),
        (NOISE + 2 * LABELS - 2, LABELS, None),
        (NOISE + 100, np.ones(200, int), None),
        (NOISE - 100, np.full(200, -1), None),
        (NOISE + 2 * LABELS + 100, LABELS, "constant"),
        (np.full(200, -1.0), LABELS, "constant"),
        (NOISE, LABELS, "no better than chance"),
        (NOISE - 2 * LABELS, LABELS, "no better than chance"),
        (np.append(np.nan, NOISE[1:]), LABELS, "NaN"),
    ],
)
def test_the_scores_determine_whether_a_detector_is_degenerate(scores, labels, expected):
    runner = types.SimpleNamespace(
        predictions=np.where(np.isnan(scores), -1, scores > 0),
        clean_logits=np.outer(scores, [0, 1]),
    )
    messages = Detector(runner, labels, ["ok", "fraud"], 1).check_degenerate_scores()
    if expected is None:
        assert messages == []
    else:
        assert expected in messages[0]


@pytest.mark.parametrize(("error_count", "failure_count"), [(0, 0), (15, 0), (20, 1)])
def test_only_a_significant_excess_of_false_positives_fails(error_count, failure_count):
    report = types.SimpleNamespace(
        false_positive_rate=error_count / 1000,
        intervals={"false_positive_rate": compute_interval(error_count, 1000)},
    )
    assert sum(d.is_failure for d in check_false_positive_rate(report, 0.01)) == failure_count
