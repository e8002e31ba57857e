"""Validation during a stage, on validation labels and held-out inputs, never on the test set."""

import dataclasses
import math

import numpy as np

from tfrobust.data import Splits
from tfrobust.data.labels import has_rare_class
from tfrobust.methods import BallMethod
from tfrobust.threats import Ball
from tfrobust.training.stage import Stage
from tfrobust.training.validation import (
    ValidationAttack,
    ValidationMetrics,
    predict_classes,
)
from tfrobust.utils import hardware

_MAX_VALIDATION_LABELS, _MAX_TRAINING_EXAMPLES = 1000, 256
_MAX_CPU_VALUES = 512 * 28 * 28  # Validating more input values would take longer than training.


@dataclasses.dataclass(frozen=True)
class ValidationResult:
    scalars: dict[str, float]
    passed_mask: np.ndarray  # Which examples count for these weights in model selection.
    is_constant: bool
    clean_samples: np.ndarray
    adversarial_samples: np.ndarray


class Validator:
    """Without validation labels, training labels are used, and the scalars are named `labeled/`."""

    def __init__(self, splits: Splits, ball: Ball, stage: Stage) -> None:
        self.ball = ball if stage.is_robust else dataclasses.replace(ball, epsilon=0.0)
        self._attack = ValidationAttack(stage.network, self.ball)
        self._selects_by_robustness = stage.is_robust and isinstance(stage.method, BallMethod)
        cpu_count = max(_MAX_CPU_VALUES // math.prod(splits.pool.shape[1:]), 64)
        pool_count = _MAX_VALIDATION_LABELS if hardware.has_gpu() else cpu_count
        training_count = min(pool_count, _MAX_TRAINING_EXAMPLES)
        self._prefix = "validation" if len(splits.validation) else "labeled"
        labeled = (
            splits.validation.select(slice(_MAX_VALIDATION_LABELS))
            if len(splits.validation)
            else splits.labeled.select(slice(training_count))
        )
        pool = (
            splits.held_out[:pool_count] if len(splits.held_out) else splits.pool[:training_count]
        )
        teacher = getattr(stage.method, "teacher", None)
        self._label_count = len(labeled)
        self._uses_teacher = teacher is not None and len(pool) >= len(labeled)
        pool_labels = np.full(len(pool), -1)
        if teacher is not None and self._uses_teacher:
            pool_labels = predict_classes(teacher, ball, pool)
        self._x = np.concatenate([ball.convert_inputs(x) for x in (labeled.x[:], pool)])
        self._y = np.concatenate([labeled.y, pool_labels])
        # Accuracy would select the weights that miss a rare class most often.
        self._can_select = not has_rare_class(splits.labeled.y)

    def validate(self) -> ValidationResult:
        metrics = self._attack.run(self._x, self._y)
        labeled, pool = (
            ValidationMetrics(*(values[part] for values in metrics))
            for part in (slice(self._label_count), slice(self._label_count, None))
        )
        masks = {f"{self._prefix}/clean_accuracy": labeled.correct}
        if self.ball.epsilon:
            masks[f"{self._prefix}/robust_accuracy"] = labeled.robust
            masks["unlabeled/stability"] = pool.stable
            if self._uses_teacher:
                masks["unlabeled/robust_agreement_with_teacher"] = pool.robust
        scored = pool if self._uses_teacher else labeled
        passed_mask = scored.robust if self._selects_by_robustness else scored.correct
        return ValidationResult(
            scalars={name: float(mask.mean()) for name, mask in masks.items() if len(mask)},
            passed_mask=passed_mask & self._can_select,
            is_constant=len(set(metrics.predictions)) == 1,
            clean_samples=self._x[:8],
            adversarial_samples=metrics.adversarial[:8],
        )


def is_significantly_better(passed_mask: list[bool], other: ValidationResult) -> bool:
    """Paired sign test: true if wins - losses > 2.5 * sqrt(wins + losses)."""
    if len(passed_mask) != len(other.passed_mask):
        return False
    differences = np.array(passed_mask, int) - other.passed_mask
    return other.is_constant or bool(differences.sum() > 2.5 * np.sqrt(np.abs(differences).sum()))
