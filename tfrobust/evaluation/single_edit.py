"""The single-edit audit of rows: the predictions that one column, at any value, can flip."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.attacks.edits import create_value_grid, scan_edits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.intervals import compute_interval
from tfrobust.evaluation.metrics import get_scored_examples
from tfrobust.threats import L0, Ball
from tfrobust.utils.errors import InputError

# One query costs about (features + _QUERY_OVERHEAD) units, and the audit `_MAX_COST` units.
_MAX_COST, _QUERY_OVERHEAD = 7e8, 200
# The number of values shrinks before the sample falls below the second count.
_MIN_ROW_COUNT, _TARGET_ROW_COUNT = 100, 2500
_MAX_VALUE_COUNT, _MAX_THRESHOLD_COUNT = 32, 256


class AuditPlan(NamedTuple):
    edit_threat: L0
    column_names: Sequence[str]  # one for each feature


def plan_audit(
    threat: Ball, x: IndexedArray, edit_threat: L0 | bool, column_names: Sequence[str] | None
) -> AuditPlan | None:
    """Resolves the arguments of `evaluate`. Returns None unless `x` holds rows to audit."""
    if edit_threat is False or len(x.shape) != 2:
        return None
    names = column_names or [str(index) for index in range(x.shape[1])]
    if len(names) != x.shape[1]:
        raise InputError(
            f"{len(names)} columns are named, but the rows have {x.shape[1]} features."
        )
    if edit_threat is True:
        edit_threat = threat if isinstance(threat, L0) else _create_edit_threat(threat, x)
    return AuditPlan(dataclasses.replace(edit_threat, epsilon=1), names)


def _create_edit_threat(threat: Ball, x: IndexedArray) -> L0:
    """Returns one edit under the constraints of `threat`, within the ranges of the rows `x`."""
    chunks = (threat.convert_inputs(chunk).numpy() for chunk in x.iter_chunks())
    extremes = np.concatenate([(chunk.min(0), chunk.max(0)) for chunk in chunks])
    bounds = extremes.min(0), extremes.max(0)
    masks = {name: np.broadcast_to(m, x.shape[1:]) for name, m in threat.constraints.items()}
    return L0(1, bounds=bounds, scale=threat.scale, **masks)


def _plan_scan(runner: AttackRunner, edit_threat: L0, mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the rows of `mask` to scan and the number of values, within `_MAX_COST`."""
    context = runner.context
    indices = context.sample_indices(mask, _MIN_ROW_COUNT)
    problem = context.classifier.create_row_problem(
        edit_threat, runner.read_inputs(indices), runner.predictions[indices]
    )
    max_query_count = _MAX_COST / (problem.x.shape[1] + _QUERY_OVERHEAD)
    value_count = _MAX_THRESHOLD_COUNT if problem.trees else _MAX_VALUE_COUNT
    rows, features = np.zeros((1, 1), int), np.flatnonzero(problem.editable_mask.any(0))
    while True:
        grid = create_value_grid(problem, value_count)[features]
        values = problem.make_valid(rows, features[:, None], grid, np.False_)
        row_count = int(max_query_count / (np.count_nonzero(np.diff(values, prepend=np.nan)) or 1))
        if value_count == 2 or row_count >= min(mask.sum(), _TARGET_ROW_COUNT):
            return context.sample_indices(mask, max(row_count, _MIN_ROW_COUNT)), value_count
        value_count = max(value_count * 3 // 4, 2)


def _find_flipping_columns(
    runner: AttackRunner, edit_threat: L0, indices: np.ndarray, value_count: int
) -> np.ndarray:
    """Returns a (rows, features) mask that is true at the first feature of each such column."""
    x, labels = runner.read_inputs(indices), runner.predictions[indices]
    problem = runner.context.classifier.create_row_problem(edit_threat, x, labels)
    key = ["single edit", value_count, *edit_threat.get_cache_key(), x, labels]
    margins, values = runner.context.cache.get_or_compute(
        key, lambda: scan_edits(problem, x, problem.editable_mask, value_count)
    )
    flip_mask = problem.reduce_to_columns(margins > 0)
    if isinstance(runner.threat, L0):  # The audit and the attacks share their single edits.
        x_adv, rows = x.copy(), np.flatnonzero(flip_mask.any(1))
        features = margins[rows].argmax(1)
        problem.write_values(x_adv, rows, features, values[rows, features])
        runner.record_candidates(indices[rows], x_adv[rows])
        for row in np.flatnonzero(runner.min_radii[indices] == 1):
            x_adv = runner.adversarial_examples[indices[row]].x[None]
            if edit_threat.contains(x[[row]], x_adv, 1)[0]:
                flip_mask[row] |= problem.reduce_to_columns(x_adv != x[row])[0]
    return flip_mask


def _find_immovable_features(runner: AttackRunner, edit_threat: L0) -> np.ndarray:
    """Returns the categories, and the integer features whose radius is less than 1."""
    threat = runner.threat
    if isinstance(threat, L0):
        return np.zeros(runner.x.shape[1], bool)
    is_integer = np.all([(chunk % 1 == 0).all(0) for chunk in runner.x.iter_chunks()], 0)
    low, high, _ = edit_threat.limits
    is_short = (low < high) & (threat.epsilon * threat.limits[2] < 1 - 1e-6)
    return ((is_integer | threat.integer) & is_short) | (np.asarray(edit_threat.categories) >= 0)


def _describe_accuracy(accuracy: float, example_count: int) -> dict[str, Any]:
    interval = compute_interval(round(accuracy * example_count), example_count)
    return {
        "single_edit_accuracy": accuracy,
        "single_edit_examples": example_count,
        "intervals": {"single_edit_accuracy": interval},
    }


def run_audit(runner: AttackRunner, labels: np.ndarray, plan: AuditPlan) -> dict[str, Any]:
    """Scans the correct rows, or a random sample of them. Returns fields of `Report`.

    The accuracy is the clean accuracy times the fraction of the scanned rows that no edit flips.
    """
    edit_threat, names = plan
    correct, total = get_scored_examples(runner.predictions, labels)
    correct, feature_count = correct & (runner.predictions >= 0), runner.x.shape[1]
    if not correct.any():
        return _describe_accuracy(0.0, total)
    indices, value_count = _plan_scan(runner, edit_threat, correct)
    flip_mask = _find_flipping_columns(runner, edit_threat, indices, value_count)
    accuracy = float(np.sum(~flip_mask.any(1)) * correct.sum() / (len(indices) * total))
    example_count = round(total * len(indices) / int(correct.sum()))

    columns = edit_threat.get_region_arrays().get("columns", np.arange(feature_count))
    mutable_columns = np.unique(columns[np.broadcast_to(edit_threat.limits[2] > 0, feature_count)])
    flip_rates, immovable_mask = flip_mask.mean(0), _find_immovable_features(runner, edit_threat)
    ranking = mutable_columns[np.argsort(-flip_rates[mutable_columns], kind="stable")]
    return _describe_accuracy(accuracy, example_count) | {
        "column_sensitivity": [
            {"column": names[index], "flip_rate": float(flip_rates[index])} for index in ranking
        ],
        "immovable_columns": [names[index] for index in ranking if immovable_mask[index]],
    }
