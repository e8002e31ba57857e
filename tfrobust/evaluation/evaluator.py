"""`tfrobust.evaluate`: runs the attacks, checks them, and computes the curves and metrics."""

import dataclasses
import functools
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
    suites,
    verification,
)
from tfrobust.evaluation.analysis import Analysis, AttackedExamples, Section, merge_sections
from tfrobust.evaluation.attack_runner import AttackRunner, Context
from tfrobust.evaluation.budget import plan_model_suite
from tfrobust.evaluation.criteria import create_criterion
from tfrobust.evaluation.engine import GRADIENT_DRAW_COUNT, VOTE_COUNT
from tfrobust.evaluation.preprocessing_check import check_preprocessing
from tfrobust.evaluation.probabilities import add_score_metrics
from tfrobust.evaluation.report import Diagnostic, Report, Verdicts
from tfrobust.evaluation.result_cache import ResultCache
from tfrobust.evaluation.scorer import Scorer
from tfrobust.models.base import NumpyClassifier
from tfrobust.networks.calibration import Calibration, get_calibration
from tfrobust.registries import MODALITIES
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
    model: object,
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
    query_budget: int | None = None,
    analyses: Sequence[Analysis] | None = None,
    calibration: Calibration | None = None,
) -> Report:
    """Measures the fraction of predictions that withstand every attack within `threat`.

    Args:
        model: A Keras classifier, a PyTorch module, an ONNX Runtime session, an object with
            scikit-learn's `predict_proba`, a LightGBM or XGBoost booster, or a function from a
            float32 batch to class scores or, in NumPy, to labels. Images are channels-last.
        data: (x, y), x alone, or a `tf.data.Dataset` of either. uint8 images are scaled to the
            threat's bounds. Without labels, the result is the stability of the predictions.
        threat: `Linf`, `L2`, for rows `L0`, or for strings `TextEdits`.
        attacks: "quick", "standard" (AutoAttack), "none", or a list such as "fgsm,pgd-40".
        classes: The names of the model's classes, in the order of its outputs.
        radii: Further radii for the curve. Default: 0.25, 0.5 and 0.75 times the threat's.
        gammas: Penalties for the Wasserstein attack. Default: five, on 64 random examples.
        seed: The seed of all random starts and samples.
        self_check: Whether to check for gradient masking. If false, the result is not trusted.
        progress: Whether to show the progress of long phases on standard error.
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
        query_budget: For a model without exact gradients, the most inputs that it is given for
            each example. Default: 1,000 for `quick` and 5,000 for `standard` on images or with
            only labels, and otherwise no limit.
        analyses: What follows the attacks, in place of the audit that `edit_threat` selects.
        calibration: Gives the probabilities that are scored. Default: that of a model from
            `networks.load` or `train`.

    Returns:
        The metrics, and in `verdicts` the result for each example, in input order.

    Raises:
        InputError: The model, the data and the threat do not fit each other.
    """
    start_time = time.perf_counter()
    if not isinstance(threat, Ball):
        raise InputError("threat must be Linf, L2, L0 or TextEdits. For Wasserstein, pass gammas.")
    curves.validate_curve_options(threat, radii, gammas)
    engine, x, labels, names, threat = inputs.prepare_inputs(
        model, data, threat, classes, jit_compile
    )
    suite = plan_model_suite(attacks, engine, threat, query_budget)
    if analyses is None:
        column_names = column_names or inputs.get_column_names(model, data)
        keywords = {"edit_threat": edit_threat, "column_names": column_names}
        analyses = [a for kind in MODALITIES for a in kind.infer_analyses(threat, x, **keywords)]
    analyses = [
        *analyses,
        functools.partial(curves.compute_radius_curve, radii=radii),
        functools.partial(curves.compute_wasserstein_curve, gammas=gammas),
    ]
    group_names = inputs.read_groups(groups, len(x))
    is_copy = population.find_training_copies(model if exclude_training else None, x, group_names)
    runner = AttackRunner(Context(engine, ResultCache(journal, engine), seed, progress), x, threat)
    scored_labels = population.hide_labels(labels, is_copy)
    scorer = create_criterion(attacked_class).create_scorer(runner, scored_labels, names)

    calibration = calibration or get_calibration(model)
    # A calibrated model is one that tfrobust trained, which holds its own preprocessing.
    failures = check_preprocessing(runner, scored_labels) if self_check and not calibration else []
    report = _compute_report(scorer, suite, analyses, self_check, attacked_class, failures)
    assert report.verdicts is not None
    if isinstance(engine.classifier, NumpyClassifier) and not engine.capabilities.has_gradients:
        queries = engine.classifier.query_count if report.verdicts.proved is None else None
        report = dataclasses.replace(report, queries=queries, query_budget=suite.query_budget)
    report = add_score_metrics(report, runner, scored_labels, calibration).with_diagnostics(
        *checks.check_labels(labels, names, is_inferred=classes is None)
    )
    report = population.describe_exclusion(report, labels, is_copy)
    report = population.count_groups(report, group_names)
    unlabeled_indices = np.flatnonzero((labels < 0) & ~is_copy)
    if report.verdicts and pool.is_pool_applicable(report, len(unlabeled_indices)):
        test = pool.Sample(report.verdicts, np.flatnonzero(scored_labels >= 0))
        report = pool.add_pool_estimate(
            report, test, pool.Sample(report.verdicts, unlabeled_indices)
        )
    return dataclasses.replace(report, seconds=round(time.perf_counter() - start_time, 2))


