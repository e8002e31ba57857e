"""The teacher for rows: an ensemble with trees, which labels the training inputs once."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from scipy import special

from tfrobust import networks
from tfrobust.data import Splits, mix
from tfrobust.data.labels import has_rare_class, oversample_rare_classes
from tfrobust.modalities.tables.ensemble import SPREADING, TableEnsemble
from tfrobust.networks.outputs import call_model
from tfrobust.training import RobustModel, negative_quantile, replicas
from tfrobust.training.optimizers import create_optimizer
from tfrobust.training.teachers.base import TeacherContext, TeacherOutput

_CONSISTENCY = "consistency training"
_LABEL_LOGIT = 10.0  # of a labeled row's class; the others have 0
_MIN_FOLD_STEPS, _LEARNING_RATE, _WEIGHT_DECAY = 100, 0.004, 0.05
_PRIOR_EXPONENT = 0.5


def _has_informative_pool(ensemble: TableEnsemble) -> bool:
    """Whether label spreading makes fewer out-of-fold errors than every supervised member."""
    error_counts = {
        name: np.count_nonzero(probabilities.argmax(1) != ensemble.validation_labels)
        for name, probabilities in ensemble.validation_probabilities.items()
    }
    return bool(error_counts.pop(SPREADING, np.inf) < min(error_counts.values()))


def _cross_fit_consistency(
    context: TeacherContext, ensemble: TableEnsemble
) -> tuple[np.ndarray, np.ndarray]:
    """Trains the consistency teacher on each fold, for an equal part of its stage's steps.

    Returns the out-of-fold probabilities, and the mean of the folds' probabilities for the pool.
    """
    stage, pool = context.stage, context.splits.pool
    folds = [fold for fold in ensemble.folds if len(fold[1])]
    network, steps = stage.network, stage.steps // len(folds)

    def predict_probabilities(x: np.ndarray) -> np.ndarray:
        return special.softmax(call_model(network, tf.constant(x)), 1)

    def create_batches(indices: np.ndarray) -> tf.data.Dataset:
        indices = indices[oversample_rare_classes(ensemble.y[indices])]
        labeled = ensemble.x[indices], ensemble.y[indices]
        return mix(labeled, pool, stage.batch_sizes, seed=context.seed)

    with replicas.enter_scope(network.distribute_strategy):
        model = RobustModel(network, stage.method, averaging=stage.averaging, seed=context.seed)
        model.compile(create_optimizer("adam", _LEARNING_RATE, _WEIGHT_DECAY, "cosine", steps, ()))
    model.prepare(create_batches(folds[0][0]))
    variables = [*model.optimizer.variables, *model.state.variables]
    initial_values = [variable.numpy() for variable in variables]
    validation_parts = []
    pool_mean = np.zeros((len(pool), len(context.splits.classes)), np.float32)
    for train, held_out in folds:  # One model, so that the step is traced once.
        with networks.preserve_weights(network):
            for variable, value in zip(variables, initial_values, strict=True):
                variable.assign(value)
            model.fit(create_batches(train), steps_per_epoch=steps, verbose=0)
            model.apply_ema_weights()
            validation_parts.append(predict_probabilities(ensemble.x[held_out]))
            for rows in ensemble.split_rows(len(pool)):
                pool_mean[rows] += predict_probabilities(pool[rows]) / len(folds)
    return np.concatenate(validation_parts), pool_mean


def fit_tree_teacher(context: TeacherContext) -> TeacherOutput:
    """Labeled rows keep their labels, and the ensemble labels the pool.

    The consistency teacher costs more than all other members, and gains only where the classes form
    clusters. It joins them where cross-validated label spreading shows that they do.
    """
    splits, class_count = context.splits, len(context.splits.classes)
    labeled = splits.labeled
    logits = np.zeros((len(splits.inputs), class_count), np.float32)
    logits[np.arange(len(labeled)), labeled.y] = _LABEL_LOGIT
    if not len(splits.pool):
        return TeacherOutput(logits=logits)
    ensemble = TableEnsemble(labeled.x, labeled.y, splits.pool, class_count, context.seed)
    pool_logits, consistency = logits[len(labeled) :], None
    has_enough_steps = context.stage.steps >= _MIN_FOLD_STEPS * len(ensemble.folds)
    if has_enough_steps and _has_informative_pool(ensemble):
        results = _cross_fit_consistency(context, ensemble)
        ensemble.validation_probabilities[_CONSISTENCY], consistency = results
    calibration = ensemble.fit_calibration()
    for rows in ensemble.split_rows(len(splits.pool)):
        probabilities = ensemble.predict_probabilities(splits.pool[rows])
        if consistency is not None:
            probabilities = np.concatenate([probabilities, consistency[None, rows]])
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
