"""`tfrobust.evaluate`: runs the attacks, checks them, and computes the curves and metrics."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust import __version__
from tfrobust.evaluation import (
    checks,
    curves,
    inputs,
    metrics,
    pool,
    population,
    single_edit,
    suites,
    verification,
)
from tfrobust.evaluation.adaptation import adapt_suite
from tfrobust.evaluation.attack_runner import AttackRunner, Context
from tfrobust.evaluation.classifier import GRADIENT_DRAW_COUNT, VOTE_COUNT, Model
from tfrobust.evaluation.detector import Detector
from tfrobust.evaluation.report import Diagnostic, Report, Verdicts
from tfrobust.evaluation.result_cache import ResultCache
from tfrobust.evaluation.sparsity import reduce_changes
from tfrobust.networks.foreign import Estimator
from tfrobust.threats import L0, Ball
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError

_MIN_REMAINDER_COUNT = 32
_VERSIONS = {
    "tfrobust": __version__,
    "tensorflow": tf.__version__,
    "keras": keras.__version__,
    "numpy": np.__version__,
}


def evaluate(
    model: Model | Estimator,
    data: inputs.EvaluationData,
    threat: Ball,
    attacks: suites.SuiteRequest = "quick",
    *,
    classes: Sequence[str] | None = None,
    radii: Sequence[float] | None = None,
    gammas: Sequence[float] | None = None,
    seed: int = 0,
    self_check: bool = True,
    progress: bool = True,
    journal: str | Path | None = None,
    jit_compile: bool | None = None,
    attacked_class: str | int | None = None,
    edit_threat: L0 | bool = True,
    column_names: Sequence[str] | None = None,
    groups: ArrayLike | None = None,
    exclude_training: bool = True,
) -> Report:
    """Measures the fraction of predictions that withstand every attack within `threat`.

    Args:
        model: A Keras classifier, any callable from a float32 batch to class scores, or an object
            with scikit-learn's `predict_proba`.
        data: (x, y), x alone, or a `tf.data.Dataset` of either. uint8 images are scaled to the
            threat's bounds. Without labels, the result is the stability of the predictions.
        threat: `Linf`, `L2` or, for rows, `L0`.
        attacks: "quick", "standard" (AutoAttack), "none", or a list such as "fgsm,pgd-40".
        classes: The names of the model's classes, in the order of its outputs.
        radii: Further radii for the curve. Default: 0.25, 0.5 and 0.75 times the threat's.
        gammas: Penalties for the Wasserstein attack. Default: five, on 64 random examples.
        seed: The seed of all random starts and samples.
        self_check: Whether to check for gradient masking. If false, the result is not trusted.
        progress: Whether to show progress bars on a terminal.
        journal: A directory that caches finished batches, so that the same call resumes.
        jit_compile: Whether to compile the attacks with XLA, if the model allows it. Default: on
            a GPU.
        attacked_class: The only class that is attacked, towards being missed. The report then has
            `recall`, `robust_recall` and `false_positive_rate`, and no `robust_accuracy`.
        edit_threat: For rows, the edits of the single-edit audit. True: those within the rows'
            ranges and the constraints of `threat`. False: no audit.
        column_names: For rows, the name of each feature's column. Default: a DataFrame's columns.
        groups: Each example's subject, such as a patient. The intervals then count subjects.
        exclude_training: Whether to treat the model's training examples and their copies as
            unlabeled. They are known for a model from `networks.load` or `train`.
    """
    start_time = time.perf_counter()
    if not isinstance(threat, Ball):
        raise InputError("threat must be Linf, L2 or L0. For the Wasserstein attack, pass gammas.")
    curves.validate_curve_options(threat, radii, gammas)
    classifier, x, labels, names = inputs.prepare_inputs(model, data, threat, classes, jit_compile)
    group_names, given_labels = inputs.read_groups(groups, len(x)), labels
    is_copy = population.find_training_copies(model if exclude_training else None, x, group_names)
    is_excluded = is_copy & ((labels >= 0) & ~is_copy).any()
    labels = np.where(is_excluded, -1, labels).astype(np.int32)
    suite = adapt_suite(suites.plan_suite(attacks, x.shape[1:], len(names)), threat, classifier)
    column_names = column_names or inputs.get_column_names(model, data)
    audit_plan = single_edit.plan_audit(threat, x, edit_threat, column_names)
    context = Context(classifier, ResultCache(journal, classifier), seed, progress)
    runner = AttackRunner(context, x, threat)

    detector = None
    if attacked_class is not None:
        detector = Detector.create(runner, labels, names, attacked_class)
    defects = (
        detector.check_degenerate_scores()
        if detector
        else checks.check_degenerate_predictions(runner.predictions, labels, names)
    )
    failures = checks.check_class_order(runner.predictions, labels, names) or defects
    diagnostics = [Diagnostic(message, is_failure=True) for message in failures]
    diagnostics += checks.check_decision_rule(runner)
    diagnostics += checks.check_labels(given_labels, names, is_inferred=classes is None)
    if is_copy.any() and not is_excluded.any():
        message = (
            f"{is_copy.sum():,} of the {len(x):,} examples are training examples of the model or "
            "copies of them, and no other has a label. Evaluate it on held-out examples."
        )
        diagnostics.append(Diagnostic(message, is_copy.mean() > population.MIN_EXCLUDED_FRACTION))
    if not self_check:
        diagnostics.append(Diagnostic("The checks were disabled by self_check=False.", True))
    # No further attack could make a degenerate model's accuracy meaningful.
    is_degenerate = bool(failures) and bool((labels >= 0).any())
    if detector:
        if len(indices := detector.attacked_indices):
            runner, labels = AttackRunner(context, x.select(indices), threat), labels[indices]
        else:
            suite = suites.plan_suite("none")
            diagnostics.append(Diagnostic(f"No example has the class {attacked_class}.", True))
    runs_checks = self_check and bool(suite.rounds) and threat.epsilon > 0 and not is_degenerate
    verified, unsupported_layer = verification.verify_predictions(runner)
    verified_mask = np.zeros(len(labels), bool) if verified is None else verified
    uses_bpda = runs_checks and checks.needs_bpda(runner)
    diagnostics += run_attacks(runner, labels, suite, uses_bpda, verified_mask)
    if runs_checks:
        diagnostics += checks.run_checks(runner, suite, uses_bpda, verified_mask)
    detection_curve = detector.compute_curve(runner, suite, uses_bpda) if detector else []
    audit_fields = {}
    if audit_plan and suite.rounds:
        audit_fields = single_edit.run_audit(runner, labels, audit_plan)
        reduce_changes(runner)
    radius_curve = curves.compute_radius_curve(runner, labels, suite, radii, uses_bpda)
    wasserstein_curve = curves.compute_wasserstein_curve(runner, labels, suite, gammas)
    verification.check_verification(runner, verified_mask)

    stable = runner.get_unbroken_mask() if suite.rounds else verified_mask
    verdicts = Verdicts(
        runner.predictions,
        labels,
        stable,
        runner.read_inputs,
        runner.adversarial_examples,
        verified,
        margins=runner.get_clean_margins(),
    )
    scored = dataclasses.replace(verdicts, stable=curves.get_scored_stable_mask(runner, suite))
    fields = metrics.compute_metrics(scored, runner.results, names)
    if detector:
        verdicts = detector.expand_verdicts(verdicts)
        fields = detector.compute_metrics(verdicts, fields, names)
    intervals = fields["intervals"] | audit_fields.get("intervals", {})
    report = Report(
        **fields | audit_fields | {"intervals": intervals},
        detection_curve=detection_curve,
        diagnostics=tuple(diagnostics),
        suite=suite.name,
        suite_title=suite.title,
        radius_curve=radius_curve,
        wasserstein=wasserstein_curve,
        threat=metrics.describe_threat(threat),
        seed=seed,
        seconds=round(time.perf_counter() - start_time, 2),
        versions=_VERSIONS,
        device=hardware.describe_device(classifier.strategy),
        unsupported_layer=unsupported_layer,
        verdicts=verdicts,
        is_degenerate=bool(defects),
    )
    if is_excluded.any():
        report = population.describe_exclusion(report, given_labels, is_excluded)
    if group_names.astype(bool).any():
        report = population.count_groups(report, group_names)
    unlabeled_indices = np.flatnonzero((given_labels < 0) & ~is_copy)
    if not pool.is_pool_applicable(report, len(unlabeled_indices)):
        return report
    assert report.verdicts is not None
    test = pool.Sample(report.verdicts, np.flatnonzero(labels >= 0))
    return pool.add_pool_estimate(report, test, pool.Sample(report.verdicts, unlabeled_indices))


def is_nearly_verified(runner: AttackRunner, verified_mask: np.ndarray) -> bool:
    """Whether so few examples are neither verified nor broken that all can have full budgets."""
    verified_count = verified_mask.sum()
    max_count = min(verified_count / 2, max(_MIN_REMAINDER_COUNT, verified_count / 10))
    return bool(0 < runner.get_active_mask().sum() <= max_count)


def run_attacks(
    runner: AttackRunner,
    labels: np.ndarray,
    suite: suites.Suite,
    uses_bpda: bool,
    verified_mask: np.ndarray,
) -> list[Diagnostic]:
    """Runs the suite's rounds. Returns a diagnostic for each adaptation to the model."""
    if not suite.rounds:
        return [Diagnostic("No attack was run, so robustness is unknown.", is_failure=True)]
    messages = list(suite.warnings)
    if runner.context.classifier.is_stochastic:
        messages.append(
            f"The model is random at inference. Attacks average {GRADIENT_DRAW_COUNT} calls. A "
            f"prediction is the mode of {VOTE_COUNT} calls, and is robust only if all agree."
        )
    if suite.is_complete:
        # A misclassified example counts for stability alone, so it gets only short attacks.
        misclassified = (labels >= 0) & (runner.predictions != labels) & ~verified_mask
        runner.skipped_mask = verified_mask | misclassified
        indices = np.flatnonzero(misclassified & runner.stable_mask)
        rounds = [r for r in suites.plan_gradient_rounds(uses_bpda) if r.share == 1]
        runner.attack_subset(indices, rounds, "misclassified: ")
    if uses_bpda:
        messages.append("The model has step functions that mask its gradient, so BPDA was added.")
        runner.run_rounds(suites.plan_gradient_rounds(uses_bpda))
    runner.run_rounds(suite.rounds)
    if suite.name == "quick" and is_nearly_verified(runner, verified_mask):
        shape, class_count = runner.x.shape[1:], runner.clean_logits.shape[1]
        runner.run_rounds(suites.plan_remainder_rounds(shape, class_count))
    if suite.name == "standard" and runner.context.classifier.supports_bfloat16:
        runner.run_rounds([suites.FLOAT32_ROUND])
    return [Diagnostic(message) for message in messages]
