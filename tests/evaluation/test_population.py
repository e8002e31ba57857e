"""Intervals that count groups, the estimate from the pool, and training examples in Python."""

import keras
import numpy as np
import pytest
from scipy import stats

import tfrobust
from tfrobust.data import DataOptions, load_splits
from tfrobust.evaluation import intervals, population
from tfrobust.reporting.text import format_context, format_headline, render_text
from tfrobust.runs.model_file import StoredModel, save_model

THREAT = tfrobust.Linf(0.4, bounds=None)
OPTIONS = {"radii": (), "gammas": (), "edit_threat": False, "progress": False}


@pytest.fixture(scope="module")
def model():
    """Predicts class 1 where the first of three features is positive."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.set_weights([np.float32([[-1, 1], [0, 0], [0, 0]]), np.zeros(2)])
    return model


def sample_rows(row_count, seed=0, positive_rate=0.5):
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < positive_rate).astype(int)
    return (rng.normal(size=(row_count, 3)) + np.outer(3 * y - 1.5, [1, 0, 0])).astype("f"), y


def evaluate_with_pool(model, pool):
    x, y = sample_rows(40)
    data = np.concatenate([x, pool]), np.append(y, np.full(len(pool), -1))
    return tfrobust.evaluate(model, data, THREAT, **OPTIONS)


def test_the_product_interval_covers_the_product():
    rng, rates = np.random.default_rng(0), np.array([0.8, 0.9])
    draws = rng.binomial([500, 20], rates, (60, 2))
    limits = np.array([intervals.compute_product_interval(d, np.array([500, 20])) for d in draws])
    assert np.mean((limits[:, 0] < 0.72) & (limits[:, 1] > 0.72)) >= 0.95
    certain = intervals.compute_product_interval(np.array([1e9, 7]), np.array([1e9, 20]))
    np.testing.assert_allclose(certain, intervals.compute_interval(7, 20), atol=0.003)


def test_unlabeled_examples_narrow_the_interval_and_lead_the_report(model, tmp_path):
    report = evaluate_with_pool(model, sample_rows(500, 1)[0])
    estimate = report.pool_estimate
    assert estimate["unlabeled_examples"] == 500
    assert estimate["interval"][0] < stats.norm.cdf(1.1) < estimate["interval"][1]
    assert np.ptp(estimate["interval"]) < 0.75 * np.ptp(report.intervals["robust_accuracy"])
    headline = format_headline(report)
    assert headline.startswith(f"Robust accuracy is {estimate['robust_accuracy']:.1%}")
    assert f"{report.robust_accuracy:.1%} of 40 examples" in headline
    report.save(tmp_path / "report.json")
    assert tfrobust.Report.load(tmp_path / "report.json").pool_estimate == estimate


@pytest.mark.parametrize(
    ("pool", "difference"),
    [
        (sample_rows(500, 1, positive_rate=0.05)[0], "predicted classes"),
        (sample_rows(500, 1)[0] * np.float32([3, 1, 1]), "margins"),
        (sample_rows(500, 1)[0] + np.float32([0, 2, 0]), "inputs"),
    ],
)
def test_a_pool_from_another_population_gives_no_estimate(pool, difference, model):
    report = evaluate_with_pool(model, pool)
    assert report.pool_estimate is None
    assert report.trusted
    assert f"in their {difference}" in " ".join(report.warnings)


def test_intervals_count_groups(model):
    x, y = sample_rows(30)
    groups = np.repeat(np.arange(30), 8)
    report = tfrobust.evaluate(model, (x[groups], y[groups]), THREAT, groups=groups, **OPTIONS)
    expected = tfrobust.evaluate(model, (x, y), THREAT, **OPTIONS)
    assert (report.examples, report.group_count) == (240, 30)
    for metric, interval in expected.intervals.items():
        np.testing.assert_allclose(report.intervals[metric], interval, atol=0.035)
    assert "240 examples in 30 groups" in format_headline(report)
    with pytest.raises(tfrobust.InputError, match="one value for each of the 30"):
        tfrobust.evaluate(model, (x, y), THREAT, groups=groups)


def test_a_balanced_headline_has_a_balanced_bound(model):
    x, y = sample_rows(400, positive_rate=0.1)
    x[y == 1, 0] -= 1
    report = tfrobust.evaluate(model, (x, y), THREAT, **OPTIONS)
    assert report.balanced_verified_accuracy == report.balanced_robust_accuracy
    assert report.balanced_verified_accuracy < report.verified_accuracy - 0.05
    assert f"prove {report.balanced_verified_accuracy:.1%}" in format_context(report)
    assert "test, balanced" in render_text(report)


def test_a_loaded_model_recognizes_its_training_examples(model, tmp_path):
    x, y = sample_rows(200)
    splits = load_splits(DataOptions(data=(x[:100], y[:100]), test=(x[100:], y[100:])))
    save_model(tmp_path / "m.keras", StoredModel(model, splits.schema, {}, splits.training_index))
    loaded, y[:100] = tfrobust.networks.load(tmp_path / "m.keras"), x[:100, 0] > 0
    report = tfrobust.evaluate(loaded, (x.round(3), y), THREAT, **OPTIONS)
    assert (report.excluded_examples, report.examples, report.trusted) == (100, 100, True)
    assert report.robust_accuracy == np.mean((2 * y[100:] - 1) * x[100:, 0].round(3) > 0.4)
    assert report.stability == np.mean(np.abs(x[100:, 0].round(3)) > 0.4)
    assert len(report.verdicts.stable) == 200
    assert not tfrobust.evaluate(loaded, (x[:100], y[:100]), THREAT, **OPTIONS).trusted
    assert (
        tfrobust.evaluate(loaded, (x, y), THREAT, exclude_training=False, **OPTIONS).examples == 200
    )


def test_an_exclusion_that_raises_the_figure_is_a_failure():
    outcomes, hard = np.ones(400, bool), np.arange(200) % 2 == 0
    (raised,), (lowered,) = (
        population.check_exclusion(*pair, 0.6) for pair in ((outcomes, hard), (hard, outcomes))
    )
    assert raised.is_failure
    assert "all would score 70.0%" in raised.message
    assert not lowered.is_failure
    assert population.check_exclusion(outcomes, hard, 0.01) == []


def test_quick_gives_the_full_budgets_to_few_undecided_examples(model, monkeypatch):
    x, y = sample_rows(200)
    verification = tfrobust.evaluation.verification
    verify_predictions = verification.verify_predictions

    def list_attacked_counts(undecided_count):
        def verify_fewer(runner, suite):
            mask = verify_predictions(runner, suite).mask.copy()
            mask[np.flatnonzero(mask & (runner.predictions == y))[:undecided_count]] = False
            return verification.Verification(mask)

        monkeypatch.setattr(verification, "verify_predictions", verify_fewer)
        report = tfrobust.evaluate(model, (x, y), THREAT, **OPTIONS)
        return [a["attacked"] for a in report.attacks if a["name"].endswith("(undecided)")]

    assert list_attacked_counts(16) == [16] * 4
    assert list_attacked_counts(100) == []
