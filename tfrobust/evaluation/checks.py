"""Checks for metrics that are overstated or meaningless."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfrobust.evaluation import suites
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.budget import check_convergence
from tfrobust.evaluation.report import Diagnostic
from tfrobust.threats import StructuredThreat

_SAMPLE_SIZE = 64
_NEGLIGIBLE_ACCURACY = 0.01  # An accuracy this low cannot be overstated by more.


def run_checks(
    runner: AttackRunner, suite: suites.Suite, uses_bpda: bool, verified_mask: np.ndarray
) -> list[Diagnostic]:
    """Checks the attacks that `runner` has run. Signs of gradient masking add one more attack."""
    diagnostics = []
    if suite.query_budget:
        diagnostics += check_convergence(runner, suite.query_budget)
    elif not runner.context.engine.capabilities.has_gradients:
        diagnostics += _check_query_search(runner) if suite.is_complete else []
    elif symptoms := [
        *_check_gradients(runner, uses_bpda),
        *_check_gradient_free_successes(runner),
        *_check_unlimited_radius(runner, uses_bpda),
    ]:
        round_ = suites.plan_gradient_free_round(runner.x.shape[1:])
        runner.skipped_mask = verified_mask
        runner.run_rounds([dataclasses.replace(round_, name=f"{round_.name} (added)")])
        message = " ".join([*symptoms, "A full gradient-free search was added."])
        if is_failure := bool(
            np.mean(runner.get_no_success_mask() & ~verified_mask) > _NEGLIGIBLE_ACCURACY
        ):
            message += (
                " The model masks its gradients, so its true robustness may be far lower. "
                "Evaluate it without its non-differentiable operations."
            )
        diagnostics.append(Diagnostic(message, is_failure))
    if not suite.is_complete:
        diagnostics.append(_run_spot_check(runner))
    return diagnostics


def _check_query_search(runner: AttackRunner) -> list[Diagnostic]:
    """Without gradients, a longer search on a sample shows whether the attacks have converged."""
    indices = runner.context.sample_indices(runner.get_pending_mask(), _SAMPLE_SIZE)
    rounds, diagnostics = [suites.plan_gradient_free_round(runner.x.shape[1:])], []
    success_count = len(indices) - len(runner.attack_subset(indices, rounds, "spot check: "))
    if success_count > max(0.05 * len(indices), 1):
        message = (
            f"A longer search broke {success_count} of {len(indices)} examples that had withstood "
            "the attacks, so the true robustness is lower. Try --attacks=standard."
        )
        diagnostics.append(Diagnostic(message, is_failure=True))
    if runner.context.engine.classifier.trees is None and not isinstance(
        runner.threat, StructuredThreat
    ):
        message = "The model has no gradients and no readable trees, so the search was random."
        no_success_mask = runner.get_no_success_mask() & runner.get_pending_mask()
        zero_gain_count = np.sum(no_success_mask & runner.get_zero_gain_mask())
        if is_flat := bool(zero_gain_count > 0.5 * no_success_mask.sum()):
            message += (
                f" Its probabilities gave no direction for {zero_gain_count} of "
                f"{no_success_mask.sum()} unbroken examples, so its true robustness may be far "
                "lower."
            )
        diagnostics.append(Diagnostic(message, is_flat))
    return diagnostics


def check_decision_rule(runner: AttackRunner) -> list[Diagnostic]:
    """An estimator's `predict` may apply a rule other than a threshold, which no score reveals."""
    indices = runner.context.sample_indices(runner.stable_mask, 1000)
    if not len(indices):
        return []
    count = runner.context.engine.classifier.count_overridden_predictions(
        runner.read_inputs(indices)
    )
    message = (
        f"The estimator's `predict` is no threshold on its probabilities for {count} of "
        f"{len(indices)} examples. The attacks follow the probabilities, so they may miss inputs "
        "that change `predict`. Fold its rule into `predict_proba`."
    )
    return [Diagnostic(message, is_failure=count > 0.01 * len(indices))] if count else []


