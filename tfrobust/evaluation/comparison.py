"""The paired comparison of two models that were evaluated on the same examples."""

from typing import TypedDict

import numpy as np
import pandas as pd
from scipy import special, stats

from tfrobust.data.labels import UNLABELED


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


def compute_paired_interval(gained: int, lost: int, example_count: int) -> list[float]:
    """Returns the 95% Wald interval of (gained - lost) / example_count, with add-one smoothing."""
    gain_rate, loss_rate = np.array([gained + 1, lost + 1]) / (example_count + 2)
    variance = (gain_rate + loss_rate - (gain_rate - loss_rate) ** 2) / (example_count + 2)
    margins = special.ndtri([0.025, 0.975]) * np.sqrt(variance)
    return np.clip(gain_rate - loss_rate + margins, -1, 1).tolist()


def compute_p_value(gained: int, lost: int) -> float:
    """McNemar's exact test, two-sided: are gains and losses equally probable?"""
    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def _compute_difference(
    metric: str, model: pd.Series, baseline: pd.Series, class_name: str | None = None
) -> PairedDifference:
    """Takes 1, 0 or null for each example, with the same nulls for both models."""
    changes = (model - baseline).dropna()
    gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
    return PairedDifference(
        metric=metric,
        class_name=class_name,
        examples=len(changes),
        model=float(model.mean()),
        baseline=float(baseline.mean()),
        difference=(gained - lost) / len(changes),
        interval=compute_paired_interval(gained, lost, len(changes)),
        p_value=compute_p_value(gained, lost),
        gained=gained,
        lost=lost,
    )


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
) -> tuple[Comparison, pd.DataFrame]:
    """Compares two tables of `examples.csv`. Also returns the columns to add to the first.

    Where `headline_metric` is balanced, the rarest class gets a difference of its own.
    """
    robust_metric = headline_metric.removeprefix("balanced_")
    outcomes, baseline = (_get_outcomes(t, robust_metric) for t in (examples, baseline_examples))
    differences, changes = [], pd.Series(0, examples.index)
    for metric in outcomes:
        differences.append(_compute_difference(metric, outcomes[metric], baseline[metric]))
        changes = (outcomes[metric] - baseline[metric]).fillna(0)
    if robust_metric != headline_metric and robust_metric in outcomes:
        labels = examples["label"]
        name = labels[labels != UNLABELED].value_counts().idxmin()
        pair = (values[robust_metric][labels == name] for values in (outcomes, baseline))
        differences.append(_compute_difference(robust_metric, next(pair), next(pair), name))
    comparison = Comparison(
        baseline_model=baseline_name,
        baseline_trusted=is_baseline_trusted,
        differences=differences,
        gained_inputs=list(map(str, examples["input"][changes > 0])),
        lost_inputs=list(map(str, examples["input"][changes < 0])),
    )
    columns = baseline_examples[["prediction", "robust"]].add_prefix("baseline_")
    return comparison, columns.assign(change=changes.map({1: "gained", -1: "lost", 0: ""}))
