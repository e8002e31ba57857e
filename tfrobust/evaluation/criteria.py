"""The adversary's goal, with all that it changes in training and in evaluation."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np

from tfrobust.data import Splits
from tfrobust.data.labels import has_rare_class, to_class_names
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.detector import Detector, check_false_positive_rate
from tfrobust.evaluation.report import Diagnostic, Report, Verdicts
from tfrobust.evaluation.scorer import Scorer
from tfrobust.methods import Method
from tfrobust.threats import Ball
from tfrobust.threats.options import DEFAULT_FALSE_POSITIVE_RATE
from tfrobust.training import threshold
from tfrobust.training.presets import Preset
from tfrobust.utils.errors import InputError, suggest_name


def _average_classes(passed_mask: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([passed_mask[labels == y].mean() for y in np.unique(labels[labels >= 0])]))


@dataclasses.dataclass(frozen=True)
class Criterion:
    """Misclassification: the adversary controls every example, and any other class is a success."""

    def describe_threat(self, description: str) -> str:
        return description

    def get_options(self) -> dict[str, Any]:
        """Returns the values of the threat's options that select this criterion."""
        return {}

    def prepare_splits(self, splits: Splits, seed: int) -> Splits:
        """Returns `splits` with what `calibrate_network` needs held out."""
        return splits

    def validate_network(self, network: keras.Model, sample: np.ndarray, splits: Splits) -> None:
        """Raises `InputError` if `calibrate_network` would fail after training."""

    def get_student_options(self, preset: Preset) -> Mapping[str, float]:
        """Returns the defaults of the method's options that replace the preset's usual ones."""
        return {}

    def adapt_method(self, method: Method, classes: Sequence[str]) -> Method:
        return method

    def calibrate_network(
        self, network: keras.Model, splits: Splits, ball: Ball, seed: int
    ) -> threshold.Threshold | None:
        """Sets the decision threshold of a trained network, in place."""
        return None

    def compute_trial_score(self, verdicts: Verdicts, splits: Splits) -> float:
        """Robust validation accuracy: balanced, or with stability as a control variate.

        Stability needs no labels, so unlabeled examples show its sampling error on labeled ones.
        """
        if has_rare_class(splits.labeled.y):
            return _average_classes(verdicts.robust, verdicts.labels)
        is_labeled = verdicts.labels >= 0
        stability_residual = verdicts.stable[is_labeled].mean() - verdicts.stable.mean()
        clean, robust = verdicts.clean[is_labeled].mean(), verdicts.robust[is_labeled].mean()
        return float(np.clip(robust - clean * stability_residual, 0, 1))

    def create_scorer(self, runner: AttackRunner, labels: np.ndarray, classes: list[str]) -> Scorer:
        return Scorer(runner, labels, classes)

    def find_offsets(self, scorer: Scorer) -> np.ndarray:
        """Returns what to add to the logits of a model whose threshold is set on these examples."""
        return np.zeros(len(scorer.classes), np.float32)

    def check_report(self, report: Report) -> list[Diagnostic]:
        return []


@dataclasses.dataclass(frozen=True)
class Evasion(Criterion):
    """The adversary controls one class's examples, and succeeds where a detector misses one."""

    attacked_class: str
    false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE

    def find_class_index(self, classes: Sequence[str]) -> int:
        if (name := self.attacked_class) not in classes:
            raise InputError(f"--attacked_class={name} is no class. {suggest_name(name, classes)}")
        return classes.index(name)

    def describe_threat(self, description: str) -> str:
        return f"{description}, on the class {self.attacked_class} only"

    def get_options(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def prepare_splits(self, splits: Splits, seed: int) -> Splits:
        class_index = self.find_class_index(splits.classes)
        splits = threshold.hold_out_examples(splits, self.false_positive_rate, seed)
        threshold.validate_threshold_data(splits, class_index)
        return splits

    def validate_network(self, network: keras.Model, sample: np.ndarray, splits: Splits) -> None:
        threshold.find_score_bias(network, sample, self.find_class_index(splits.classes))

    def get_student_options(self, preset: Preset) -> Mapping[str, float]:
        return preset.detector_options

    def adapt_method(self, method: Method, classes: Sequence[str]) -> Method:
        return dataclasses.replace(method, attacked_class=self.find_class_index(classes))

    def calibrate_network(
        self, network: keras.Model, splits: Splits, ball: Ball, seed: int
    ) -> threshold.Threshold:
        index = self.find_class_index(splits.classes)
        return threshold.apply_threshold(
            network, splits, ball, index, self.false_positive_rate, seed
        )

    def compute_trial_score(self, verdicts: Verdicts, splits: Splits) -> float:
        """The mean of robust recall and of the other classes' rate of true negatives."""
        index, labels = self.find_class_index(splits.classes), verdicts.labels
        passed_mask = np.where(labels == index, verdicts.robust, verdicts.predictions != index)
        return _average_classes(passed_mask, np.where(labels >= 0, labels == index, -1))

    def create_scorer(
        self, runner: AttackRunner, labels: np.ndarray, classes: list[str]
    ) -> Detector:
        return Detector(runner, labels, classes, self.find_class_index(classes))

    def find_offsets(self, scorer: Scorer) -> np.ndarray:
        return cast(Detector, scorer).find_offsets(self.false_positive_rate)

    def check_report(self, report: Report) -> list[Diagnostic]:
        return check_false_positive_rate(report, self.false_positive_rate)


def create_criterion(attacked_class: str | int | None, rate: float | None = None) -> Criterion:
    """Returns the criterion of `--attacked_class` and `--false_positive_rate`."""
    if attacked_class is not None:
        name = str(to_class_names([attacked_class], keep_minus_one=True)[0])
        return Evasion(name, rate or DEFAULT_FALSE_POSITIVE_RATE)
    if rate is not None:
        raise InputError("--false_positive_rate needs --attacked_class, the class to detect.")
    return Criterion()
