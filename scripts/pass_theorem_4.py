"""Plots PASS's Theorem 4: robust error from one label, with and without unlabeled data."""

from collections.abc import Sequence

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from tfrobust import gaussian_mixture as gm

OUT = flags.DEFINE_string("out", "theorem_4.png", "The image file to write.")
DRAWS = flags.DEFINE_integer("draws", 5, "Draws of the data, whose median is shown.")
EPSILON = 0.5
LABELS = ("one label", "one label and the pool", "Lemma 3's bound on that")


def compute_risks(dimension: int, pool_size: int) -> np.ndarray:
    risks = []
    for seed in range(DRAWS.value):
        rng = np.random.default_rng(seed)
        model = gm.GaussianMixture.of_dimension(dimension, rng)
        labeled = model.sample(1, rng)
        supervised = gm.supervised_estimator(*labeled)
        semi_supervised = gm.semi_supervised_estimator(*labeled, model.sample(pool_size, rng)[0])
        exact = [model.robust_risk(w, EPSILON) for w in (supervised, semi_supervised)]
        risks.append([*exact, model.risk_bound(semi_supervised, EPSILON)])
    return np.median(risks, 0)


def main(_: Sequence[str]) -> None:
    dimensions, pool_sizes = [10, 30, 100, 300, 1000], [2, 4, 8, 16, 32, 100, 1000]
    panels = {
        "dimension d, with a pool of d": (dimensions, [compute_risks(d, d) for d in dimensions]),
        "pool, at d = 1000": (pool_sizes, [compute_risks(1000, n) for n in pool_sizes]),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (name, (x, y)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.loglog(x, y, "o-", label=LABELS)
        axes.axhline(0.01, color="grey", linestyle=":")
        axes.set(xlabel=name, ylabel="robust error at ε = 1/2")
    figure.axes[0].legend(frameon=False)
    figure.savefig(OUT.value, dpi=120)


if __name__ == "__main__":
    app.run(main)
