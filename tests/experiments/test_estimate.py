import pytest

from tfrobust.commands.train import TrainOptions
from tfrobust.experiments import estimate
from tfrobust.experiments.plan import resolve_plan


def test_the_estimate_counts_the_passes_of_training_and_of_the_attacks(monkeypatch):
    monkeypatch.setattr(estimate, "_time_pass", lambda *_: 1e-3)
    plan = resolve_plan(TrainOptions(method="pass", steps=1000, attack_steps=7))
    training, quick, standard = (
        estimate.estimate_seconds(plan, attacks, 1000) for attacks in ("none", "quick", "standard")
    )
    assert training == pytest.approx(1000 * 128 * 17 * 1e-3, rel=0.05)
    assert 0 < 10 * (quick - training) < standard - training


@pytest.mark.parametrize(
    ("seconds", "expected"), [(43, "40 seconds"), (400, "7 minutes"), (9000, "2.5 hours")]
)
def test_a_duration_is_rounded(seconds, expected):
    assert estimate.format_duration(seconds) == expected
