"""Reduces adversarial rows to the fewest of their changes that still flip the prediction."""

import numpy as np

from tfrobust.attacks.rows import MAX_QUERY_VALUE_COUNT, RowProblem
from tfrobust.evaluation.attack_runner import AttackRunner

_PASS_COUNT = 3
_MAX_QUERIED_COLUMN_COUNT = 128  # With more changes, the gradient ranks them.
_MIN_MARGIN = 1e-4  # A smaller one may not survive another batch size or device.


def _measure_importance(problem: RowProblem, x_adv: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns minus the margin of `x_adv` with one column restored, for each cell of `mask`."""
    importance, cells = np.zeros(x_adv.shape), np.argwhere(mask)
    chunk_size = max(MAX_QUERY_VALUE_COUNT // x_adv.shape[1], 1)
    for start in range(0, len(cells), chunk_size):
        rows, columns = cells[start : start + chunk_size].T
        candidates = np.where(problem.columns == columns[:, None], problem.x[rows], x_adv[rows])
        importance[rows, columns] = -problem.compute_margins(candidates, rows)
    return importance


def _keep_top_changes(problem: RowProblem, x_adv: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Bisects for the least number of changes, by descending importance, that flips each row."""
    changed_mask = problem.reduce_to_columns(x_adv != problem.x)
    ranks = np.where(changed_mask, -importance, np.inf).argsort(1).argsort(1)[:, problem.columns]
    low, high = np.zeros(len(x_adv), int), changed_mask.sum(1)
    while len(rows := np.flatnonzero(high - low > 1)):
        counts = (low + high)[rows] // 2
        candidates = np.where(ranks[rows] < counts[:, None], x_adv[rows], problem.x[rows])
        is_flipped = problem.compute_margins(candidates, rows) > _MIN_MARGIN
        high[rows[is_flipped]], low[rows[~is_flipped]] = counts[is_flipped], counts[~is_flipped]
    return np.where(ranks < high[:, None], x_adv, problem.x)


def reduce_changes(runner: AttackRunner) -> None:
    """Replaces the adversarial examples of `runner` by sparser ones."""
    engine, examples = runner.context.engine, runner.adversarial_examples
    for indices in engine.split_batches(np.array(sorted(examples), int)):
        x, labels = runner.read_inputs(indices), runner.predictions[indices]
        problem = engine.create_row_problem(runner.threat, x, labels)
        x_adv = np.stack([examples[index].x for index in indices])
        for _ in range(_PASS_COUNT):
            mask = problem.reduce_to_columns(x_adv != x)
            if engine.capabilities.has_gradients and mask.sum(1).mean() > _MAX_QUERIED_COLUMN_COUNT:
                importance = engine.compute_gradients(x_adv, labels, False) * (x_adv - x)
            else:
                importance = _measure_importance(problem, x_adv, mask)
            x_adv = _keep_top_changes(problem, x_adv, np.nan_to_num(importance))
        runner.record_candidates(indices, x_adv, replaces=True)
