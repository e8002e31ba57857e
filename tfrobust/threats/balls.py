"""Threats that bound the norm of the perturbation."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust.threats import edits, regions
from tfrobust.threats.base import Threat
from tfrobust.threats.radius import validate_radius
from tfrobust.utils.errors import InputError


@dataclasses.dataclass(frozen=True)
class Ball(Threat):
    """Any perturbation whose norm is at most `epsilon`."""

    epsilon: float

    norm: ClassVar[str]
    order: ClassVar[float]
    norm_factor: ClassVar[float]  # a typical radius on images, relative to L∞
    region_type: ClassVar[type[regions.BallRegion]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.epsilon < math.inf:
            raise InputError(
                f"epsilon must be a finite number, zero or more, such as 8/255; got {self.epsilon}."
            )

    @property
    def radius(self) -> float:
        return float(self.epsilon)

    def get_cache_key(self) -> list[object]:
        """Returns values that are equal only for equal threats."""
        arrays = self.get_region_arrays()
        return [self.norm, self.epsilon, *arrays, *arrays.values()]

    def measure_perturbation(self, x: np.ndarray, x_adv: np.ndarray) -> float:
        """Returns the least radius at which the one example `x_adv` is within reach of `x`."""
        scale = self.limits.scale
        delta = (x_adv.astype(np.float64) - x) / np.where(scale > 0, scale, 1)
        return float(np.linalg.norm(delta.ravel(), self.order))

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        """Returns the radius beyond which the bounds alone limit the adversary."""
        low, high, scale = (np.broadcast_to(limit, shape).ravel() for limit in self.limits)
        mutable_mask = scale > 0
        return float(
            np.linalg.norm(
                np.append((high - low)[mutable_mask] / scale[mutable_mask], 0), self.order
            )
        )

    def validate_inputs(self, x: np.ndarray, name: str = "The inputs") -> None:
        super().validate_inputs(x, name)
        if not np.any(self.scale):
            raise InputError(
                "`scale` must have a positive entry; got all zeros, so every feature is frozen."
            )
        self._validate_radius(x)

    def _validate_radius(self, x: np.ndarray) -> None:
        self._validate_max_radius(x.shape[1:])
        low, high, scale = self.limits
        is_movable = (scale > 0) & ~(np.asarray(self.integer) & (self.epsilon * scale < 1 - 1e-6))
        if self.epsilon and not is_movable.any():
            raise InputError(
                f"epsilon={self.epsilon:g} is less than one integer step of every mutable feature, "
                "so any model would seem robust. Raise it, or use --norm=l0."
            )
        x = self.convert_inputs(x).numpy()
        validate_radius(self.epsilon, self.norm_factor, x, high - low, scale)

    def _validate_max_radius(self, shape: tuple[int, ...]) -> None:
        if self.epsilon > (diameter := self.compute_diameter(shape)):
            raise InputError(
                f"epsilon={self.epsilon:g} is more than the whole range of the inputs "
                f"({diameter:g}). Pixels are on the [0, 1] scale: did you mean "
                f"{self.epsilon:g}/255?"
            )

    def _find_missing_values(self, x: np.ndarray) -> np.ndarray:
        return np.roll(np.asarray(self.missing_marks) & (x > 0), -1, axis=1)

    def _satisfies_constraints(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Returns whether each feature's change is an integer or one-sided where it must be."""
        change = x_adv.astype(np.float64) - x
        rounding_error = 2 * np.spacing(np.maximum(np.abs(x), np.abs(x_adv)))
        return ~(
            (np.asarray(self.integer) & (np.abs(change - np.rint(change)) > rounding_error))
            | (np.asarray(self.increase_only) & (change < 0))
            | (np.asarray(self.decrease_only) & (change > 0))
        )

    def contains(self, x: np.ndarray, x_adv: np.ndarray, radius: float) -> np.ndarray:
        """Returns whether each row of `x_adv` is allowed, up to float32 rounding error."""
        low, high, scale = self.limits
        distance = np.abs(x_adv.astype(np.float64) - x)
        rounding_error = np.spacing(np.maximum(np.abs(x), np.abs(x_adv)))
        delta = np.maximum(distance - rounding_error, 0) / np.where(scale > 0, scale, 1)
        valid_mask = (x_adv >= np.minimum(low, x)) & (x_adv <= np.maximum(high, x))
        valid_mask &= (scale > 0) | (distance == 0)
        if self.constraints:
            valid_mask &= self._satisfies_constraints(x, x_adv)
            valid_mask &= ~self._find_missing_values(x) | (distance == 0)
        norms = np.linalg.norm(delta.reshape(len(x), -1), self.order, axis=1)
        return valid_mask.reshape(len(x), -1).all(axis=1) & (norms <= radius * (1 + 1e-5))


