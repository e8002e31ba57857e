"""Greedy attacks under L0, which add one edited column at a time."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, Problem
from tfrobust.attacks.rows import MAX_QUERY_VALUE_COUNT, RowAttack, RowProblem
from tfrobust.threats import ascent

_REFINED_FEATURE_COUNT, _REFINED_VALUE_COUNT = 2, 64


@dataclasses.dataclass(frozen=True)
class EditSearch(Attack):
    """Each edit is the best of `steps` that the gradient proposes. `loss` is `ce` or `margin`.

    With the margin to each target class, the result is exact on a linear model.
    """

    loss: str = "ce"

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        def compute_loss(x: tf.Tensor) -> tf.Tensor:
            if self.loss == "ce":
                return losses.compute_log_odds(problem.logits_fn(x), problem.labels)
            return problem.compute_target_margin(problem.logits_fn(x))

        return ascent.search_edits(compute_loss, problem.region, problem.steps, problem.rng)


def create_value_grid(problem: RowProblem, value_count: int) -> np.ndarray:
    """Returns the sorted values to try, as (features, `value_count`), with both ends of each range.

    Under known trees they are the thresholds. Otherwise they are every integer of a short range,
    or evenly spaced values and, for heavy tails, the rows' quantiles.
    """
    low, high = (
        np.where(problem.editable_mask, limit, np.nan) for limit in (problem.low, problem.high)
    )
    low, high = np.nan_to_num([np.fmin.reduce(low), np.fmax.reduce(high)]).astype(float)
    if problem.trees is None:
        levels = np.linspace(0, 1, value_count // 3 + 2)[1:-1]
        spaced = np.linspace(low, high, value_count - len(levels))
        grid = np.sort(np.concatenate([spaced, np.quantile(problem.x, levels, 0)]), 0)
        is_short = problem.integer & (high - low <= value_count - 1)
        return np.where(is_short, low + np.arange(value_count)[:, None], grid).T
    rows, below = [], problem.trees.get_split_values()[0]
    for feature, ends in enumerate(zip(low, high, strict=True)):
        values = np.unique([*ends, *np.clip(below[problem.trees.features == feature], *ends)])
        rows.append(values[np.linspace(0, len(values) - 1, value_count).round().astype(int)])
    return np.array(rows)


def count_scan_queries(problem: RowProblem, value_count: int) -> int:
    """Returns the queries of `scan_edits` for a row that has the widest range in every feature."""
    features = np.flatnonzero(problem.editable_mask.any(0))
    rows = (problem.high - problem.low).argmax(0)[features]
    grid = create_value_grid(problem, value_count)[features]
    values = problem.make_valid(rows[:, None], features[:, None], grid, np.False_)
    refinement_count = _REFINED_FEATURE_COUNT * _REFINED_VALUE_COUNT
    return int(np.count_nonzero(np.diff(values, prepend=np.nan))) + refinement_count


def scan_edits(
    problem: RowProblem,
    base: np.ndarray,
    cell_mask: np.ndarray,
    value_count: int,
    min_refined_margins: np.ndarray | float = -np.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """Tries `value_count` values in each cell of `cell_mask`, one edit of `base` at a time.

    The best features of a row that no edit flips get a finer grid, if their margins reach
    `min_refined_margins`. Returns the highest margin of each cell,
    which is -inf if the cell was not tried, and the value that gives it.
    """
    best_margins, best_values = np.full(base.shape, -np.inf, np.float32), base.copy()

    def scan_cells(mask: np.ndarray, grid: np.ndarray) -> None:
        cells, chunk_size = np.argwhere(mask), max(MAX_QUERY_VALUE_COUNT // grid.size, 1)
        for start in range(0, len(cells), chunk_size):
            rows, features = cells[start : start + chunk_size].T
            values = problem.make_valid(rows[:, None], features[:, None], grid[features], np.False_)
            distinct = np.nonzero(np.diff(values, prepend=np.nan))
            candidates, indices = base[rows[distinct[0]]], np.arange(len(distinct[0]))
            problem.write_values(candidates, indices, features[distinct[0]], values[distinct])
            margins = np.full(values.shape, -np.inf, np.float32)
            margins[distinct] = problem.compute_margins(candidates, rows[distinct[0]])
            is_better = margins.max(1) > best_margins[rows, features]
            improved = rows[is_better], features[is_better]
            best_margins[improved] = margins.max(1)[is_better]
            best_values[improved] = values[is_better, margins.argmax(1)[is_better]]

    cell_mask = cell_mask & problem.editable_mask
    scan_cells(cell_mask, create_value_grid(problem, value_count))
    if value_count < _REFINED_VALUE_COUNT:
        cell_mask &= (problem.low < problem.high) & (best_margins.max(1, keepdims=True) <= 0)
        cell_mask &= best_margins >= min_refined_margins
        ranks = np.where(cell_mask, -best_margins, np.inf).argsort(1).argsort(1)
        refined_mask = cell_mask & (ranks < _REFINED_FEATURE_COUNT)
        scan_cells(refined_mask, create_value_grid(problem, _REFINED_VALUE_COUNT))
    return best_margins, best_values


@dataclasses.dataclass(frozen=True)
class ColumnSearch(RowAttack):
    """Each edit is the best of every category, and of `steps` values of every numeric column."""

    def find_candidates(
        self, problem: RowProblem, steps: int, rng: np.random.Generator
    ) -> np.ndarray:
        x_adv, rows = problem.x.copy(), np.arange(len(problem.x))
        best_margins = problem.compute_margins(x_adv, rows)
        for _ in range(int(problem.threat.epsilon)):
            edited_mask = problem.reduce_to_columns(x_adv != problem.x)[:, problem.columns]
            cell_mask = ~edited_mask & (best_margins <= 0)[:, None]
            margins, values = scan_edits(problem, x_adv, cell_mask, steps)
            improved = np.flatnonzero(margins.max(1) > best_margins)
            features = margins[improved].argmax(1)
            problem.write_values(x_adv, improved, features, values[improved, features])
            best_margins[improved] = margins[improved, features]
        return x_adv
