"""A sum of non-negative weights of character n-grams, in stock Keras layers, and its worst case.

Added text cannot lower such a score. An edit removes at most the n-grams that cover one position,
and replacing that position by `BREAK` adds none, so the worst case is a choice of positions.
"""

import sys
import weakref

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from tfrobust.modalities.text.folding import BREAK, BREAK_CODE_POINT, DROPPED, get_folding_table

NETWORK_NAME = "ngrams"
BUCKET_COUNT = 2**17  # Bucket 0 is that of an n-gram which does not exist.
_MAX_SIZE = 5  # The sizes are from 2 to this.
_MULTIPLIER = 16_001  # Its product with a hash fits int32.
_SYMBOL_RANGE = 2**21
_FOLDING, _WEIGHTS, _CONTRIBUTIONS, _OUTPUT = "folding", "weights", "contributions", "logits"
_INITIAL_BIAS = 2.0
_contribution_models: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _add_folding(code_points: KerasTensor) -> KerasTensor:
    """Returns the symbols, with the dropped ones moved to the end."""
    table = layers.Embedding(sys.maxunicode + 1, 1, "zeros", trainable=False, name=_FOLDING)
    symbols = ops.cast(table(ops.clip(code_points, 0, sys.maxunicode))[..., 0], "int64")
    table.set_weights([get_folding_table()[:, None]])
    is_kept = ops.cast(ops.not_equal(symbols, DROPPED), "int64")
    ranks = ops.cumsum(is_kept, 1) + (1 - is_kept) * 2**30
    return ops.cast(ops.sort(ranks * _SYMBOL_RANGE + symbols, 1) % _SYMBOL_RANGE, "int32")


def add_hashing(code_points: KerasTensor) -> KerasTensor:
    """Returns the bucket of the n-gram of each size at each position, as (N, length, sizes)."""
    symbols, modulus = _add_folding(code_points), BUCKET_COUNT - 1
    padded = ops.pad(symbols, [[0, 0], [0, _MAX_SIZE]])
    hashes, exists, buckets = symbols % modulus, symbols > BREAK, []
    for offset in range(1, _MAX_SIZE):
        last = padded[:, offset : offset - _MAX_SIZE]
        hashes, exists = (hashes * _MULTIPLIER + last) % modulus, exists & (last > BREAK)
        buckets.append((hashes + 1) * ops.cast(exists, "int32"))
    return ops.stack(buckets, 2)


def build_ngram_network(positive_class: int) -> keras.Model:
    """Maps int32 code points (N, length), padded with 0, to two logits."""
    inputs = keras.Input((None,), dtype="int32", name="code_points")
    buckets = add_hashing(inputs)
    weights = layers.Embedding(
        BUCKET_COUNT, 1, "zeros", embeddings_constraint=keras.constraints.NonNeg(), name=_WEIGHTS
    )(buckets)
    factors = [weights[..., 0], ops.cast(buckets > 0, "float32")]
    total = ops.sum(layers.Multiply(name=_CONTRIBUTIONS)(factors), (1, 2))
    output = layers.Dense(2, name=_OUTPUT)
    logits = output(ops.expand_dims(total, 1))
    kernel = np.eye(2)[[positive_class]]
    output.set_weights([kernel, -_INITIAL_BIAS * kernel[0]])
    output.kernel.trainable = False
    return keras.Model(inputs, logits, name=NETWORK_NAME)


def get_positive_class(network: keras.Model) -> int:
    """Returns the class whose logit no added text lowers."""
    return int(np.argmax(network.get_layer(_OUTPUT).kernel))


def is_verifiable(network: keras.Model) -> bool:
    if getattr(network, "name", None) != NETWORK_NAME:
        return False
    table, weights = (network.get_layer(x).get_weights()[0] for x in (_FOLDING, _WEIGHTS))
    # A table from another release of Unicode's data must still equate all that this one does.
    symbols = get_folding_table()
    _, first_indices, inverse = np.unique(symbols, return_index=True, return_inverse=True)
    is_invariant = np.array_equal(table[first_indices][inverse], table) and table[0] == DROPPED
    return bool(is_invariant and table[BREAK_CODE_POINT] == BREAK and weights.min() >= 0)


def get_contribution_model(network: keras.Model) -> keras.Model:
    """Returns the model that gives the code points' symbols, and the weights of their n-grams."""
    if network not in _contribution_models:
        outputs = [network.get_layer(name).output for name in (_FOLDING, _CONTRIBUTIONS)]
        _contribution_models[network] = keras.Model(network.input, outputs)
    return _contribution_models[network]


def _shift_right(values: np.ndarray, distance: int) -> np.ndarray:
    return np.pad(values, [(0, 0), (distance, 0)])[:, : values.shape[1]]


def find_worst_positions(contributions: np.ndarray, edit_count: int) -> np.ndarray:
    """Returns the (N, `edit_count`) positions, some maybe equal, that cover the most weight.

    `contributions` are the weights of the n-grams by start and size, as (N, length, sizes).
    """
    # gains[d][:, p] is the weight that covers p and starts at most d positions before it.
    starts = [contributions[..., max(d - 1, 0) :].sum(2, float) for d in range(_MAX_SIZE)]
    gains = np.cumsum([_shift_right(values, d) for d, values in enumerate(starts)], 0)
    # totals[j][:, p] is the most weight that j + 1 edits cover, of which the last is at p.
    totals = [gains[-1]]
    for _ in range(edit_count - 1):
        options = [_shift_right(totals[-1], d + 1) + gains[d] for d in range(_MAX_SIZE - 1)]
        distant = _shift_right(np.maximum.accumulate(totals[-1], 1), _MAX_SIZE) + gains[-1]
        totals.append(np.max([*options, distant], 0))

    rows, positions = np.arange(len(contributions))[:, None], [totals[-1].argmax(1)[:, None]]
    for previous in totals[-2::-1]:
        distances = positions[-1] - np.arange(contributions.shape[1])
        values = previous + gains[np.clip(distances, 1, _MAX_SIZE) - 1, rows, positions[-1]]
        positions.append(np.where(distances > 0, values, -1).argmax(1)[:, None])
    return np.concatenate(positions, 1)
