"""The teacher for rows: an ensemble with trees, which labels the training inputs once."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from tfrobust.data import Splits
from tfrobust.data.labels import has_rare_class
from tfrobust.modalities.tables.ensemble import TableEnsemble
from tfrobust.training import negative_quantile
from tfrobust.training.teachers.base import TeacherContext, TeacherOutput
from tfrobust.training.teachers.plain import PlainModel

_PRIOR_EXPONENT = 0.8  # At 1, the most probable class would maximize balanced accuracy.
# Synthetic rows fill the training inputs up to these limits.
_MAX_ROW_COUNT, _MAX_VALUE_COUNT, _MAX_GROWTH_FACTOR = 24_000, 2**22, 30


def fit_ensemble(splits: Splits, seed: int) -> TableEnsemble:
    labeled = splits.labeled
    return TableEnsemble(labeled.x, labeled.y, splits.pool, len(splits.classes), seed)


def create_plain_model(ensemble: TableEnsemble) -> PlainModel:
    """Returns a forest or a logistic regression, whichever cross-validation prefers."""
    name, estimator = ensemble.fit_plain_estimator()
    return PlainModel(
        name=name,
        model=estimator,
        estimate_probabilities=lambda x: special.softmax(ensemble.compute_logits(x), 1),
        label_weight=len(ensemble.y),
    )


def fit_tree_teacher(context: TeacherContext) -> TeacherOutput:
    """The ensemble labels every training row, and synthetic ones.

    A network fits a few thousand rows without learning the ensemble's function between them.
    """
    splits, labels, stage = context.splits, context.splits.labeled.y, context.stage
    ensemble, inputs = fit_ensemble(splits, context.seed), splits.inputs
    limits = _MAX_ROW_COUNT, _MAX_VALUE_COUNT // inputs.shape[1], _MAX_GROWTH_FACTOR * len(inputs)
    if (count := min(*limits, stage.steps * sum(stage.batch_sizes) // 4) - len(inputs)) > 0:
        inputs += splits.modality.synthesize_inputs(splits, count)
    logits = ensemble.compute_logits(inputs)
    if has_rare_class(labels):  # Otherwise few rows would have a rare class as their label.
        logits -= _PRIOR_EXPONENT * np.log(np.bincount(labels, minlength=logits.shape[1]) + 1)
    pairs = zip(ensemble.validation_probabilities, ensemble.combination.weights, strict=True)
    weights = ", ".join(f"{name} ({weight:.0%})" for name, weight in pairs)
    return TeacherOutput(
        logits=logits,
        plain_model=create_plain_model(ensemble),
        diagnostics=(f"The teacher is an ensemble, weighted by cross-validation: {weights}.",),
    )


def sample_pool_weights(splits: Splits, class_index: int, seed: int) -> Iterator[np.ndarray]:
    """Yields draws of the probability of another class, for each row of `splits.held_out`.

    The network was fitted on the labels, so a cross-validated ensemble relates them to the pool.
    """
    ensemble = fit_ensemble(splits, seed)

    def compute_log_odds(logits: np.ndarray) -> np.ndarray:
        return logits[:, class_index] - special.logsumexp(np.delete(logits, class_index, 1), 1)

    probabilities = np.stack(list(ensemble.validation_probabilities.values()))
    return negative_quantile.sample_negative_probabilities(
        compute_log_odds(ensemble.combination.compute_logits(probabilities)),
        ensemble.validation_labels == class_index,
        compute_log_odds(ensemble.compute_logits(splits.held_out)),
        np.random.default_rng(seed),
    )
