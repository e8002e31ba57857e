"""Tests whether horizontal flips preserve the data, as for photographs and not for digits."""

import numpy as np
import tensorflow as tf

from tfrobust.data.indexed_array import IndexedArray


def _compute_features(images: np.ndarray) -> np.ndarray:
    """Returns centered 16×16 thumbnails of unit norm, whose dot product is their correlation."""
    features = tf.image.resize(images, (16, 16), "area").numpy().reshape(len(images), -1)
    features -= features.mean(1, keepdims=True)
    return features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-9)


def _compute_unflipped_neighbour_rate(images: np.ndarray, mask: np.ndarray | float = 0.0) -> float:
    """Returns the fraction of images whose nearest neighbour is not a flipped image.

    `mask` is added to the similarities, so -inf excludes a pair.
    """
    features, max_similarities = _compute_features(images), []
    for candidates in (features, _compute_features(images[:, :, ::-1])):
        similarity = features @ candidates.T + mask
        np.fill_diagonal(similarity, -np.inf)
        max_similarities.append(similarity.max(1))
    return float(np.mean(max_similarities[0] >= max_similarities[1]))


def is_flip_invariant(inputs: IndexedArray, labeled: IndexedArray, labels: np.ndarray) -> bool:
    """True only on evidence that flipped images are as likely as unflipped ones, in each class.

    An image's nearest neighbour is then flipped half of the time: among all `inputs`, and among
    the `labeled` images of its own class (which left and right arrows fail).
    """
    sample = inputs.sample(4000)
    if len(sample) < 500 or _compute_unflipped_neighbour_rate(sample) > 0.55:
        return False
    indices = np.random.default_rng(0).permutation(len(labels))[: len(sample)]
    same_class_mask = np.where(labels[indices, None] == labels[indices], 0, -np.inf)
    rate = _compute_unflipped_neighbour_rate(labeled[indices], same_class_mask)
    return rate < 0.55 + 0.5 / len(indices) ** 0.5