def _compute_report(
    scorer: Scorer,
    suite: suites.Suite,
    analyses: Sequence[Analysis],
    self_check: bool,
    attacked_class: str | int | None,
    failures: list[str],
) -> Report:
    """Checks the clean predictions, then verifies, attacks and analyzes the attacked examples."""
    runner, labels = scorer.clean_runner, scorer.labels
    context, threat = runner.context, runner.threat
    defects = scorer.check_degenerate_scores()
    failures = (
        checks.check_class_order(runner.predictions, labels, scorer.classes) or failures or defects
    )
    diagnostics = [Diagnostic(message, is_failure=True) for message in failures]
    diagnostics += checks.check_decision_rule(runner)
    if not self_check:
        diagnostics.append(Diagnostic("The checks were disabled by self_check=False.", True))
    # No further attack could make a degenerate model's accuracy meaningful.
    runs_checks = self_check and threat.epsilon > 0 and not (failures and (labels >= 0).any())
    if not len(indices := scorer.attacked_indices):
        suite = suites.plan_suite("none")
        diagnostics.append(Diagnostic(f"No example has the class {attacked_class}.", True))
    elif len(indices) < len(labels):
        runner, labels = AttackRunner(context, runner.x.select(indices), threat), labels[indices]
    runs_checks = runs_checks and bool(suite.rounds)

    verified, unsupported_layer = verification.verify_predictions(runner, suite)
    verified_mask = np.zeros(len(labels), bool) if verified is None else verified
    uses_bpda = runs_checks and checks.needs_bpda(runner)
    diagnostics += run_attacks(runner, labels, suite, uses_bpda, verified_mask)
    if runs_checks:
        diagnostics += checks.run_checks(runner, suite, uses_bpda, verified_mask)
    examples = AttackedExamples(runner, labels, suite, uses_bpda, scorer)
    sections = [analysis(examples) for analysis in (scorer.compute_section, *analyses)]
    verification.check_verification(runner, verified_mask)

    verdicts = Verdicts(
        runner.predictions,
        labels,
        runner.get_no_success_mask() if suite.rounds else verified_mask,
        runner.read_inputs,
        runner.adversarial_examples,
        verified,
        margins=runner.get_clean_margins(),
    )
    scored = dataclasses.replace(verdicts, stable=curves.get_scored_stable_mask(runner, suite))
    fields = metrics.compute_metrics(scored, runner.results, scorer.classes)
    verdicts, fields = scorer.expand_results(verdicts, fields)
    section = functools.reduce(merge_sections, sections, Section(intervals=fields["intervals"]))
    fields.update(section)
    return Report(
        **fields,
        diagnostics=tuple(diagnostics),
        suite=suite.name,
        suite_title=suite.title,
        threat=metrics.describe_threat(threat),
        seed=context.seed,
        seconds=0.0,
        versions=_VERSIONS,
        device=hardware.describe_device(context.engine.strategy),
        unsupported_layer=unsupported_layer,
        verdicts=verdicts,
        defects=tuple(Diagnostic(message, is_failure=True) for message in defects),
    )


def is_nearly_verified(runner: AttackRunner, verified_mask: np.ndarray) -> bool:
    """Whether so few examples are neither verified nor broken that all can have full budgets."""
    verified_count = verified_mask.sum()
    max_count = min(verified_count / 2, max(_MIN_REMAINDER_COUNT, verified_count / 10))
    return bool(0 < runner.get_pending_mask().sum() <= max_count)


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
    messages = [*suite.warnings, *runner.context.engine.classifier.diagnostics]
    if runner.context.engine.is_stochastic:
        messages.append(
            f"The model is random at inference. Attacks average {GRADIENT_DRAW_COUNT} calls. A "
            f"prediction is the mode of {VOTE_COUNT} calls, and is robust only if all agree."
        )
    if suite.is_complete and not suite.query_budget:
        # A misclassified example counts for stability alone, so it gets only short attacks.
        misclassified = (labels >= 0) & (runner.predictions != labels) & ~verified_mask
        runner.skipped_mask = verified_mask | misclassified
        indices = np.flatnonzero(misclassified & runner.stable_mask)
        rounds = [r for r in suites.plan_gradient_rounds(uses_bpda) if r.example_fraction == 1]
        if not runner.context.engine.capabilities.has_gradients:
            rounds = [suites.plan_gradient_free_round(runner.x.shape[1:], 100)]
        runner.attack_subset(indices, rounds, "misclassified: ")
    if uses_bpda:
        messages.append("The model has step functions that mask its gradient, so BPDA was added.")
        runner.run_rounds(suites.plan_gradient_rounds(uses_bpda))
    runner.run_rounds(suite.rounds)
    if (
        suite.name == "quick"
        and runner.threat.is_continuous
        and is_nearly_verified(runner, verified_mask)
    ):
        shape, class_count = runner.x.shape[1:], runner.clean_logits.shape[1]
        runner.run_rounds(suites.plan_remainder_rounds(shape, class_count))
    if suite.name == "standard" and runner.context.engine.supports_bfloat16:
        runner.run_rounds([suites.FLOAT32_ROUND])
    return [Diagnostic(message) for message in messages]