def needs_bpda(runner: AttackRunner) -> bool:
    """Whether smoothing the model's step functions changes its gradient."""
    indices = runner.context.sample_indices(runner.get_pending_mask(), 16)
    if not (runner.context.engine.has_step_functions and len(indices)):
        return False
    plain, smoothed = (np.nan_to_num(_compute_gradients(runner, indices, s)) for s in (False, True))
    return bool(np.abs(plain - smoothed).sum() > 0.01 * np.abs(smoothed).sum())


def _compute_gradients(runner: AttackRunner, indices: np.ndarray, uses_bpda: bool) -> np.ndarray:
    """Returns the gradients at clean and at noisy inputs, as (2, examples, features)."""
    x, (low, high, scale) = runner.read_inputs(indices), runner.threat.limits
    noise = np.random.default_rng(0).uniform(-1, 1, x.shape).astype(np.float32)
    noise /= np.linalg.norm(noise[0].ravel(), runner.threat.order)
    x_noisy = np.clip(x + np.float32(runner.threat.epsilon) * scale * noise, low, high)
    labels, engine = runner.predictions[indices], runner.context.engine
    gradients = [engine.compute_gradients(inputs, labels, uses_bpda) for inputs in (x, x_noisy)]
    return np.where(scale > 0, gradients, 0).reshape(2, len(x), -1)


def _check_gradients(runner: AttackRunner, uses_bpda: bool) -> list[str]:
    indices = runner.context.sample_indices(runner.get_pending_mask(), _SAMPLE_SIZE)
    if not len(indices):
        return []
    gradients = _compute_gradients(runner, indices, uses_bpda)
    defect_masks = {
        "zero": (gradients == 0).all((0, 2)),
        "not finite": ~np.isfinite(gradients).all((0, 2)),
    }
    return [
        f"The gradient is {defect} for {mask.sum()} of {len(indices)} unbroken examples checked."
        for defect, mask in defect_masks.items()
        if mask.mean() > 0.05
    ]


def _check_gradient_free_successes(runner: AttackRunner) -> list[str]:
    """Gradient-free attacks should add few successes to those of gradient attacks."""
    masks = [r.success_mask for r in runner.results if r.round.attack.uses_gradients]
    if not masks or not runner.threat.is_continuous:  # A gradient says little about a large edit.
        return []
    success_count = np.sum(~np.any(masks, 0) & (runner.predictions >= 0) & ~runner.stable_mask)
    robust_count = success_count + runner.get_no_success_mask().sum()
    if success_count < max(5, 0.1 * robust_count):
        return []
    return [
        f"Attacks without gradients broke {success_count} of the {robust_count} examples that "
        "withstood the gradient attacks."
    ]


def _check_unlimited_radius(runner: AttackRunner, uses_bpda: bool) -> list[str]:
    """If every input is allowed, an effective attack succeeds on every example."""
    threat, indices = runner.threat, runner.context.sample_indices(runner.get_pending_mask(), 32)
    # A frozen or constrained feature may determine the class.
    if (
        not len(indices)
        or not np.all(threat.scale)
        or threat.constraints
        or not threat.is_continuous
    ):
        return []
    radius = threat.compute_diameter(runner.x.shape[1:])
    if np.isinf(radius):
        magnitude = float(np.abs(runner.read_inputs(indices) / threat.scale).max())
        radius = 100 * max(threat.epsilon, magnitude)
    robust_indices, max_robust_count = indices, max(2, 0.1 * len(indices))
    # Far from the data even a smooth model can have zero gradients, so smaller radii count too.
    for fraction in (1, 1 / 4, 1 / 16, 1 / 64):
        rounds, epsilon = (
            suites.plan_gradient_rounds(uses_bpda),
            max(fraction * radius, threat.epsilon),
        )
        robust_indices = runner.attack_subset(robust_indices, rounds, "unlimited radius: ", epsilon)
        if len(robust_indices) < max_robust_count:
            return []
    return [
        f"{len(robust_indices)} of {len(indices)} examples survive gradient attacks at any radius."
    ]


