"""The teacher for text: TF-IDF with logistic regression, which the pool improves."""

import functools
from collections.abc import Iterator

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from scipy import sparse, special
from sklearn import feature_extraction, linear_model, pipeline

from tfrobust.data import Splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.modalities.text.arrays import encode_texts, get_texts
from tfrobust.modalities.text.network import BUCKET_COUNT, add_hashing
from tfrobust.networks.calibration import Calibration
from tfrobust.training import negative_quantile
from tfrobust.training.teachers import TeacherContext, TeacherOutput, spreading
from tfrobust.training.teachers.plain import PlainModel, ignore_fit_warnings
from tfrobust.utils.progress import create_progress_bar

_MAX_FITTED_COUNT, _MAX_FITTED_LENGTH = 10_000, 1_000_000  # of labels, and likewise of the pool
_CHUNK_SIZE, _BATCH_SIZE = 8192, 256
_REGULARIZATION = 30.0  # scikit-learn's C
_SELF_TRAINING_SHARES = (0.5, 0.85)  # of each class in the pool
_MAX_LOG_ODDS_RATIO = 1.2
_LABEL_LOGIT = 8.0

Folds = list[tuple[np.ndarray, np.ndarray]]


@functools.cache
def _get_hashing_function() -> tf.types.experimental.PolymorphicFunction:
    inputs = keras.Input((None,), dtype="int32")
    model = keras.Model(inputs, add_hashing(inputs))
    return tf.function(lambda x: model(x), [tf.TensorSpec([None, None], tf.int32)], autograph=False)


def count_ngrams(texts: np.ndarray) -> sparse.csr_matrix:
    """Returns the (texts, buckets) counts of the student's n-grams."""
    order, blocks = np.argsort(list(map(len, texts))), []
    for start in range(0, len(texts), _BATCH_SIZE):
        buckets = _get_hashing_function()(encode_texts(texts[order[start : start + _BATCH_SIZE]]))
        buckets = np.sort(buckets.numpy().reshape(len(buckets), -1))
        columns, starts = buckets[buckets > 0], np.append(0, np.count_nonzero(buckets, 1).cumsum())
        shape = len(buckets), BUCKET_COUNT
        blocks.append(sparse.csr_matrix((np.ones(len(columns), "f"), columns, starts), shape))
        blocks[-1].sum_duplicates()
    return sparse.vstack(blocks, "csr")[np.argsort(order)]


def _limit_texts(texts: np.ndarray) -> np.ndarray:
    """Returns the first texts, within the limits of a fit."""
    lengths = np.cumsum(list(map(len, texts[:_MAX_FITTED_COUNT])))
    return texts[: np.searchsorted(lengths, _MAX_FITTED_LENGTH) + 1][:_MAX_FITTED_COUNT]


def _create_regression() -> linear_model.LogisticRegression:
    return linear_model.LogisticRegression(
        C=_REGULARIZATION, class_weight="balanced", solver="liblinear", dual=True, random_state=0
    )


