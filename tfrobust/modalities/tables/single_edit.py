"""The single-edit audit of rows: the predictions that one column, at any value, can flip."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.attacks.edits import count_scan_queries, scan_edits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.evaluation.analysis import AttackedExamples, Section
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.intervals import compute_interval
from tfrobust.evaluation.metrics import get_scored_examples
from tfrobust.modalities.tables.sparsity import reduce_changes
from tfrobust.threats import L0, Ball, StructuredThreat
from tfrobust.utils.errors import InputError
from tfrobust.utils.progress import create_progress_bar

# One query costs about (features + _QUERY_OVERHEAD) units, and the audit `_MAX_COST` units.
_MAX_COST, _QUERY_OVERHEAD = 8e8, 200
_PLANNING_ROW_COUNT = 100  # The cost of a row is estimated from this many.
_TARGET_ROW_COUNT = 2500  # The number of values shrinks before the sample falls below it.
_MAX_VALUE_COUNT, _MAX_THRESHOLD_COUNT = 32, 256
_PILOT_ROW_COUNT, _CHUNK_ROW_COUNT = 200, 1000
_COARSE_VALUE_COUNTS, _MAX_MISSED_FRACTION = (2, 6), 0.02
_REFINED_FRACTION = 0.25  # of the clean margin, which an edit must not leave


@dataclasses.dataclass(frozen=True)
class SingleEditAudit:
    """The analysis. It also reduces each adversarial row to its fewest changes.

    Attributes:
        column_names: One for each feature.
        has_data_ranges: Whether the scored rows gave the end of some range.
    """

    edit_threat: L0
    column_names: Sequence[str]
    has_data_ranges: bool = False

    def __call__(self, examples: AttackedExamples) -> Section:
        if not examples.suite.rounds or examples.suite.query_budget:
            return Section()
        section = run_audit(examples.runner, examples.labels, self)
        reduce_changes(examples.runner)
        return section


def plan_audit(
    threat: Ball, x: IndexedArray, edit_threat: L0 | bool, column_names: Sequence[str] | None
) -> SingleEditAudit | None:
    """Resolves the arguments of `evaluate`. Returns None unless `x` holds rows to audit."""
    if edit_threat is False or len(x.shape) != 2 or isinstance(threat, StructuredThreat):
        return None
    names = column_names or [str(index) for index in range(x.shape[1])]
    if len(names) != x.shape[1]:
        raise InputError(
            f"{len(names)} columns are named, but the rows have {x.shape[1]} features."
        )
    low, high, scale = threat.limits
    has_data_ranges = edit_threat is True and not isinstance(threat, L0)
    has_data_ranges &= bool(np.any((scale > 0) & np.isinf(high - low)))
    if edit_threat is True:
        edit_threat = threat if isinstance(threat, L0) else _create_edit_threat(threat, x)
    return SingleEditAudit(dataclasses.replace(edit_threat, epsilon=1), names, has_data_ranges)


def _create_edit_threat(threat: Ball, x: IndexedArray) -> L0:
    """Returns one edit under the constraints of `threat`. The rows `x` give its infinite bounds."""
    chunks = (threat.convert_inputs(chunk).numpy() for chunk in x.iter_chunks())
    extremes = np.concatenate([(chunk.min(0), chunk.max(0)) for chunk in chunks])
    low, high, scale = threat.limits
    bounds = (
        np.where(np.isfinite(low), low, np.minimum(extremes.min(0), high)),
        np.where(np.isfinite(high), high, np.maximum(extremes.max(0), low)),
    )
    masks = {name: np.broadcast_to(m, x.shape[1:]) for name, m in threat.constraints.items()}
    return L0(1, bounds=bounds, scale=scale, fill_values=threat.fill_values, **masks)


def _plan_scan(runner: AttackRunner, edit_threat: L0, mask: np.ndarray) -> tuple[int, int]:
    """Returns the numbers of rows of `mask` and of values that can be scanned for `_MAX_COST`."""
    indices = runner.context.sample_indices(mask, _PLANNING_ROW_COUNT)
    problem = runner.context.engine.create_row_problem(
        edit_threat, runner.read_inputs(indices), runner.predictions[indices]
    )
    max_query_count = _MAX_COST / (problem.x.shape[1] + _QUERY_OVERHEAD)
    value_count = _MAX_THRESHOLD_COUNT if problem.trees else _MAX_VALUE_COUNT
    while True:
        row_count = int(max_query_count / count_scan_queries(problem, value_count))
        if value_count == 2 or row_count >= min(mask.sum(), _TARGET_ROW_COUNT):
            return row_count, value_count
        value_count = max(value_count * 3 // 4, 2)


def _sample_strata(mask: np.ndarray, strata: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Returns sorted random indices of `mask`: equally many of each stratum, or all that it has."""
    indices = np.random.default_rng(seed).permutation(np.flatnonzero(mask))
    ranks = pd.Series(indices).groupby(strata[indices]).cumcount().to_numpy()
    return np.sort(indices[np.argsort(ranks, kind="stable")[:max_count]])


