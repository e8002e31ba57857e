"""What makes a figure hold for new data: no training examples in it, and groups counted as such."""

import dataclasses

import numpy as np

from tfrobust.data.copies import TrainingIndex
from tfrobust.data.groups import encode_groups
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.schema import Schema
from tfrobust.evaluation.intervals import compute_design_effect, compute_interval, widen_interval
from tfrobust.evaluation.report import Diagnostic, Report
from tfrobust.networks.storage import get_provenance

MIN_EXCLUDED_FRACTION = 0.02  # Fewer excluded examples cannot change a figure by much.


def find_training_copies(model: object, x: IndexedArray, groups: np.ndarray) -> np.ndarray:
    """Returns a mask of the examples that `model` has seen, as far as its provenance tells."""
    if (provenance := get_provenance(model)) is None or not provenance.index_arrays:
        return np.zeros(len(x), bool)
    if (modality := Schema.from_dict(provenance.metadata).modality) is None:
        return np.zeros(len(x), bool)
    records = modality.decode_records(x)
    index = TrainingIndex.from_arrays(provenance.index_arrays)
    return index.find_matches(dataclasses.replace(records, groups=groups)).is_copy


def get_outcomes(report: Report, labels: np.ndarray) -> np.ndarray:
    """Returns whether each example with a class in `labels` counts for the headline as a success.

    A detector counts only its attacked class. Without an attack, a correct example is a success.
    """
    assert report.verdicts is not None
    names = [metrics["name"] for metrics in report.classes]
    is_scored = labels >= 0
    if report.attacked_class is not None:
        is_scored = labels == names.index(report.attacked_class)
    is_success = report.verdicts.predictions == labels
    return (is_success & (report.verdicts.stable | (not report.attacks)))[is_scored]


def check_exclusion(
    outcomes: np.ndarray, excluded_outcomes: np.ndarray, excluded_fraction: float
) -> list[Diagnostic]:
    """Reports how the exclusion of copies changed the figure, and fails if it raised it.

    A model does at least as well on its training examples as on new ones. If it does worse on the
    excluded examples, they were a hard part of the population.

    Args:
        outcomes: `get_outcomes` of the scored examples.
        excluded_outcomes: The same of the excluded examples, or of a sample of them.
        excluded_fraction: The fraction of all examples that was excluded.
    """
    if excluded_fraction < MIN_EXCLUDED_FRACTION or not (len(outcomes) and len(excluded_outcomes)):
        return []
    rate, excluded_rate = outcomes.mean(), excluded_outcomes.mean()
    combined_rate = rate + excluded_fraction * (excluded_rate - rate)
    message = (
        f"{excluded_fraction:.0%} of the examples were excluded as training examples or copies. "
        f"They score {excluded_rate:.1%} and the others {rate:.1%}, so all would score "
        f"{combined_rate:.1%}."
    )
    low = compute_interval(outcomes.sum(), len(outcomes))[0]
    excluded_high = compute_interval(excluded_outcomes.sum(), len(excluded_outcomes))[1]
    if is_failure := bool(max(combined_rate, excluded_high) < low):
        message += (
            " The exclusion raised the figure. If such examples recur in new data, rely on the "
            "lower one; if they are duplicates, remove them from the data."
        )
    return [Diagnostic(message, is_failure)]


def hide_labels(labels: np.ndarray, is_copy: np.ndarray) -> np.ndarray:
    """Returns `labels` with -1 for the copies, unless that would leave no label."""
    return np.where(is_copy & (labels[~is_copy] >= 0).any(), -1, labels).astype(np.int32)


def describe_exclusion(report: Report, labels: np.ndarray, is_copy: np.ndarray) -> Report:
    """Completes a report that was computed on `hide_labels(labels, is_copy)`."""
    if not is_copy.any():
        return report
    if not (labels[~is_copy] >= 0).any():
        message = (
            f"{is_copy.sum():,} of the {len(labels):,} examples are training examples of the model "
            "or copies of them, and no other has a label. Evaluate it on held-out examples."
        )
        return report.with_diagnostics(
            Diagnostic(message, bool(is_copy.mean() > MIN_EXCLUDED_FRACTION))
        )
    verdicts, masks = report.verdicts, (~is_copy, is_copy)
    assert verdicts is not None
    scored, excluded = (get_outcomes(report, np.where(mask, labels, -1)) for mask in masks)
    report = report.with_diagnostics(*check_exclusion(scored, excluded, float(is_copy.mean())))
    report = dataclasses.replace(report, excluded_examples=int(is_copy.sum()))
    if report.stability is None or report.attacked_class is not None:
        return report
    stable = verdicts.stable[~is_copy]
    intervals = report.intervals | {"stability": compute_interval(stable.sum(), len(stable))}
    return dataclasses.replace(report, stability=float(stable.mean()), intervals=intervals)


def count_groups(report: Report, groups: np.ndarray) -> Report:
    """Returns `report` with intervals that count the `groups` of its examples, if they have any."""
    if report.verdicts is None or not groups.astype(bool).any():
        return report
    labels, codes = report.verdicts.labels, encode_groups(groups)
    is_scored = (labels >= 0) | (labels < 0).all()
    names = [metrics["name"] for metrics in report.classes]
    is_positive = np.isin(labels, np.flatnonzero(np.array(names) == report.attacked_class))

    def get_weights(metric: str) -> np.ndarray:
        if metric == "false_positive_rate":
            return is_scored & ~is_positive
        if is_positive.any() and metric != "clean_accuracy":
            return is_positive
        if metric.startswith("balanced_"):
            return is_scored / np.bincount(labels + 1)[labels + 1]
        return is_scored | (metric == "stability")

    intervals = {
        metric: widen_interval(
            getattr(report, metric), interval, compute_design_effect(codes, get_weights(metric))
        )
        for metric, interval in report.intervals.items()
    }
    return dataclasses.replace(
        report,
        intervals=intervals,
        group_count=len(np.unique(codes[is_positive if is_positive.any() else is_scored])),
        verdicts=dataclasses.replace(report.verdicts, groups=codes),
    )
