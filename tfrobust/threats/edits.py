"""The geometry of L0 around a batch of rows: a few columns, each set to any valid value.

An edit is a feature and a value. It resets the other features of that column: a category or a
missing mark to 0, and a number to its fill value. So a cell is emptied by setting its mark to 1, or
its current category to 0. δ is in input units.
"""

import tensorflow as tf

from tfrobust.threats.regions import BallRegion, find_missing_values, round_down
from tfrobust.utils import rowwise
from tfrobust.utils.rng import StatelessRng


class L0Region(BallRegion):
    """At most `radius` edits of each row.

    Args:
        columns: For each feature, the index of the first feature of its column.
        one_hot: Whether each feature is a category.
        settable_marks: Whether each feature is a missing mark that an edit can set.
        reset_values: Each feature's value after an edit of another feature of its column.
            `Region` has the other arguments.

    Attributes:
        edit_low: The lowest value that an edit can give each feature of each row.
        edit_high: The highest such value. For a category or a mark, both are its complement.
        editable_mask: Whether each feature of each row has a valid edit.
    """

    def __init__(
        self,
        x: tf.Tensor,
        radius: tf.Tensor,
        low: tf.Tensor,
        high: tf.Tensor,
        scale: tf.Tensor,
        *,
        integer: tf.Tensor | bool = False,
        increase_only: tf.Tensor | bool = False,
        decrease_only: tf.Tensor | bool = False,
        missing_marks: tf.Tensor | bool = False,
        columns: tf.Tensor | None = None,
        one_hot: tf.Tensor | bool = False,
        settable_marks: tf.Tensor | bool = False,
        reset_values: tf.Tensor | float = 0.0,
    ) -> None:
        self._columns, self._integer_mask = columns, integer
        self._missing_marks, self._reset_values = missing_marks, reset_values
        self._is_indicator = is_indicator = tf.logical_or(one_hot, missing_marks)
        missing_mask = find_missing_values(x, missing_marks)
        self._origin = origin = tf.where(missing_mask, 0.0, x)  # of the integer steps
        low = tf.where(increase_only & ~missing_mask, tf.maximum(low, x), low)
        high = tf.where(decrease_only & ~missing_mask, tf.minimum(high, x), high)
        integer_low, integer_high = (
            origin - round_down(origin - low),
            origin + round_down(high - origin),
        )
        low = tf.where(integer, tf.maximum(integer_low, low), low)
        high = tf.where(integer, tf.minimum(integer_high, high), high)
        low, high = (tf.where(is_indicator, tf.cast(x != 1, x.dtype), v) for v in (low, high))
        is_unchanged = (low == x) & (high == x) & ~missing_mask
        is_mutable = tf.where(missing_marks, settable_marks & (x == 0), scale > 0)
        self.editable_mask = is_mutable & (low <= high) & ~is_unchanged
        self.edit_low, self.edit_high = (tf.where(self.editable_mask, v, x) for v in (low, high))
        box = (
            tf.where(self._is_indicator, 0.0, self.edit_low),
            tf.where(self._is_indicator, 1.0, self.edit_high),
        )
        super().__init__(x, round_down(radius), *box, tf.constant(1.0))

    def _sum_by_column(self, values: tf.Tensor) -> tf.Tensor:
        """Returns, at each feature, the sum over the features of its column."""
        if self._columns is None:
            return values
        sums = tf.math.unsorted_segment_sum(tf.transpose(values), self._columns, self.x.shape[1])
        return tf.transpose(tf.gather(sums, self._columns))

    def expand_to_columns(self, mask: tf.Tensor) -> tf.Tensor:
        """Returns whether `mask` is true for any feature of each feature's column."""
        return self._sum_by_column(tf.cast(mask, tf.float32)) > 0

    def _make_valid(self, values: tf.Tensor) -> tf.Tensor:
        rounded = tf.where(
            self._integer_mask, self._origin + tf.round(values - self._origin), values
        )
        return tf.minimum(tf.maximum(rounded, self.edit_low), self.edit_high)

    def create_edits(self, selected_mask: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Returns the δ that sets the selected features, at most one in a column, to `values`."""
        selected_mask &= self.editable_mask
        others = tf.where(self.expand_to_columns(selected_mask), self._reset_values, self.x)
        return tf.where(selected_mask, self._make_valid(values), others) - self.x

    def apply_perturbation(self, delta: tf.Tensor) -> tf.Tensor:
        x_adv = self.x + delta
        is_number = self.expand_to_columns(delta != 0) & ~self._is_indicator
        missing_mask = find_missing_values(x_adv, self._missing_marks)
        numbers = tf.where(missing_mask, self._reset_values, self._make_valid(x_adv))
        return tf.where(is_number, numbers, x_adv)

    def estimate_gains(self, gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each feature's best value for a linear function, and that function's increase."""
        values = tf.where(gradient > 0, self.edit_high, self.edit_low)
        reset_gains = gradient * (self._reset_values - self.x)
        other_gains = self._sum_by_column(reset_gains) - reset_gains
        return values, gradient * (values - self.x) + other_gains

    def sample_values(self, rng: StatelessRng) -> tf.Tensor:
        """Returns a value for each feature: either end of its range, or one between them."""
        fractions = tf.clip_by_value(rng.uniform(self.x.shape[1:], -0.5, 1.5), 0.0, 1.0)
        return self._make_valid(self.edit_low + fractions * (self.edit_high - self.edit_low))

    @staticmethod
    def select_best_feature(scores: tf.Tensor, available_mask: tf.Tensor) -> tf.Tensor:
        """Returns a mask of each row's available feature with the highest score, if it has one."""
        indices = tf.argmax(tf.where(available_mask, scores, tf.float32.min), 1, tf.int32)
        return (indices[:, None] == tf.range(scores.shape[1])) & available_mask

    def _create_best_edits(self, values: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        """Returns the δ of the `radius` columns with the highest positive scores."""

        def add_feature(t: tf.Tensor, selected_mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            available_mask = self.editable_mask & (scores > 0) & (t < self.radius)
            available_mask &= ~self.expand_to_columns(selected_mask)
            best_mask = self.select_best_feature(scores, available_mask)
            return t + 1, tf.ensure_shape(selected_mask | best_mask, selected_mask.shape)

        start = tf.constant(0.0), tf.zeros_like(self.x, tf.bool)
        _, mask = tf.while_loop(lambda t, _: t < tf.reduce_max(self.radius), add_feature, start)
        return self.create_edits(mask, values)

    @staticmethod
    def compute_norm(delta: tf.Tensor) -> tf.Tensor:
        """Counts changed features. `L0.count_edits` counts columns."""
        return rowwise.sum_features(tf.cast(delta != 0, tf.float32))

    def project(self, delta: tf.Tensor) -> tf.Tensor:
        """Keeps the edits that are largest relative to their feature's range."""
        sizes = tf.math.divide_no_nan(tf.abs(delta), self.high - self.low)
        sizes = tf.where(find_missing_values(delta - 0.5, self._missing_marks), 0.0, sizes)
        # A change of category clears one feature and sets another, which must rank higher.
        indicator_scores = tf.where(self.x == 1, -0.99 * delta, delta)
        scores = tf.where(self._is_indicator, indicator_scores, sizes)
        return self._create_best_edits(self.x + delta, scores)

    def sample_start(self, rng: StatelessRng) -> tf.Tensor:
        scores = rng.fold_in("features").uniform(self.x.shape[1:])
        return self._create_best_edits(self.sample_values(rng), scores)

    def maximize_linear(self, gradient: tf.Tensor) -> tf.Tensor:
        return self._create_best_edits(*self.estimate_gains(gradient))

    def take_step(
        self, t: tf.Tensor, delta: tf.Tensor, gradient: tf.Tensor, step_size: float | tf.Tensor
    ) -> tf.Tensor:
        return self.maximize_linear(gradient)