def _scan_rows(
    runner: AttackRunner, edit_threat: L0, indices: np.ndarray, value_count: int, is_coarse: bool
) -> Sequence[np.ndarray]:
    """Returns the result of `scan_edits`. A coarse scan refines only the cells near a flip."""
    x, labels = runner.read_inputs(indices), runner.predictions[indices]
    problem = runner.context.engine.create_row_problem(edit_threat, x, labels)
    min_margins = (
        _REFINED_FRACTION * runner.get_clean_margins()[indices, None] if is_coarse else -np.inf
    )
    key = ["single edit", value_count, is_coarse, *edit_threat.get_cache_key(), x, labels]
    return runner.context.cache.get_or_compute(
        key, lambda: scan_edits(problem, x, problem.editable_mask, value_count, min_margins)
    )


def _scan_with_pilot(
    runner: AttackRunner, edit_threat: L0, indices: np.ndarray, value_count: int
) -> list[np.ndarray]:
    """Scans a random pilot sample fully, and the other rows by the coarsest scan that equals it.

    Two scans are equal if they flip the same rows, and nearly the same cells.
    """
    order = np.random.default_rng(runner.context.seed).permutation(len(indices))
    pilot, others = np.split(indices[order], [_PILOT_ROW_COUNT])
    parts = [_scan_rows(runner, edit_threat, pilot, value_count, False)]
    is_smooth = runner.context.engine.capabilities.has_gradients
    expected = parts[0][0] > 0

    def equals_pilot(count: int) -> bool:
        missed = expected & (_scan_rows(runner, edit_threat, pilot, count, True)[0] <= 0)
        is_row_missed = expected.any(1) & (missed == expected).all(1)
        return not is_row_missed.any() and missed.sum() <= _MAX_MISSED_FRACTION * expected.sum()

    counts = [c for c in _COARSE_VALUE_COUNTS if c < value_count and is_smooth and len(others)]
    coarse_count = next(filter(equals_pilot, counts), None)
    with create_progress_bar(
        "single edits", len(others), "row", runner.context.shows_progress
    ) as bar:
        for start in range(0, len(others), _CHUNK_ROW_COUNT):
            chunk = others[start : start + _CHUNK_ROW_COUNT]
            parts.append(
                _scan_rows(
                    runner, edit_threat, chunk, coarse_count or value_count, bool(coarse_count)
                )
            )
            bar.update(len(chunk))
    return [np.concatenate(arrays)[np.argsort(order)] for arrays in zip(*parts, strict=True)]


def _find_flipping_columns(
    runner: AttackRunner, edit_threat: L0, indices: np.ndarray, value_count: int
) -> np.ndarray:
    """Returns a (rows, features) mask that is true at the first feature of each such column."""
    x, labels = runner.read_inputs(indices), runner.predictions[indices]
    problem = runner.context.engine.create_row_problem(edit_threat, x, labels)
    margins, values = _scan_with_pilot(runner, edit_threat, indices, value_count)
    flip_mask = problem.reduce_to_columns(margins > 0)
    if isinstance(runner.threat, L0):  # The audit and the attacks share their single edits.
        margins = np.where(
            runner.threat.create_region(tf.constant(x)).editable_mask, margins, -np.inf
        )
        x_adv, rows = x.copy(), np.flatnonzero(margins.max(1) > 0)
        features = margins[rows].argmax(1)
        problem.write_values(x_adv, rows, features, values[rows, features])
        runner.record_candidates(indices[rows], x_adv[rows])
        for row in np.flatnonzero(runner.min_radii[indices] == 1):
            x_adv = runner.adversarial_examples[indices[row]].x[None]
            if edit_threat.contains(x[[row]], x_adv, 1)[0]:
                flip_mask[row] |= problem.reduce_to_columns(x_adv != x[row])[0]
    return flip_mask


