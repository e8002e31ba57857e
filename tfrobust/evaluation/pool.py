"""Robust accuracy from few test labels and many held-out unlabeled examples.

Robust accuracy is the stability of the predictions, which needs no labels, times the accuracy
among the stable ones. That holds only if both samples come from one population.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial import distance

from tfrobust.evaluation.intervals import compute_design_effect, compute_product_interval
from tfrobust.evaluation.report import Diagnostic, PoolEstimate, Report, Verdicts
from tfrobust.evaluation.suites import COMPLETE_SUITES

_PERMUTATION_COUNT, _SIGNIFICANCE_LEVEL = 2000, 0.005  # of each of four tests
_MAX_COMPARED_EXAMPLES, _MAX_COMPARED_VALUES = 512, 1024


class Sample(NamedTuple):
    """The examples of `verdicts` at `indices`."""

    verdicts: Verdicts
    indices: np.ndarray

    def count_effective(self, mask: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        """Returns the successes in `mask` and the trials in `among`, over the design effect."""
        indices = self.indices[np.broadcast_to(among, mask.shape)[self.indices]]
        counts, groups = np.array([mask[indices].sum(), len(indices)]), self.verdicts.groups
        return counts if groups is None else counts / compute_design_effect(groups[indices])

    def read_features(self) -> dict[str, np.ndarray]:
        """Returns what both samples must agree in, by its name in a message."""
        rng, verdicts = np.random.default_rng(0), self.verdicts
        indices = rng.permutation(self.indices)[:_MAX_COMPARED_EXAMPLES]
        size = verdicts.read_inputs(indices[:1]).size
        columns = np.random.default_rng(0).permutation(size)[:_MAX_COMPARED_VALUES]
        assert verdicts.margins is not None
        return {
            "predicted classes": verdicts.predictions[indices, None],
            "stability": verdicts.stable[indices, None],
            "margins": verdicts.margins[indices, None],
            "inputs": np.stack(
                [verdicts.read_inputs(i).ravel()[columns] for i in indices[:, None]]
            ),
        }


def _compute_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """A permutation test of the energy distance (Székely and Rizzo 2013), on the columns' ranks."""
    values = np.concatenate([first, second])
    if values.dtype.kind == "f":
        distances = distance.squareform(distance.pdist(stats.rankdata(values, axis=0)))
    else:
        distances = (values != values.T).astype(float)
    weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    draws = np.random.default_rng(0).permuted(np.tile(weights, (_PERMUTATION_COUNT, 1)), axis=1)
    draws[0] = weights
    energies = -np.sum(draws @ distances * draws, 1)
    return float(np.mean(energies >= energies[0] - 1e-9 * abs(energies[0]) - 1e-12))


def is_pool_applicable(report: Report, unlabeled_count: int) -> bool:
    """Whether the headline is a trusted plain robust accuracy, on fewer examples than the pool."""
    metric, value = report.headline
    is_complete = report.trusted and report.suite in COMPLETE_SUITES and value is not None
    return is_complete and metric == "robust_accuracy" and unlabeled_count >= report.examples


def estimate_robust_accuracy(test: Sample, pool: Sample) -> PoolEstimate | None:
    """Returns None if no labeled example is stable."""
    stability = np.add(*(sample.count_effective(sample.verdicts.stable) for sample in (test, pool)))
    accuracy = test.count_effective(test.verdicts.clean, test.verdicts.stable)
    successes, trials = np.transpose([stability, accuracy])
    if not trials.all():
        return None
    return PoolEstimate(
        robust_accuracy=float(np.prod(successes / trials)),
        interval=compute_product_interval(successes, trials),
        unlabeled_examples=len(pool.indices),
    )


def add_pool_estimate(report: Report, test: Sample, pool: Sample) -> Report:
    """Returns `report` with `pool_estimate`, or with the reason why it does not apply."""
    test_features, pool_features = test.read_features(), pool.read_features()
    for name, values in test_features.items():
        if _compute_p_value(values, pool_features[name]) < _SIGNIFICANCE_LEVEL:
            message = (
                f"The unlabeled examples differ from the scored ones in their {name}, so they give "
                "no estimate. If they are like the data in use, the figures may not hold there."
            )
            return report.with_diagnostics(Diagnostic(message))
    estimate = estimate_robust_accuracy(test, pool)
    if not estimate or np.ptp(estimate["interval"]) >= np.ptp(report.intervals["robust_accuracy"]):
        return report
    return dataclasses.replace(report, pool_estimate=estimate)
