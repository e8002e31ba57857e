"""Trains on generated populations, and compares each report's interval with new data."""

import logging
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from populations import KINDS, Population

import tfrobust

KIND_NAMES = flags.DEFINE_list("kinds", list(KINDS), "The kinds of population.")
SEED_COUNT = flags.DEFINE_integer("seed_count", 6, "Populations of each kind.")
FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "The first of their seeds.")
STEPS = flags.DEFINE_integer("steps", 150, "Training steps.")


def find_robust_examples(model: Path, population: Population) -> np.ndarray:
    """Returns whether each new example is correct and stable. `predict` excludes nothing.

    Under an edit of one column, every possible cell is tried, so no attack is relied on.
    """
    fresh, labels = population.fresh, population.fresh_labels
    if population.edits is None:
        predictions = tfrobust.predict(model, fresh, attacks="quick")
        is_stable = predictions["robust"].fillna(False).to_numpy(bool)
        return is_stable & (predictions["prediction"] == labels).to_numpy()
    column, cells = population.edits
    edited = pd.concat(fresh.assign(**{column: cell}) for cell in cells)
    predictions = tfrobust.predict(model, edited)["prediction"].to_numpy(object)
    return (predictions.reshape(len(cells), -1) == labels).all(0)


def measure_population(kind: str, seed: int, steps: int) -> dict[str, Any]:
    """Returns the report's leading figure and its interval, beside the figure on new data."""
    population = KINDS[kind](np.random.default_rng([zlib.crc32(kind.encode()), seed]))
    result = {"kind": kind, "seed": seed, "is_clean": population.is_clean}
    with tempfile.TemporaryDirectory() as directory:
        options = population.options | {"steps": steps, "seed": seed, "run_dir": directory}
        try:
            report = tfrobust.train(**options, radii=[], attack_gammas=[])
        except (tfrobust.InputError, tfrobust.RunError) as error:
            return result | {"trusted": False, "covered": False, "message": str(error)}
        is_robust = find_robust_examples(Path(directory, "model.keras"), population)
    class_rates = pd.Series(is_robust).groupby(population.fresh_labels).mean()
    metric, value = report.headline
    truth = {
        "robust_accuracy": is_robust.mean(),
        "balanced_robust_accuracy": class_rates.mean(),
        "robust_recall": class_rates.get(report.attacked_class),
    }[metric]
    low, high = report.intervals[metric]
    if estimate := report.pool_estimate:
        metric, value, (low, high) = (
            "pool_estimate",
            estimate["robust_accuracy"],
            estimate["interval"],
        )
    return result | {
        "metric": metric,
        "reported": value,
        "low": low,
        "high": high,
        "truth": truth,
        "excluded": report.excluded_examples,
        "trusted": report.trusted,
        "covered": low <= truth <= high,
        "message": "" if report.trusted else report.warnings[0],
    }


def main(_: list[str]) -> None:
    logging.getLogger("tfrobust").setLevel(logging.ERROR)
    rows = []
    for seed in range(FIRST_SEED.value, FIRST_SEED.value + SEED_COUNT.value):
        for kind in KIND_NAMES.value:
            rows.append(measure_population(kind, seed, STEPS.value))
            print(pd.DataFrame(rows[-1:]).round(3).to_string(header=False, index=False), flush=True)
    results = pd.DataFrame(rows)
    trusted, clean = results[results["trusted"]], results[results["is_clean"]]
    errors = trusted.assign(error=trusted["reported"] - trusted["truth"]).groupby("kind")
    print(
        errors.agg(trusted=("covered", "size"), covered=("covered", "sum"), bias=("error", "mean"))
    )
    print(
        f"Intervals that contain the truth: {trusted['covered'].sum()} of {len(trusted)} trusted."
    )
    print(f"Clean populations refused or distrusted: {sum(~clean['trusted'])} of {len(clean)}.")


if __name__ == "__main__":
    app.run(main)
