"""The paired comparison of two models that were evaluated on the same examples."""

from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd
from scipy import special

from tfrobust.data.labels import UNLABELED

_BOOTSTRAP_COUNT = 200


class PairedDifference(TypedDict):
    """One metric of both models. `gained` examples succeed with the model alone."""

    metric: str
    class_name: str | None  # None for all classes
    examples: int
    model: float
    baseline: float
    difference: float
    interval: list[float]
    p_value: float
    gained: int
    lost: int


class Comparison(TypedDict):
    """The input lists are by robustness, or without attacks by correctness."""

    baseline_model: str
    baseline_trusted: bool
    differences: list[PairedDifference]
    gained_inputs: list[str]
    lost_inputs: list[str]
    # For detectors: the rate at which both are compared, and the number of examples that set it.
    false_positive_rate: NotRequired[float]
    negative_examples: NotRequired[int]
    groups: NotRequired[int]


class DetectorScores(NamedTuple):
    """The clean scores of two detectors, whose thresholds the negatives set for one rate."""

    attacked_class: str
    false_positive_rate: float
    model: np.ndarray
    baseline: np.ndarray


def compute_paired_interval(
    gained: float, lost: float, example_count: float, added_variance: float = 0.0
) -> list[float]:
    """Returns the 95% Wald interval of (gained - lost) / example_count, with add-one smoothing."""
    gain_rate, loss_rate = np.array([gained + 1, lost + 1]) / (example_count + 2)
    variance = (gain_rate + loss_rate - (gain_rate - loss_rate) ** 2) / (example_count + 2)
    margins = special.ndtri([0.025, 0.975]) * np.sqrt(variance + added_variance)
    return np.clip(gain_rate - loss_rate + margins, -1, 1).tolist()


def compute_p_value(gained: float, lost: float) -> float:
    """McNemar's exact test, two-sided, extended to fractional counts."""
    low, high = sorted([gained, lost])
    return min(2 * float(special.betainc(high, low + 1, 0.5)), 1.0) if high else 1.0


def _compute_difference(
    metric: str,
    model: pd.Series,
    baseline: pd.Series,
    groups: pd.Series,
    *,
    strata: pd.Series | None = None,
    class_name: str | None = None,
    added_variance: float = 0.0,
) -> PairedDifference:
    """Takes 1 or 0 for each example.

    Each of `strata` has equal weight. The interval and the test use effective counts, whose
    variance is that of the groups' net changes. Single examples of equal weight count as 1 each.
    """
    changes = (model - baseline).astype(float)
    weights = pd.Series(1.0, changes.index)
    if strata is not None:
        weights /= weights.groupby(strata).transform("size")
    means = np.average(np.array([model, baseline, changes], float), 1, weights).tolist()
    weights /= weights.sum()
    net_changes = (weights * changes).groupby(groups).sum().to_numpy()
    totals = np.array([net_changes.clip(min=0).sum(), -net_changes.clip(max=0).sum()])
    if np.abs(net_changes).max() > 1e-12:
        unit = net_changes @ net_changes / totals.sum()  # The weight of one effective example.
        p_value = compute_p_value(*totals / (unit + added_variance / totals.sum()))
    else:
        unit, p_value = (weights.groupby(groups).sum() ** 2).sum(), 1.0
    gained, lost = totals / unit
    return PairedDifference(
        metric=metric,
        class_name=class_name,
        examples=len(changes),
        model=means[0],
        baseline=means[1],
        difference=means[2],
        interval=compute_paired_interval(gained, lost, 1 / unit, added_variance),
        p_value=p_value,
        gained=int((changes > 0).sum()),
        lost=int((changes < 0).sum()),
    )


def _estimate_threshold_variance(
    scores: DetectorScores, is_positive: np.ndarray, is_negative: np.ndarray, groups: pd.Series
) -> float:
    """Returns the bootstrap variance of the difference in recall that the thresholds cause."""
    codes, names = pd.factorize(groups[is_negative])
    recalls = np.empty((2, _BOOTSTRAP_COUNT))
    for row, values in zip(recalls, (scores.model, scores.baseline), strict=True):
        rng = np.random.default_rng(0)  # Both models get the same replicates.
        negatives, positives = values[is_negative], values[is_positive]
        order = np.argsort(-negatives)
        for replicate in range(_BOOTSTRAP_COUNT):
            sums = np.cumsum(rng.exponential(size=len(names))[codes[order]])
            index = np.searchsorted(sums, scores.false_positive_rate * sums[-1])
            row[replicate] = np.mean(positives > negatives[order[index]])
    return float(np.var(recalls[0] - recalls[1]))


