"""What makes `--baseline_model` comparable: the same examples, and the same threat."""

import dataclasses

import numpy as np

from tfrobust.data import LoadedExamples
from tfrobust.utils.errors import InputError


def select_common_examples(
    examples: LoadedExamples, baseline: LoadedExamples
) -> tuple[LoadedExamples, LoadedExamples]:
    """Keeps the examples that are held out from the training data of both models."""
    _, indices, baseline_indices = np.intersect1d(
        examples.index, baseline.index, return_indices=True
    )
    if not len(indices):
        raise InputError(
            "Every example of --data is a training example of --model or of --baseline_model. "
            "Pass examples that are held out from both."
        )
    excluded_count = examples.excluded_count + len(examples) - len(indices)
    examples, baseline = examples.select(indices), baseline.select(baseline_indices)
    if not np.array_equal(examples.labels, baseline.labels):
        raise InputError(
            "--model and --baseline_model read different labels from --data. Pass --label_column "
            "and --missing_label."
        )
    warnings = [
        *examples.warnings,
        *baseline.warnings,
        *_list_input_differences(examples, baseline),
    ]
    return dataclasses.replace(examples, excluded_count=excluded_count, warnings=warnings), baseline


def _list_input_differences(examples: LoadedExamples, baseline: LoadedExamples) -> list[str]:
    if examples.frame is None and examples.x.shape != baseline.x.shape:
        return [
            f"--model takes inputs of the shape {examples.x.shape[1:]}, and --baseline_model of "
            f"{baseline.x.shape[1:]}. The radius applies to each model's own inputs."
        ]
    return []
