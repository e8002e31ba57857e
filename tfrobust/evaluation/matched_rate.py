"""A detector's verdicts at the threshold that gives a false-positive rate on the examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tfrobust.evaluation import checks, suites
from tfrobust.evaluation.attack_runner import AttackRunner, Context
from tfrobust.evaluation.budget import plan_model_suite
from tfrobust.evaluation.criteria import Evasion
from tfrobust.evaluation.engine import Engine
from tfrobust.evaluation.evaluator import run_attacks
from tfrobust.evaluation.inputs import Inputs
from tfrobust.evaluation.report import Diagnostic, Report
from tfrobust.evaluation.result_cache import ResultCache
from tfrobust.threats import Ball


class MatchedResult(NamedTuple):
    """`report` is the model's own with other verdicts, so its metrics do not describe them."""

    report: Report
    scores: np.ndarray
    failures: list[Diagnostic]


@dataclasses.dataclass(frozen=True)
class _ShiftedEngine:
    """An `Engine` with `offsets` added to its logits."""

    engine: Engine
    offsets: np.ndarray

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        return self.engine.compute_logits(x) + self.offsets

    def predict_classes(self, x: np.ndarray) -> np.ndarray:
        logits = self.compute_logits(x)
        return np.where(np.isnan(logits).any(1), -1, logits.argmax(1)).astype(np.int32)

    def collect_votes(self, x: np.ndarray) -> np.ndarray:
        return self.predict_classes(x)[:, None]

    def run_attack(
        self, round_: suites.Round, threat: Ball, batch: Sequence[np.ndarray], seed: tuple[int, int]
    ) -> np.ndarray:
        return self.engine.run_attack(round_, threat, batch, seed, self.offsets)


def shift_context(context: Context, offsets: np.ndarray) -> Context:
    """Returns `context` for the model with `offsets`, one for each class, added to its logits."""
    return dataclasses.replace(
        context, engine=cast(Engine, _ShiftedEngine(context.engine, offsets))
    )


def evaluate_at_rate(
    report: Report, inputs: Inputs, attacks: suites.SuiteRequest, criterion: Evasion
) -> MatchedResult:
    """Repeats the attacks of `report` with a threshold that gives the rate of `criterion`."""
    assert report.verdicts is not None
    engine, x, labels, classes, threat = inputs
    context = Context(engine, ResultCache(None, engine), report.seed, shows_progress=False)
    runner = AttackRunner(context, x, threat)
    detector = criterion.create_scorer(runner, labels, classes)
    scores, offsets = detector.clean_scores, criterion.find_offsets(detector)
    context, threshold = shift_context(context, offsets), -offsets[detector.class_index]

    is_positive, stable = labels == detector.class_index, np.zeros(len(labels), bool)
    suite = plan_model_suite(attacks, engine, threat, report.query_budget)
    indices, diagnostics = np.flatnonzero(is_positive & (scores > threshold)), []
    if len(indices) and suite.rounds:
        attacked = AttackRunner(context, x.select(indices), threat)
        uses_bpda, verified_mask = checks.needs_bpda(attacked), np.zeros(len(indices), bool)
        run_attacks(attacked, labels[indices], suite, uses_bpda, verified_mask)
        if threat.epsilon > 0:
            diagnostics = checks.run_checks(attacked, suite, uses_bpda, verified_mask)
        stable[indices] = attacked.get_no_success_mask()
    verdicts = dataclasses.replace(
        report.verdicts,
        predictions=np.where(runner.predictions < 0, -1, (runner.clean_logits + offsets).argmax(1)),
        stable=stable,
        adversarial_examples={},
        proved=None,
        attacked=is_positive,
    )
    failures = [diagnostic for diagnostic in diagnostics if diagnostic.is_failure]
    return MatchedResult(dataclasses.replace(report, verdicts=verdicts), scores, failures)
