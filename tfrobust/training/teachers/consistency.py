"""A teacher trained from the labels and from its own confident predictions."""

import dataclasses

import numpy as np

from tfrobust import methods
from tfrobust.training.teachers.base import TeacherContext, TeacherOutput
from tfrobust.training.validation import predict_classes


def _has_collapsed(context: TeacherContext) -> bool:
    """True if nearly the whole pool gets one class, or the labels are fitted at chance."""
    network, labeled = context.stage.network, context.splits.labeled.select(slice(256))
    predictions = predict_classes(network, context.ball, context.splits.inputs.sample(512))
    top_predicted, top_labeled = (np.bincount(v).max() / len(v) for v in (predictions, labeled.y))
    is_correct = predict_classes(network, context.ball, labeled.x[:]) == labeled.y
    recalls = [is_correct[labeled.y == label].mean() for label in np.unique(labeled.y)]
    return bool(1 - top_predicted < (1 - top_labeled) / 20 or sum(recalls) <= 1)


def fit_consistency_teacher(context: TeacherContext) -> TeacherOutput:
    """Falls back to supervised training if the pseudo-labels collapse."""
    stage, initial_weights = context.stage, context.stage.network.get_weights()
    context.fit_stage(stage)
    if not _has_collapsed(context):
        return TeacherOutput(network=stage.network)
    stage.network.set_weights(initial_weights)
    context.fit_stage(
        dataclasses.replace(
            stage,
            name="plain_teacher",
            method=methods.Supervised(context.ball),
            batch_sizes=(sum(stage.batch_sizes), 0),
        )
    )
    note = "The teacher collapsed on the unlabeled data, so one was trained on the labels alone."
    return TeacherOutput(network=stage.network, diagnostics=(note,))