def _run_spot_check(runner: AttackRunner) -> Diagnostic:
    """Runs the quick suite on a sample of the examples that withstood a list of attacks."""
    indices = runner.context.sample_indices(runner.stable_mask, _SAMPLE_SIZE)
    rounds = suites.plan_quick_rounds(runner.x.shape[1:])
    success_count = len(indices) - len(runner.attack_subset(indices, rounds, "spot check: "))
    return Diagnostic(
        "The accuracy holds for the named attacks only. In a spot check, the quick suite broke "
        f"{success_count} of {len(indices)} examples that withstood them. The accuracy does not "
        "count these; the results by example do.",
        is_failure=success_count > 0.05 * len(indices),
    )


def check_degenerate_predictions(
    predictions: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> list[str]:
    """Returns a message if the model returns NaN, is constant, or is no better than chance.

    Such a model can be perfectly stable. `predictions` is -1 for NaN, `labels` -1 for unlabeled.
    """
    if nan_count := int(np.sum(predictions < 0)):
        return [f"The model returns NaN for {nan_count} clean examples."]
    labeled = labels >= 0
    if len(set(labels[labeled])) == 1:  # A constant prediction may be correct.
        return []
    if len(labels) >= 10 and len(set(predictions)) == 1:
        return [
            f"The model is constant: it predicts {classes[predictions[0]]!r} for every example, so "
            "its robust accuracy is that class's frequency. If it expects pixels from 0 to 255, "
            "state those bounds. If it was trained here, train for longer or at a smaller radius."
        ]
    predictions, labels = predictions[labeled], labels[labeled]
    if len(labels) < 20:
        return []
    label_rates, prediction_rates = (
        np.bincount(v, minlength=len(classes)) / len(labels) for v in (labels, predictions)
    )
    chance, accuracy = float(label_rates @ prediction_rates), float(np.mean(predictions == labels))
    tolerance = 2 * np.sqrt(chance * (1 - chance) / len(labels))
    if accuracy - chance > np.clip(tolerance, 0.05 * (1 - chance), 0.2 * (1 - chance)):
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, which is at chance ({chance:.1%}). Check that the "
        "classes are in the model's order and that it expects inputs on this scale (for 0-255, "
        "state the bounds)."
    ]


def check_class_order(predictions: np.ndarray, labels: np.ndarray, classes: list[str]) -> list[str]:
    """Returns a message if the predictions fit the classes sorted as text, as Keras sorts them."""
    predictions, labels = predictions[labels >= 0], labels[labels >= 0]
    if len(labels) < 20:
        return []
    accuracy = np.mean(predictions == labels)
    text_order_accuracy = np.mean(np.argsort(classes)[predictions] == labels)
    if text_order_accuracy - accuracy < max(0.1, (1 - accuracy) / 3):
        return []
    return [
        f"Clean accuracy is {accuracy:.1%} with the classes in the order {', '.join(classes)}, and "
        f"{text_order_accuracy:.1%} with them sorted as text, as Keras sorts directories. For that "
        f"order, pass --classes={','.join(sorted(classes))} (in Python, classes=)."
    ]


def check_labels(labels: np.ndarray, classes: list[str], is_inferred: bool) -> list[Diagnostic]:
    """Reports assumptions about the labels. `is_inferred` is true if no `classes` were given."""
    diagnostics = []
    if is_inferred and (classes[0], classes[-1]) == ("1", str(len(classes))):
        diagnostics.append(Diagnostic("The labels count from 1, so 1 is the first output."))
    if 0 < (unlabeled_count := np.sum(labels < 0)) < len(labels):
        message = f"{unlabeled_count:,} examples have no label, and count for stability alone."
        if is_ambiguous := len(set(labels)) == 2:
            message += " If -1 is a class, rename it to 0."
        diagnostics.append(Diagnostic(message, is_ambiguous))
    return diagnostics
