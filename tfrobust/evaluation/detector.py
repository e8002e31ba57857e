"""The report of a detector: one class is attacked, towards being missed.

An example's score is that class's logit minus the largest other one. The model's own decision rule
is a threshold of 0 on the score.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from tfrobust.evaluation import suites
from tfrobust.evaluation.adaptation import adapt_rounds
from tfrobust.evaluation.analysis import AttackedExamples, Section
from tfrobust.evaluation.attack_runner import AttackRunner, compute_margins
from tfrobust.evaluation.intervals import compute_interval
from tfrobust.evaluation.metrics import compute_metrics
from tfrobust.evaluation.report import DetectionPoint, Diagnostic, Report, Verdicts
from tfrobust.evaluation.scorer import Scorer

_FALSE_POSITIVE_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_CURVE_STEPS, _CURVE_TARGET_COUNT = 30, 3


@dataclasses.dataclass(frozen=True)
class Detector(Scorer):
    class_index: int

    @property
    def positive_class(self) -> int:
        return self.class_index

    @property
    def attacked_indices(self) -> np.ndarray:
        """The examples of the class, and the unlabeled examples that are predicted as it."""
        classes = np.where(self.labels >= 0, self.labels, self.clean_runner.predictions)
        return np.flatnonzero(classes == self.class_index)

    def _compute_scores(self, logits: np.ndarray) -> np.ndarray:
        return -compute_margins(logits, np.full(len(logits), self.class_index)).max(1)

    @property
    def clean_scores(self) -> np.ndarray:
        return self._compute_scores(self.clean_runner.clean_logits)

    @property
    def _negative_mask(self) -> np.ndarray:
        return (self.labels >= 0) & (self.labels != self.class_index)

    def find_thresholds(self, rates: Sequence[float]) -> np.ndarray:
        """Returns, for each rate, the lowest score that at most that rate of negatives exceed."""
        scores = np.sort(self.clean_scores[self._negative_mask])[::-1]
        return scores[(np.array(rates) * len(scores) + 1e-9).astype(int)]

    def find_offsets(self, rate: float) -> np.ndarray:
        """Returns the offsets of the logits at which at most `rate` of negatives are detected."""
        threshold = float(self.find_thresholds([rate])[0]) if self._negative_mask.any() else 0.0
        threshold += 1e-4 + 1e-6 * abs(threshold)  # Tied scores stay below it in float32.
        return np.float32(-threshold) * (np.arange(len(self.classes)) == self.class_index)

    def check_degenerate_scores(self) -> list[str]:
        """Returns a message if the scores are NaN, constant or at chance, or all are detections.

        A detector that detects nothing passes if its scores rank the classes: its recall of 0
        overstates nothing, and a low false-positive rate can cause it on a small sample.
        """
        predictions = self.clean_runner.predictions
        scores = self.clean_scores
        if np.any(predictions < 0) or np.all(predictions == self.class_index) or not np.ptp(scores):
            return super().check_degenerate_scores()
        is_positive = self.labels[self.labels >= 0] == self.class_index
        counts = np.bincount(is_positive, minlength=2)
        if counts.sum() < 20 or counts.min() < 5:
            return []
        auc = roc_auc_score(is_positive, scores[self.labels >= 0])
        standard_error = np.sqrt((counts.sum() + 1) / (12 * counts.prod()))  # of a random ranking
        if auc - 0.5 > np.clip(2 * standard_error, 0.025, 0.1):
            return []
        return [
            f"The score of {self.classes[self.class_index]!r} has an AUC of {auc:.2f}, which is no "
            "better than chance (0.5). Check that the classes are in the model's order and that it "
            "expects inputs on this scale."
        ]

    def _minimize_scores(
        self, runner: AttackRunner, rounds: Sequence[suites.Round], threshold: float
    ) -> np.ndarray:
        """Returns the lowest score found for each example. Attacks stop only below `threshold`."""
        engine, threat = runner.context.engine, runner.threat
        scores = self._compute_scores(runner.clean_logits)
        targets = np.argsort(-runner.clean_logits, 1, kind="stable").astype(np.int32)
        targets = targets[targets != self.class_index].reshape(len(scores), -1)
        offsets = -threshold * (np.arange(targets.shape[1] + 1) == self.class_index)

        def update_scores(indices: np.ndarray, x_adv: np.ndarray) -> None:
            is_valid = threat.contains(runner.read_inputs(indices), x_adv, threat.epsilon)
            new_scores = self._compute_scores(engine.compute_logits(x_adv))
            scores[indices] = np.minimum(scores[indices], np.where(is_valid, new_scores, np.inf))

        def attack_batch(round_: suites.Round, indices: np.ndarray, rank: int) -> np.ndarray:
            labels = np.full(len(indices), self.class_index, np.int32)
            batch = runner.read_inputs(indices), labels, targets[indices, rank]
            seed = zlib.crc32(repr((round_, rank)).encode()) >> 1, runner.context.seed
            key = ["score", round_, seed, threshold, *threat.get_cache_key(), *batch]
            return runner.context.cache.get_or_compute(
                key, lambda: [engine.run_attack(round_, threat, batch, seed, offsets)]
            )[0]

        for round_ in adapt_rounds(rounds, threat, engine) if threat.epsilon else ():
            for rank in range(np.clip(round_.targets, 1, targets.shape[1])):
                remaining = np.flatnonzero(scores > threshold)
                for indices in engine.split_batches(remaining, round_.attack.width):
                    x_adv = attack_batch(round_, indices, rank)
                    update_scores(indices, x_adv)
                    runner.record_candidates(indices, x_adv)
        for indices in engine.split_batches(np.array(sorted(runner.adversarial_examples), int)):
            update_scores(indices, np.stack([runner.adversarial_examples[i].x for i in indices]))
        return scores

    def compute_section(self, examples: AttackedExamples) -> Section:
        curve = self._compute_curve(examples.runner, examples.suite, examples.uses_bpda)
        return Section(detection_curve=curve)

    def _compute_curve(
        self, runner: AttackRunner, suite: suites.Suite, uses_bpda: bool
    ) -> list[DetectionPoint]:
        """Returns recall at several false-positive rates. `runner` has the attacked examples."""
        scores = self.clean_scores
        is_positive = self.labels == self.class_index
        rates = [rate for rate in _FALSE_POSITIVE_RATES if rate * self._negative_mask.sum() >= 1]
        if not (rates and is_positive.any()):
            return []
        thresholds = self.find_thresholds(rates)
        attacked_scores = None
        if suite.rounds and not suite.query_budget:
            rounds = suite.rounds
            if suite.is_complete:
                untargeted, targeted, _ = suites.plan_gradient_rounds(uses_bpda)
                rounds = [
                    dataclasses.replace(untargeted, steps=_CURVE_STEPS),
                    dataclasses.replace(targeted, steps=_CURVE_STEPS, targets=_CURVE_TARGET_COUNT),
                    suites.plan_gradient_free_round(runner.x.shape[1:], 100),
                ]
                if not runner.context.engine.capabilities.has_gradients:
                    rounds = [suites.plan_gradient_free_round(runner.x.shape[1:], 1000)]
            lowest_scores = self._minimize_scores(runner, rounds, min(float(thresholds[-1]), 0.0))
            attacked_scores = lowest_scores[is_positive[self.attacked_indices]]
        return [
            DetectionPoint(
                false_positive_rate=rate,
                recall=float(np.mean(scores[is_positive] > threshold)),
                robust_recall=None
                if attacked_scores is None
                else float(np.mean(attacked_scores > threshold)),
            )
            for rate, threshold in zip(rates, thresholds, strict=True)
        ]

    def expand_results(
        self, verdicts: Verdicts, fields: dict[str, Any]
    ) -> tuple[Verdicts, dict[str, Any]]:
        verdicts = self._expand_verdicts(verdicts)
        return verdicts, self._compute_metrics(verdicts, fields)

    def _expand_verdicts(self, verdicts: Verdicts) -> Verdicts:
        indices, runner = self.attacked_indices, self.clean_runner

        def expand_mask(mask: np.ndarray) -> np.ndarray:
            return np.isin(np.arange(len(self.labels)), indices[mask] if len(indices) else [])

        return Verdicts(
            runner.predictions,
            self.labels,
            expand_mask(verdicts.stable),
            runner.read_inputs,
            {int(indices[i]): example for i, example in verdicts.adversarial_examples.items()},
            None if verdicts.proved is None else expand_mask(verdicts.proved),
            attacked=expand_mask(np.ones(len(indices), bool)),
        )

    def _compute_metrics(
        self, verdicts: Verdicts, attacked_fields: dict[str, Any]
    ) -> dict[str, Any]:
        fields = compute_metrics(dataclasses.replace(verdicts, proved=None), [], self.classes)
        is_labeled, is_positive = self.labels >= 0, self.labels == self.class_index
        names = {"stability": "stability"}
        if is_positive.any():
            names |= {
                "clean_accuracy": "recall",
                "robust_accuracy": "robust_recall",
                "verified_accuracy": "verified_recall",
            }
        for source, name in names.items():
            if attacked_fields[source] is not None:
                fields[name] = attacked_fields[source]
                fields["intervals"][name] = attacked_fields["intervals"][source]
        fields["classes"][self.class_index]["robust_accuracy"] = fields.get("robust_recall")
        if len(alarms := verdicts.predictions[self._negative_mask] == self.class_index):
            fields["false_positive_rate"] = float(alarms.mean())
            fields["intervals"]["false_positive_rate"] = compute_interval(alarms.sum(), len(alarms))
        if len(alarms) and is_positive.any():
            scores = self.clean_scores[is_labeled]
            precision = average_precision_score(is_positive[is_labeled], scores)
            fields["average_precision"] = float(precision)
        return fields | {
            "attacked_class": self.classes[self.class_index],
            "attacked_examples": attacked_fields["examples"] if len(self.attacked_indices) else 0,
            "attacks": attacked_fields["attacks"],
        }


def check_false_positive_rate(report: Report, requested_rate: float) -> list[Diagnostic]:
    """Returns a failure if the interval of the measured rate lies wholly above `requested_rate`."""
    low, high = report.intervals.get("false_positive_rate", (0.0, 1.0))
    if low <= requested_rate:
        return []
    message = (
        f"The false-positive rate is {report.false_positive_rate:.2%} (95% interval {low:.2%} to "
        f"{high:.2%}), above --false_positive_rate={requested_rate:g}, so recall and robust recall "
        "are overstated for that rate. Set the threshold on more labeled examples of the other "
        "classes, from the same source as these."
    )
    return [Diagnostic(message, is_failure=True)]
