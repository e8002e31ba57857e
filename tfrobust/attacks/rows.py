"""The interface of attacks that edit rows in NumPy, by queries alone."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.attacks.base import BaseAttack
from tfrobust.models.trees import Trees
from tfrobust.threats import L0, Ball

MAX_QUERY_VALUE_COUNT = 2**22  # in the rows of one call of the model


def compute_margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the largest other logit minus the label's: positive if the prediction differs."""
    is_label = np.arange(logits.shape[1]) == labels[:, None]
    margins = np.where(is_label, -np.inf, logits).max(1) - logits[is_label]
    margins = np.where(logits.argmax(1) != labels, np.maximum(margins, 1e-30), margins)
    return np.nan_to_num(margins, nan=1e-30)


class RowProblem:
    """A batch to attack, flattened to (rows, features), with the valid values of each cell.

    Attributes:
        low: The lowest value that an edit can give each cell. `high` is the highest.
        editable_mask: Whether each cell has a valid edit.
        columns: For each feature, the index of the first feature of its column.
        trees: The model's splits, if they are known.
    """

    def __init__(
        self,
        logits_fn: Callable[[np.ndarray], np.ndarray],
        threat: Ball,
        x: np.ndarray,
        labels: np.ndarray,
        trees: Trees | None = None,
    ) -> None:
        self.threat, self.labels, self.trees = threat, labels, trees
        self._logits_fn, self.shape = logits_fn, x.shape[1:]
        self.x, region = x.reshape(len(x), -1), threat.create_region(tf.constant(x))
        self.scale, self.integer, marks = (
            np.broadcast_to(array, self.shape).ravel()
            for array in (threat.limits.scale, threat.integer, threat.missing_marks)
        )
        arrays = threat.get_region_arrays()
        self.columns = arrays.get("columns", np.arange(self.x.shape[1]))
        self._reset_values = arrays.get("reset_values", 0)
        self._is_grouped = np.bincount(self.columns)[self.columns] > 1
        self._origin = np.where(np.roll(marks & (self.x > 0), -1, 1), 0, self.x)  # of integer steps
        if isinstance(threat, L0):
            self.low, self.high = region.edit_low.numpy(), region.edit_high.numpy()
            self.editable_mask = region.editable_mask.numpy()
            return
        low, high = (limit.numpy().reshape(self.x.shape) for limit in (region.low, region.high))
        max_change = np.float32(threat.epsilon) * self.scale
        self.low = np.where(self.integer, low, np.maximum(low, self.x - max_change))
        self.high = np.where(self.integer, high, np.minimum(high, self.x + max_change))
        self.editable_mask = self.low < self.high

    def compute_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `low` and `high` as they would be at an unlimited radius."""
        region = self.threat.create_region(tf.constant(self.x.reshape(-1, *self.shape)), 1e6)
        return region.low.numpy().reshape(self.x.shape), region.high.numpy().reshape(self.x.shape)

    def compute_margins(self, candidates: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Queries the model on `candidates`, which derive from the examples at `rows`."""
        if not len(rows):
            return np.zeros(0, np.float32)
        logits, labels = self._logits_fn(candidates.reshape(-1, *self.shape)), self.labels[rows]
        return compute_margins(logits, labels)

    def make_valid(
        self,
        rows: np.ndarray,
        features: np.ndarray,
        values: np.ndarray,
        rounds_up: np.ndarray | np.bool_,
    ) -> np.ndarray:
        """Rounds the values of integer features, and clips all to their cells' ranges."""
        origin = self._origin[rows, features].astype(float)
        rounded = origin + np.where(rounds_up, np.ceil(values - origin), np.floor(values - origin))
        values = np.where(self.integer[features], rounded, values).astype(np.float32)
        return np.clip(values, self.low[rows, features], self.high[rows, features])

    def write_values(
        self, candidates: np.ndarray, indices: np.ndarray, features: np.ndarray, values: np.ndarray
    ) -> None:
        """Edits `candidates[indices]` in place. Resets the other features of each column."""
        grouped = self._is_grouped[features]
        rows, column_mask = indices[grouped], self.columns == self.columns[features[grouped], None]
        candidates[rows] = np.where(column_mask, self._reset_values, candidates[rows])
        candidates[indices, features] = values

    def reduce_to_columns(self, mask: np.ndarray) -> np.ndarray:
        """Returns, at the first feature of each column, whether `mask` is true in that column."""
        indices, features = np.nonzero(mask)
        column_mask = np.zeros_like(mask)
        column_mask[indices, self.columns[features]] = True
        return column_mask


@dataclasses.dataclass(frozen=True)
class RowAttack(BaseAttack):
    """Runs outside the graph, through `find_candidates`."""

    uses_gradients = False

    def create_problem(self, *arguments: Any) -> Any:
        """Takes the arguments of `RowProblem`, and returns that of `find_candidates`."""
        return RowProblem(*arguments)

    @abc.abstractmethod
    def find_candidates(
        self, problem: RowProblem, steps: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns one candidate for each row of `problem.x`."""
