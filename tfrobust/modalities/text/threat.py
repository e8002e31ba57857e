"""The threat on text."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.data.indexed_array import IndexedArray
from tfrobust.modalities.text import network as ngrams
from tfrobust.modalities.text.arrays import TextArray, get_texts, validate_lengths
from tfrobust.modalities.text.filters import NetworkFilter, StringFilter
from tfrobust.modalities.text.folding import BREAK_CODE_POINT, DROPPED, fold_code_points
from tfrobust.modalities.text.search import ADDED_LENGTH, TextSearch
from tfrobust.threats import StructuredThreat
from tfrobust.utils.errors import InputError

MAX_EDIT_COUNT = 50
_MAX_WORD_COUNT, _MAX_WORD_LENGTH, _WORD_SAMPLE_SIZE = 1000, 20, 2000
_MIN_MARGIN = 1e-3  # Added text changes the order of a float32 sum.


def _measure_distance(symbols: np.ndarray, other: np.ndarray) -> int:
    """Returns the least Levenshtein distance from `symbols` to any substring of `other`."""
    positions = np.arange(len(other) + 1)
    distances = np.zeros_like(positions)
    for symbol in symbols:
        replaced = np.append(distances[0] + 1, distances[:-1] + (other != symbol))
        distances = (
            np.minimum.accumulate(np.minimum(replaced, distances + 1) - positions) + positions
        )
    return int(distances.min())


def _break_positions(
    x: np.ndarray, symbols: np.ndarray, contributions: np.ndarray, edit_counts: np.ndarray
) -> np.ndarray:
    """All positive `edit_counts` must be equal."""
    x = x.copy()
    if len(rows := np.flatnonzero(edit_counts > 0)):
        positions = ngrams.find_worst_positions(contributions[rows], int(edit_counts.max()))
        raw_positions = np.argsort(symbols[rows, :, 0] == DROPPED, 1, kind="stable")
        x[rows[:, None], np.take_along_axis(raw_positions, positions, 1)] = BREAK_CODE_POINT
    return x


@dataclasses.dataclass(frozen=True)
class TextEdits(StructuredThreat):
    """Any `epsilon` characters are inserted, deleted or replaced, and any text is added around.

    Look-alikes, case and invisible characters are free. Inputs are strings, or code points.

    Attributes:
        words: What the search tries to add. `evaluate` takes the frequent words of its examples.
        network: The n-gram network under evaluation, whose worst edits the search starts from.
    """

    _: dataclasses.KW_ONLY
    bounds: Any = dataclasses.field(default=None, repr=False)
    words: Sequence[str] = dataclasses.field(default=(), repr=False)
    network: keras.Model | None = dataclasses.field(default=None, repr=False)

    norm = "edit"
    search = TextSearch()
    search_name = "text-search"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon % 1 or self.epsilon > MAX_EDIT_COUNT:
            raise InputError(
                "Under --norm=edit, --epsilon is the number of edited characters: an integer of at "
                f"most {MAX_EDIT_COUNT}, such as 3; got {self.epsilon:g}."
            )

    def validate_inputs(self, x: np.ndarray, name: str = "The inputs") -> None:
        if x.ndim != 2 or x.dtype.kind not in "iu":
            raise InputError(f"{name} must be strings, or integer code points as (N, length).")

    def count_edits(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        pairs = zip(map(fold_code_points, x), map(fold_code_points, x_adv), strict=True)
        return np.array([_measure_distance(*pair) for pair in pairs])

    def contains(self, x: np.ndarray, x_adv: np.ndarray, radius: float) -> np.ndarray:
        return self.count_edits(x, x_adv) <= radius

    def adapt_evaluation(self, model: Any, x: Any) -> tuple[Any, IndexedArray, "TextEdits"]:
        if isinstance(x, IndexedArray) or np.asarray(x[:1]).dtype.kind in "iu":
            texts = get_texts(x if isinstance(x, IndexedArray) else IndexedArray([np.asarray(x)]))
        else:
            texts = np.asarray(x, object).ravel()
        if not all(isinstance(text, str) for text in texts):
            raise InputError(
                "TextEdits takes one string for each example. Replace missing ones by ''."
            )
        x = TextArray.from_texts(texts, validate_lengths(texts, "the data") + ADDED_LENGTH)
        sample = texts[np.random.default_rng(0).permutation(len(texts))[:_WORD_SAMPLE_SIZE]]
        counts = collections.Counter(
            word for text in sample for word in dict.fromkeys(text.split())
        )
        words = [word for word, _ in counts.most_common() if len(word) <= _MAX_WORD_LENGTH]
        threat = dataclasses.replace(self, words=words[:_MAX_WORD_COUNT], network=None)
        if isinstance(model, keras.Model):
            network = model if ngrams.is_verifiable(model) else None
            return NetworkFilter(model), x, dataclasses.replace(threat, network=network)
        reads_code_points = isinstance(model, StringFilter) or hasattr(model, "input_shape")
        return model if reads_code_points else StringFilter(model, sample[:200]), x, threat

    def trim_inputs(self, x: tf.Tensor) -> tf.Tensor:
        columns = tf.range(tf.shape(x)[1]) * tf.cast(tf.reduce_any(x != 0, 0), tf.int32)
        return x[:, : tf.reduce_max(columns) + 1]

    def find_worst_inputs(self, network: keras.Model, x: tf.Tensor, radii: tf.Tensor) -> tf.Tensor:
        symbols, contributions = ngrams.get_contribution_model(network)(x)
        edit_counts = tf.broadcast_to(tf.math.ceil(radii - 1e-3), tf.shape(x)[:1])
        arrays = [x, symbols, contributions, edit_counts]
        return tf.ensure_shape(tf.numpy_function(_break_positions, arrays, x.dtype), x.shape)

    def apply_worst_edits(self, x: np.ndarray) -> np.ndarray:
        """Returns `x` with the edits that lower the score of `network` most, if there is one."""
        if self.network is None:
            return x
        trimmed = self.trim_inputs(tf.constant(x))
        edited = self.find_worst_inputs(self.network, trimmed, tf.constant(self.radius))
        return np.concatenate([edited, x[:, trimmed.shape[1] :]], 1)

    def verify_predictions(self, x: np.ndarray, predictions: np.ndarray) -> np.ndarray | None:
        if self.network is None:
            return None
        logits = self.network(self.trim_inputs(tf.constant(self.apply_worst_edits(x)))).numpy()
        label = ngrams.get_positive_class(self.network)
        return (predictions == label) & (logits[:, label] - logits[:, 1 - label] > _MIN_MARGIN)
