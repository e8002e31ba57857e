import numpy as np
import pytest

from tfrobust import gaussian_mixture as gm


def test_the_exact_risk_matches_simulation_and_lemma_3_bounds_it():
    rng = np.random.default_rng(0)
    model = gm.GaussianMixture.of_dimension(16, rng, noise=1.0)
    w, (x, y) = model.theta + rng.normal(0, 0.5, 16), model.sample(100_000, rng)
    x_adv = x - 0.3 * y[:, None] * np.sign(w)
    assert np.mean(y * (x_adv @ w) < 0) == pytest.approx(model.robust_risk(w, 0.3), abs=0.005)
    assert model.robust_risk(w, 0.3) < model.risk_bound(w, 0.3) < 1


@pytest.mark.parametrize("seed", range(3))
def test_one_label_suffices_with_unlabeled_data_and_not_without(seed):
    rng = np.random.default_rng(seed)
    model = gm.GaussianMixture.of_dimension(1000, rng)
    labeled, (x_unlabeled, _) = model.sample(1, rng), model.sample(3000, rng)
    supervised = gm.supervised_estimator(*labeled)
    assert model.robust_risk(supervised, 0.0) < 0.01 < 0.5 < model.robust_risk(supervised, 0.5)
    assert model.robust_risk(gm.semi_supervised_estimator(*labeled, x_unlabeled), 0.5) < 0.01
