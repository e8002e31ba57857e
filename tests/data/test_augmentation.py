import numpy as np
import tensorflow as tf

from tfrobust.data import Augmentation
from tfrobust.data.indexed_array import as_indexed_array
from tfrobust.modalities.images.symmetry import is_flip_invariant
from tfrobust.utils.rng import StatelessRng


def test_shift_and_flip_only_move_pixels():
    x = tf.tile(tf.reshape(tf.range(64.0), [1, 8, 8, 1]), [200, 1, 1, 1])
    views = Augmentation(shift=1 / 8, flip=True)(x, StatelessRng(tf.constant([0, 0]), 200)).numpy()
    assert len(np.unique(views, axis=0)) == 3 * 3 * 2
    assert set(np.abs(views[:, 3, 3] - views[:, 3, 4]).ravel()) == {1}


def test_flip_invariance_needs_evidence_in_each_class(digits):
    x, y = digits
    assert not is_flip_invariant(as_indexed_array(x), as_indexed_array(x[:200]), y[:200])
    is_flipped = np.arange(len(x)) % 2
    mixed = np.where(is_flipped[:, None, None, None], x[:, :, ::-1], x)
    pool, labeled = as_indexed_array(mixed), as_indexed_array(mixed[:400])
    assert is_flip_invariant(pool, labeled, y[:400])
    assert not is_flip_invariant(pool, labeled, is_flipped[:400])  # The flip determines the class.