@dataclasses.dataclass(frozen=True)
class Linf(Ball):
    """Every feature may change by at most `epsilon`."""

    norm = "linf"
    order = math.inf
    norm_factor = 1.0
    region_type = regions.LinfRegion

    def __post_init__(self) -> None:
        super().__post_init__()
        if not any(limit.ndim for limit in self.limits) and self.scale:
            self._validate_max_radius((1,))


@dataclasses.dataclass(frozen=True)
class L2(Ball):
    """The input may change by a Euclidean distance of at most `epsilon`."""

    norm = "l2"
    order = 2
    norm_factor = 10.0
    region_type = regions.L2Region


@dataclasses.dataclass(frozen=True)
class EditThreat(Ball):
    """At most `epsilon` discrete edits. Gradients may rank edits, but no small step exists."""

    is_continuous = False

    def count_edits(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Returns the number of edits from each example of `x` to that of `x_adv`."""
        raise NotImplementedError

    def measure_perturbation(self, x: np.ndarray, x_adv: np.ndarray) -> float:
        return float(self.count_edits(x[None], x_adv[None])[0])


@dataclasses.dataclass(frozen=True)
class StructuredThreat(EditThreat):
    """Edits that no region of numbers describes. The threat brings its own search and its proof.

    Attributes:
        search: The `RowAttack` that replaces every other attack, under `search_name`.
    """

    search: ClassVar[Any]
    search_name: ClassVar[str]

    def adapt_evaluation(self, model: Any, x: Any) -> tuple[Any, Any, Self]:
        """Returns a model that a `Classifier` accepts, an `IndexedArray`, and their threat."""
        raise NotImplementedError

    def trim_inputs(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a batch without the padding that none of its examples needs."""
        return x

    def find_worst_inputs(self, network: Any, x: tf.Tensor, radii: tf.Tensor) -> tf.Tensor:
        """Returns the exact worst case of the attacked class, on a network that is made for it."""
        raise NotImplementedError

    def verify_predictions(self, x: np.ndarray, predictions: np.ndarray) -> np.ndarray | None:
        """Returns the predictions that are proved stable, or None if the model allows no proof."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class L0(EditThreat):
    """Any `epsilon` columns of a row may change, each to any value within its bounds.

    An input may lie outside the bounds. `scale` only distinguishes mutable features (positive) from
    frozen ones (zero). An edit can fill a missing value, which clears its mark. It can also empty a
    cell that has a mark, whatever its bounds, unless the column changes in one direction only.

    Attributes:
        categories: For each one-hot feature, a non-negative id that the features of its column
            share; -1 for the others. An edit sets such a column to any one category, or to all
            zeros: an empty cell, or a category that has no feature.
    """

    categories: ArrayLike = dataclasses.field(default=-1, kw_only=True, repr=False)

    norm = "l0"
    order = 0
    region_type = edits.L0Region

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high, scale = self.limits
        is_indicator = (np.asarray(self.categories) >= 0) | np.asarray(self.missing_marks)
        if np.any((scale > 0) & ~is_indicator & ~np.isfinite(high - low)):
            raise InputError(
                "L0 needs finite bounds for every mutable feature, such as "
                f"bounds=(x.min(0), x.max(0)); got {self.bounds}."
            )

    def get_region_arrays(self) -> dict[str, np.ndarray]:
        arrays = super().get_region_arrays()
        categories, marks = np.broadcast_arrays(self.categories, self.missing_marks)
        if (categories >= 0).any() or marks.any():
            arrays |= {
                "columns": self._get_columns(len(marks)),
                "one_hot": categories >= 0,
                "settable_marks": self._get_settable_marks(len(marks)),
                "reset_values": np.where(np.roll(marks, -1), self.fill_values, 0).astype("f"),
            }
        return arrays

    def _get_settable_marks(self, feature_count: int) -> np.ndarray:
        """Returns whether each feature is the missing mark of a column that an edit can empty."""
        is_one_sided = np.logical_or(self.increase_only, self.decrease_only)
        can_be_emptied = np.broadcast_to((self.limits.scale > 0) & ~is_one_sided, feature_count)
        return np.asarray(self.missing_marks) & np.roll(can_be_emptied, 1)

    def _get_columns(self, feature_count: int) -> np.ndarray:
        """Returns, for each feature, the index of the first feature of its column."""
        categories = np.broadcast_to(self.categories, feature_count)
        _, first_indices, inverse = np.unique(categories, return_index=True, return_inverse=True)
        numeric_indices = np.arange(feature_count) - np.asarray(self.missing_marks)
        return np.where(categories >= 0, first_indices[inverse], numeric_indices).astype(np.int32)

    def _sum_by_column(self, values: np.ndarray) -> np.ndarray:
        """Returns each column's sum at the index of its first feature, and zeros elsewhere."""
        sums = np.zeros(values.shape)
        np.add.at(sums.T, self._get_columns(values.shape[1]), values.T)
        return sums

    def count_edits(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Returns the number of columns in which each row of `x_adv` differs from that of `x`."""
        return np.count_nonzero(self._sum_by_column(x_adv != x), axis=1)

    def compute_diameter(self, shape: tuple[int, ...]) -> float:
        mutable_mask = np.broadcast_to(self.limits.scale > 0, shape)
        return float(len(np.unique(self._get_columns(shape[0])[mutable_mask])))

    def _validate_bounds(self, x: np.ndarray, name: str) -> None:
        if x.ndim != 2:
            raise InputError(f"L0 is for rows. {name} have the shape {x.shape[1:]}.")

    def _validate_radius(self, x: np.ndarray) -> None:
        column_count = self.compute_diameter(x.shape[1:])
        if self.epsilon % 1 or self.epsilon > column_count:
            raise InputError(
                "Under L0, epsilon is the number of edited columns: an integer of at most "
                f"{column_count:g}, the mutable columns; got {self.epsilon:g}."
            )

    def contains(self, x: np.ndarray, x_adv: np.ndarray, radius: float) -> np.ndarray:
        low, high, scale = self.limits
        columns, changed_mask = self._get_columns(x.shape[1]), x_adv != x
        edited_mask = self._sum_by_column(changed_mask)[:, columns] > 0
        # A missing value has no direction, and becomes an integer where changes must be integers.
        origin = np.where(self._find_missing_values(x), x_adv - x_adv % 1, x)
        origin = np.where(self._find_missing_values(x) & ~np.asarray(self.integer), x_adv, origin)
        is_valid_number = (x_adv >= low) & (x_adv <= high) & (scale > 0)
        is_valid_number &= self._satisfies_constraints(origin, x_adv)
        is_valid_mark = (x_adv == 0) | ((x_adv == 1) & self._get_settable_marks(x.shape[1]))
        category_counts = self._sum_by_column(x_adv)[:, columns]
        is_valid_category = np.isin(x_adv, (0, 1)) & (category_counts <= 1)
        # The new category must be mutable; in an emptied cell, the previous one.
        is_valid_category &= (scale > 0) | (np.where(category_counts, x_adv, x) == 0)
        valid_mask = np.select(
            [
                ~edited_mask,
                np.asarray(self.missing_marks),
                np.asarray(self.categories) >= 0,
                self._find_missing_values(x_adv),
            ],
            [True, is_valid_mark, is_valid_category, x_adv == np.asarray(self.fill_values, "f")],
            is_valid_number,
        )
        return valid_mask.all(axis=1) & (self.count_edits(x, x_adv) <= radius * (1 + 1e-5))


BALLS: dict[str, type[Ball]] = {ball.norm: ball for ball in (Linf, L2, L0)}