class TextTeacher:
    """Adds the pool's surest texts of each class to the labels, in growing numbers.

    Attributes:
        validation_logits: Calibrated out-of-fold logits for `validation_labels`.
    """

    def __init__(self, splits: Splits, seed: int) -> None:
        rng, labels = np.random.default_rng(seed), splits.labeled.y
        # The first label of each class leads, so that the limits keep both classes.
        order = pd.unique(
            np.append(np.unique(labels, return_index=True)[1], rng.permutation(len(labels)))
        )
        self._texts = get_texts(splits.labeled.x.select(order[:_MAX_FITTED_COUNT]))
        self._labels = labels[order[: len(self._texts)]]
        pool = _limit_texts(get_texts(splits.pool.select(rng.permutation(len(splits.pool)))))
        counts = count_ngrams(np.append(self._texts, pool))
        self._weighting = feature_extraction.text.TfidfTransformer(sublinear_tf=True).fit(counts)
        features = self._weighting.transform(counts)
        self._features, self._pool = features[: len(self._texts)], features[len(self._texts) :]

        folds = spreading.create_folds(self._labels)
        self.validation_labels = self._labels[[index for _, rows in folds for index in rows]]
        fraction = self._estimate_pool_fraction(folds)
        self._regression = self._fit_regression(np.arange(len(self._labels)), fraction)
        logits = self._cross_validate(folds, fraction)[0][:, None] * [0, 1]
        self._calibration = Calibration.fit(logits, np.eye(2)[self.validation_labels], 0.3, 0.3)
        self.validation_logits = self._calibration.transform_logits(logits)

    def _cross_validate(self, folds: Folds, fraction: float | None) -> tuple[np.ndarray, float]:
        """Returns the out-of-fold scores, and the mean score of the pool."""
        scores, pool_means = [np.zeros(0)], []
        pool_mean = np.asarray(self._pool.sum(0)) / max(self._pool.shape[0], 1)
        for kept, held_out in folds:
            regression = self._fit_regression(kept, fraction)
            scores.append(regression.decision_function(self._features[held_out]))
            pool_means.append(regression.decision_function(pool_mean))
        return np.concatenate(scores), float(np.sum(pool_means) / max(len(folds), 1))

    def _estimate_pool_fraction(self, folds: Folds) -> float | None:
        """Returns the pool's fraction of class 1: the labels', unless the scores contradict it."""
        if not self._pool.shape[0] or len(set(self.validation_labels)) < 2:
            return None
        scores, pool_mean = self._cross_validate(folds, None)
        low, high = (scores[self.validation_labels == label].mean() for label in (0, 1))
        estimate = np.clip((pool_mean - low) / max(high - low, 1e-6), 0.01, 0.99)
        log_odds_ratio = special.logit(estimate) - special.logit(self._labels.mean())
        return float(estimate if abs(log_odds_ratio) > _MAX_LOG_ODDS_RATIO else self._labels.mean())

    def _fit_regression(
        self, indices: np.ndarray, fraction: float | None
    ) -> linear_model.LogisticRegression:
        """Given the pool's `fraction` of class 1, averages the fits with and without the pool."""
        features, labels = self._features[indices], self._labels[indices]
        with ignore_fit_warnings():
            regression = supervised = _create_regression().fit(features, labels)
            for share in _SELF_TRAINING_SHARES if fraction else ():
                order = np.argsort(regression.decision_function(self._pool))
                counts = (share * len(order) * np.array([1 - (fraction or 0), fraction])).astype(
                    int
                )
                added = self._pool[np.append(order[: counts[0]], order[len(order) - counts[1] :])]
                targets = np.append(labels, np.repeat([0, 1], counts))
                regression = _create_regression().fit(sparse.vstack([features, added]), targets)
        regression.coef_ = (regression.coef_ + supervised.coef_) / 2
        regression.intercept_ = (regression.intercept_ + supervised.intercept_) / 2
        return regression

    def compute_logits(self, x: IndexedArray) -> np.ndarray:
        """Returns calibrated (texts, 2) logits. Memory does not grow with their n-grams."""
        texts, scores = get_texts(x), np.zeros((len(x), 1))
        with create_progress_bar("teacher", len(x), "text") as progress_bar:
            for start in range(0, len(x), _CHUNK_SIZE):
                features = self._weighting.transform(
                    count_ngrams(texts[start : start + _CHUNK_SIZE])
                )
                scores[start : start + _CHUNK_SIZE, 0] = self._regression.decision_function(
                    features
                )
                progress_bar.update(features.shape[0])
        return self._calibration.transform_logits(scores * [0, 1]).astype(np.float32)

    def create_plain_model(self) -> PlainModel:
        """Returns scikit-learn's usual pipeline on the raw texts, from the labels alone."""
        vectorizer = feature_extraction.text.TfidfVectorizer(
            analyzer="char", ngram_range=(2, 5), sublinear_tf=True
        )
        with ignore_fit_warnings():
            model = pipeline.make_pipeline(vectorizer, _create_regression())
            model.fit([f"{text}  " for text in self._texts], self._labels)
        return PlainModel(
            name="TF-IDF with logistic regression",
            model=model,
            estimate_probabilities=lambda x: special.softmax(self.compute_logits(x), 1),
            label_weight=len(self._labels),
            max_example_count=5000,
        )


def fit_text_teacher(context: TeacherContext) -> TeacherOutput:
    splits, teacher = context.splits, TextTeacher(context.splits, context.seed)
    logits = teacher.compute_logits(splits.inputs)
    logits[: len(splits.labeled)] = _LABEL_LOGIT * np.eye(2)[splits.labeled.y]
    return TeacherOutput(logits=logits, plain_model=teacher.create_plain_model())


def sample_pool_weights(splits: Splits, class_index: int, seed: int) -> Iterator[np.ndarray]:
    """Yields draws of the probability of the other class, for each text of `splits.held_out`."""
    teacher, signs = TextTeacher(splits, seed), 2 * np.eye(2)[class_index] - 1
    return negative_quantile.sample_negative_probabilities(
        teacher.validation_logits @ signs,
        teacher.validation_labels == class_index,
        teacher.compute_logits(splits.held_out) @ signs,
        np.random.default_rng(seed),
    )
