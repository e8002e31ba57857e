"""Compares the pool's interval with the direct one, over random draws from a model's test set."""

import numpy as np
from absl import app, flags

import tfrobust
from tfrobust.evaluation import pool
from tfrobust.evaluation.intervals import compute_interval

MODEL = flags.DEFINE_string("model", None, "A .keras classifier.", required=True)
DATA = flags.DEFINE_string("data", None, "An .npz with x_test and y_test.", required=True)
EPSILON = flags.DEFINE_float("epsilon", None, "The L∞ radius.", required=True)
EXAMPLE_COUNT = flags.DEFINE_integer("examples", 2000, "Test examples that stand for the truth.")
DRAW_COUNT, POOL_SIZE = 500, 512


def main(_: list[str]) -> None:
    with np.load(DATA.value) as arrays:
        x, y = (arrays[name][: EXAMPLE_COUNT.value] for name in ("x_test", "y_test"))
    model, threat = tfrobust.networks.load(MODEL.value), tfrobust.Linf(EPSILON.value)
    report = tfrobust.evaluate(model, (x, y), threat, radii=(), gammas=())
    print(f"Clean {report.clean_accuracy:.1%}, robust {report.robust_accuracy:.1%}.")
    verdicts, rng = report.verdicts, np.random.default_rng(0)

    def draw_sample(size: int) -> pool.Sample:
        return pool.Sample(verdicts, rng.integers(len(y), size=size))

    def measure_direct_width(size: int) -> float:
        counts = rng.binomial(size, report.robust_accuracy, 20 * DRAW_COUNT)
        return 100 * np.mean([np.ptp(compute_interval(count, size)) for count in counts])

    print("labels, direct width, direct width at twice the labels, pool's width, pool's coverage")
    for size in (10, 20, 50, 100):
        estimates = [
            pool.estimate_robust_accuracy(draw_sample(size), draw_sample(POOL_SIZE))
            for _ in range(DRAW_COUNT)
        ]
        low, high = np.transpose([estimate["interval"] for estimate in estimates if estimate])
        coverage = np.mean((low <= report.robust_accuracy) & (report.robust_accuracy <= high))
        widths = (
            measure_direct_width(size),
            measure_direct_width(2 * size),
            100 * np.mean(high - low),
        )
        print(size, *(f"{width:.1f}" for width in widths), f"{coverage:.1%}", sep=", ")


if __name__ == "__main__":
    app.run(main)
