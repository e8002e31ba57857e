"""What follows training: the calibration of the probabilities, and the outlier detector."""

import numpy as np

from tfrobust.data import Splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import has_rare_class
from tfrobust.evaluation.predictor import Predictor
from tfrobust.networks.calibration import Calibration
from tfrobust.networks.outliers import OutlierDetector
from tfrobust.training.teachers.plain import PlainModel

_MAX_TRAINING_COUNT, _MAX_HELD_OUT_COUNT, _MAX_VALUE_COUNT = 4000, 1000, 2**24
_MIN_HELD_OUT_COUNT = 100
_SLOPE_PENALTY, _BIAS_PENALTY, _SHIFTED_BIAS_PENALTY = 0.1, 3.0, 0.01


def _select_inputs(splits: Splits, seed: int) -> tuple[IndexedArray, IndexedArray]:
    """Returns a sample of the training inputs, and other inputs, held out if enough are."""
    rng, max_count = np.random.default_rng(seed), _MAX_VALUE_COUNT // np.prod(splits.pool.shape[1:])
    training = splits.inputs.select(rng.permutation(len(splits.inputs)))
    held_out = splits.held_out + splits.validation.x
    held_out = held_out.select(rng.permutation(len(held_out))[:_MAX_HELD_OUT_COUNT])
    count = int(np.clip(_MIN_HELD_OUT_COUNT - len(held_out), 0, max(len(training) // 3, 1)))
    kept_count = int(np.clip(max_count, _MIN_HELD_OUT_COUNT, _MAX_TRAINING_COUNT))
    return training.select(slice(count, count + kept_count)), held_out + training.select(
        slice(count)
    )


def fit_reliability(
    predictor: Predictor, splits: Splits, plain: PlainModel, has_threshold: bool, seed: int
) -> tuple[Calibration, OutlierDetector]:
    """The calibration fits the validation labels, and the plain model's estimates on other inputs.

    Those estimates have the labels' own class frequencies, so the calibration undoes the shift
    that a balanced class or a detector's threshold has given the logits.
    """
    training, held_out = _select_inputs(splits, seed)
    logits, held_out_views = predictor.collect_views(held_out)
    targets = plain.estimate_probabilities(held_out) * (plain.label_weight / len(held_out))
    if len(validation := splits.validation.select(slice(_MAX_HELD_OUT_COUNT))):
        logits = np.concatenate([logits, predictor.collect_views(validation.x)[0]])
        targets = np.concatenate([targets, validation.y[:, None] == np.arange(logits.shape[1])])
    logits = logits.astype(float) - logits.mean(1, keepdims=True)
    is_shifted = has_threshold or has_rare_class(splits.labeled.y)
    bias_penalty = _SHIFTED_BIAS_PENALTY if is_shifted else _BIAS_PENALTY
    return (
        Calibration.fit(logits, targets, _SLOPE_PENALTY, bias_penalty),
        OutlierDetector.fit(predictor.collect_views(training)[1], held_out_views),
    )