def _get_outcomes(examples: pd.DataFrame, robust_metric: str) -> dict[str, pd.Series]:
    """Returns 1, 0 or null for each example, under each metric that applies to any example."""
    is_labeled = examples["label"] != UNLABELED
    is_correct = (examples["prediction"] == examples["label"]).astype("Int8")
    outcomes = {
        "clean_accuracy": is_correct.where(is_labeled),
        robust_metric: examples["robust"].where(is_labeled),
    }
    outcomes = outcomes if is_labeled.any() else {"stability": examples["robust"]}
    return {metric: values for metric, values in outcomes.items() if values.notna().any()}


def compare_examples(
    examples: pd.DataFrame,
    baseline_examples: pd.DataFrame,
    headline_metric: str,
    baseline_name: str,
    is_baseline_trusted: bool,
    scores: DetectorScores | None = None,
) -> tuple[Comparison, pd.DataFrame]:
    """Compares two tables of `examples.csv`. Also returns the columns to add to the first.

    A balanced `headline_metric` gets a difference of its own, as does the rarest class. With
    `scores`, both tables must hold the verdicts at `scores.false_positive_rate`.
    """
    robust_metric = headline_metric.removeprefix("balanced_")
    outcomes, baseline = (_get_outcomes(t, robust_metric) for t in (examples, baseline_examples))
    labels, groups = examples["label"], examples.get("group", examples.index.to_series())
    comparison = Comparison(
        baseline_model=baseline_name,
        baseline_trusted=is_baseline_trusted,
        differences=[],
        gained_inputs=[],
        lost_inputs=[],
    )
    if "group" in examples:
        comparison["groups"] = groups.nunique()
    variances: dict[str, float] = {}
    if scores:
        is_positive = (labels == scores.attacked_class).to_numpy(bool)
        is_negative = (labels != UNLABELED).to_numpy(bool) & ~is_positive
        comparison["false_positive_rate"] = scores.false_positive_rate
        comparison["negative_examples"] = int(is_negative.sum())
        variance = _estimate_threshold_variance(scores, is_positive, is_negative, groups)
        variances = dict.fromkeys(["recall", robust_metric], variance)
        variances["clean_accuracy"] = (
            variance * (is_positive.sum() / labels.ne(UNLABELED).sum()) ** 2
        )
        for values in (outcomes, baseline):
            values["recall"] = values["clean_accuracy"].where(is_positive)

    def add_difference(name: str, metric: str, mask: pd.Series, **options: Any) -> None:
        model_values, baseline_values = outcomes[metric][mask], baseline[metric][mask]
        comparison["differences"].append(
            _compute_difference(name, model_values, baseline_values, groups, **options)
        )

    for metric, outcome in outcomes.items():
        add_difference(metric, metric, outcome.notna(), added_variance=variances.get(metric, 0.0))
    if robust_metric != headline_metric and robust_metric in outcomes:
        name = labels[labels != UNLABELED].value_counts().idxmin()
        add_difference(robust_metric, robust_metric, labels == name, class_name=name)
        add_difference(headline_metric, robust_metric, labels != UNLABELED, strata=labels)
    changes = pd.Series(0, examples.index)
    if metric := robust_metric if robust_metric in outcomes else next(reversed(outcomes), ""):
        changes = (outcomes[metric] - baseline[metric]).fillna(0)
    comparison["gained_inputs"] = list(map(str, examples["input"][changes > 0]))
    comparison["lost_inputs"] = list(map(str, examples["input"][changes < 0]))
    columns = baseline_examples[["prediction", "robust"]].add_prefix("baseline_")
    if scores:  # The first table's own column `robust` is at the model's own threshold.
        columns.insert(0, "robust_at_rate", examples["robust"])
    return comparison, columns.assign(change=changes.map({1: "gained", -1: "lost", 0: ""}))
