"""The teacher for rows: an ensemble with trees, which labels the training inputs once."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from tfrobust.data import Splits
from tfrobust.data.labels import has_rare_class
from tfrobust.modalities.tables.ensemble import TableEnsemble
from tfrobust.training import negative_quantile
from tfrobust.training.teachers.base import TeacherContext, TeacherOutput

_LABEL_LOGIT = 10.0  # of a labeled row's class; the others have 0
_PRIOR_EXPONENT = 0.5


def fit_tree_teacher(context: TeacherContext) -> TeacherOutput:
    """Labeled rows keep their labels, and the ensemble labels the pool."""
    splits, class_count = context.splits, len(context.splits.classes)
    labeled = splits.labeled
    logits = np.zeros((len(splits.inputs), class_count), np.float32)
    logits[np.arange(len(labeled)), labeled.y] = _LABEL_LOGIT
    if not len(splits.pool):
        return TeacherOutput(logits=logits)
    ensemble = TableEnsemble(labeled.x, labeled.y, splits.pool, class_count, context.seed)
    pool_logits, calibration = logits[len(labeled) :], ensemble.fit_calibration()
    for rows in ensemble.split_rows(len(splits.pool)):
        probabilities = ensemble.predict_probabilities(splits.pool[rows])
        pool_logits[rows] = calibration.compute_logits(probabilities)
    if has_rare_class(labeled.y):  # Otherwise few rows would have a rare class as their label.
        pool_logits -= _PRIOR_EXPONENT * np.log(np.bincount(labeled.y, minlength=class_count) + 1)
    weights = ", ".join(
        f"{name} ({weight:.0%})"
        for name, weight in zip(ensemble.validation_probabilities, calibration.weights, strict=True)
    )
    return TeacherOutput(
        logits=logits,
        notes=(f"The teacher is an ensemble, weighted by cross-validation: {weights}.",),
    )


def sample_pool_weights(splits: Splits, class_index: int, seed: int) -> Iterator[np.ndarray]:
    """Yields draws of the probability of another class, for each row of `splits.held_out`.

    The network was fitted on the labels, so a cross-validated ensemble relates them to the pool.
    """
    labeled, class_count = splits.labeled, len(splits.classes)
    ensemble = TableEnsemble(labeled.x, labeled.y, splits.pool, class_count, seed)
    calibration = ensemble.fit_calibration()

    def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
        logits = calibration.compute_logits(probabilities)
        return logits[:, class_index] - special.logsumexp(np.delete(logits, class_index, 1), 1)

    chunks = (splits.held_out[rows] for rows in ensemble.split_rows(len(splits.held_out)))
    return negative_quantile.sample_negative_probabilities(
        compute_log_odds(np.stack(list(ensemble.validation_probabilities.values()))),
        ensemble.validation_labels == class_index,
        np.concatenate([compute_log_odds(ensemble.predict_probabilities(x)) for x in chunks]),
        np.random.default_rng(seed),
    )