def _find_immovable_features(
    runner: AttackRunner, edit_threat: L0, flip_rates: np.ndarray
) -> np.ndarray:
    """Returns the features that the audit can change by a valid step, and the threat cannot.

    A constant feature counts only if it flips a prediction, since a model may ignore it.
    """
    threat, (low, high, _) = runner.threat, edit_threat.limits
    threat_low, threat_high, scale = threat.limits
    immovable_mask = ((scale == 0) | (threat_low == threat_high)) & (flip_rates > 0)
    if isinstance(threat, L0):
        return immovable_mask
    fill_values = np.asarray(edit_threat.fill_values, np.float32)
    chunk_masks = [((x % 1 == 0) | (x == fill_values)).all(0) for x in runner.x.iter_chunks()]
    # The scored rows alone may be integers by coincidence, so the range's ends must be too.
    is_integer = np.all(chunk_masks, 0) & (low == low.round()) & (high == high.round())
    is_short = (low < high) & (scale > 0) & (threat.epsilon * scale < 1 - 1e-6)
    immovable_mask |= (is_integer | threat.integer) & is_short
    return immovable_mask | (np.asarray(edit_threat.categories) >= 0)


def _describe_accuracy(
    robust_counts: np.ndarray, counts: np.ndarray, sampled_fractions: np.ndarray
) -> Section:
    """Returns the plain and the balanced accuracy. Each argument has one entry for each stratum."""
    trials = np.maximum(counts * sampled_fractions, robust_counts)  # despite rounding errors
    accuracy = float(np.sum(robust_counts * counts / trials) / counts.sum())
    example_count = round(counts.sum() ** 2 / np.sum(counts**2 / trials))  # Kish's effective size
    successes = round(accuracy * example_count)
    intervals = {"single_edit_accuracy": compute_interval(successes, example_count)}
    fields = Section(single_edit_accuracy=accuracy, single_edit_examples=example_count)
    if len(counts) > 1:
        fields["balanced_single_edit_accuracy"] = float(np.mean(robust_counts / trials))
        intervals["balanced_single_edit_accuracy"] = compute_interval(robust_counts, trials)
    return fields | {"intervals": intervals}


def run_audit(runner: AttackRunner, labels: np.ndarray, plan: SingleEditAudit) -> Section:
    """Scans the correct rows, or a random sample of each class's. Returns fields of `Report`.

    A class's accuracy is its clean accuracy times the fraction of its scanned rows that no edit
    flips. There is no result if one row would cost more than `_MAX_COST`.
    """
    edit_threat, names = plan.edit_threat, plan.column_names
    correct = get_scored_examples(runner.predictions, labels)[0] & (runner.predictions >= 0)
    is_scored = (labels >= 0) | (labels < 0).all()
    if not correct.any():
        counts = np.unique(labels[is_scored], return_counts=True)[1]
        return _describe_accuracy(np.zeros(len(counts)), counts, np.ones(len(counts)))
    row_count, value_count = _plan_scan(runner, edit_threat, correct)
    if not row_count:
        return {}
    # A sample that is too small to cover every class has one stratum.
    strata = labels if row_count >= len(np.unique(labels[correct])) else np.zeros_like(labels)
    indices = _sample_strata(correct, strata, row_count, runner.context.seed)
    flip_mask = _find_flipping_columns(runner, edit_threat, indices, value_count)

    stratum_ids = np.unique(strata[is_scored])
    codes = np.searchsorted(stratum_ids, strata)
    counts, correct_counts, scanned_counts, robust_counts = (
        np.bincount(codes[subset], minlength=len(stratum_ids))
        for subset in (is_scored, correct, indices, indices[~flip_mask.any(1)])
    )
    fractions = np.maximum(scanned_counts, 1) / np.maximum(correct_counts, 1)
    flipped, unflipped = (1 / fractions[codes[indices]] @ m for m in (flip_mask, ~flip_mask))
    flip_rates = flipped / (flipped + unflipped)
    immovable_mask = _find_immovable_features(runner, edit_threat, flip_rates)
    columns = edit_threat.get_region_arrays().get("columns", np.arange(len(names)))
    mutable_columns = np.unique(columns[np.broadcast_to(edit_threat.limits.scale > 0, len(names))])
    ranking = mutable_columns[np.argsort(-flip_rates[mutable_columns], kind="stable")]
    return _describe_accuracy(robust_counts, counts, fractions) | {
        "single_edit_ranges_from_data": plan.has_data_ranges,
        "column_sensitivity": [
            {"column": names[index], "flip_rate": float(flip_rates[index])} for index in ranking
        ],
        "immovable_columns": [names[index] for index in ranking if immovable_mask[index]],
    }
