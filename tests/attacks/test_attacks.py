"""Every attack, and both suites, against linear models, whose worst case is known."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import tfrobust
from tfrobust import L2, Linf
from tfrobust.attacks.fab import project_to_hyperplane

RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (60, 6, 6, 1)).astype(np.float32)
THREATS = [Linf(0.02), L2(0.1)]
ATTACKS_ONLY = {"radii": (), "gammas": (), "self_check": False}


class LinearModel:
    def __init__(self, classes):
        self.kernel = (RNG.normal(size=(36, classes)) * RNG.uniform(0.5, 2, classes)).astype("f")
        self.labels = ((X.reshape(60, -1) - 0.5) @ self.kernel).argmax(1)

    def __call__(self, x):
        return (tf.reshape(x, [-1, 36]) - 0.5) @ self.kernel

    def compute_robust_mask(self, threat):
        logits = self(X).numpy()
        margins = logits[np.arange(60), self.labels, None] - logits
        normals = self.kernel.T[self.labels, None] - self.kernel.T
        max_changes = threat.epsilon * np.linalg.norm(
            normals, 1 if threat.norm == "linf" else 2, axis=2
        )
        return (margins >= max_changes).all(1)


BINARY, MULTICLASS = LinearModel(2), LinearModel(6)


@pytest.mark.parametrize("suite", ["quick", "standard"])
@pytest.mark.parametrize("threat", THREATS, ids=["linf", "l2"])
@pytest.mark.parametrize("model", [BINARY, MULTICLASS], ids=["binary", "multiclass"])
def test_suites_give_the_closed_form(model, threat, suite):
    report = tfrobust.evaluate(model, (X, model.labels), threat, suite, radii=(), gammas=())
    assert 0.1 < report.robust_accuracy < 0.9
    np.testing.assert_array_equal(report.verdicts.robust, model.compute_robust_mask(threat))
    assert report.trusted
    assert any("DLR" in text for text in report.warnings) == (
        model is BINARY and suite == "standard"
    )


@pytest.mark.parametrize("threat", THREATS, ids=["linf", "l2"])
def test_each_attack_alone_approaches_the_closed_form(threat):
    names = "fgsm,pgd-20x2,bpda,apgd-ce,apgd-t,fab-t,square-1500,nattack-30"
    report = tfrobust.evaluate(BINARY, (X, BINARY.labels), threat, names, **ATTACKS_ONLY)
    expected = BINARY.compute_robust_mask(threat).mean()
    for attack in report.attacks:
        tolerance = 0.15 if attack["name"].startswith(("square", "nattack")) else 0
        assert expected <= attack["robust_accuracy"] <= expected + tolerance, attack["name"]
    assert threat.contains(X, report.verdicts.x_adv, threat.epsilon).all()


@pytest.mark.parametrize("ball", [Linf, L2])
def test_on_rows_no_attack_moves_a_frozen_column_and_none_is_called_autoattack(ball):
    rows, scale = X.reshape(60, 36), np.arange(36) % 3 / 10
    threat = ball(0.2 if ball is Linf else 1.0, bounds=None, scale=scale)
    names = "fgsm,pgd-5,fab-t-5,square-500,nattack-10"
    report = tfrobust.evaluate(BINARY, (rows, BINARY.labels), threat, names, **ATTACKS_ONLY)
    assert all(
        attack["broken"] >= 0.6 * report.attacks[0]["broken"] > 0 for attack in report.attacks
    )
    np.testing.assert_array_equal(report.verdicts.x_adv[:, ::3], rows[:, ::3])
    assert "AutoAttack" not in tfrobust.evaluation.suites.plan_suite("standard", (36,)).title


def test_standard_has_the_published_budgets():
    rounds = tfrobust.evaluation.suites.plan_suite("standard", (28, 28, 1)).rounds
    assert [(r.name, r.steps, r.targets, r.example_fraction) for r in rounds] == [
        ("apgd-ce", 100, 0, 1),
        ("apgd-t", 100, 9, 1),
        ("fab-t", 100, 9, 1),
        ("square", 5000, 0, 1),
    ]


@pytest.mark.parametrize("ball", [Linf, L2])
def test_fabs_projection_is_the_shortest_step_to_the_hyperplane(ball):
    x, normal = RNG.uniform(size=12).astype("f"), RNG.normal(size=12).astype("f")
    region = ball(1.0).create_region(tf.constant(x[None]))
    step = project_to_hyperplane(
        region, tf.zeros((1, 12)), tf.constant(normal[None]), tf.constant([3.0])
    )
    direction = np.sign(normal) if ball is Linf else normal
    clip_step = lambda t: np.clip(t * direction, -x, 1 - x)  # noqa: E731
    expected = clip_step(optimize.brentq(lambda t: clip_step(t) @ normal - 3, 0, 100))
    np.testing.assert_allclose(step[0], expected, atol=1e-4)
