"""The figures of a model that was trained without a defence, for comparison in a report."""

import numpy as np

from tfrobust.evaluation import suites
from tfrobust.evaluation.attack_runner import AttackRunner, Context
from tfrobust.evaluation.criteria import Criterion
from tfrobust.evaluation.inputs import Inputs
from tfrobust.evaluation.matched_rate import shift_context
from tfrobust.evaluation.probabilities import compute_auc, compute_log_probabilities
from tfrobust.evaluation.report import PlainBaseline
from tfrobust.evaluation.result_cache import ResultCache


def measure_plain_model(
    name: str, inputs: Inputs, criterion: Criterion, seed: int, max_count: int
) -> PlainBaseline:
    """Classifies all examples, and attacks up to `max_count` of the correct ones.

    The attack is short, and a detector's threshold is set on these very examples. Both can only
    favor the plain model.
    """
    engine, x, labels, classes, threat = inputs
    context = Context(engine, ResultCache(None, engine), seed, shows_progress=False)
    runner = AttackRunner(context, x, threat)
    scorer = criterion.create_scorer(runner, labels, classes)
    offsets = criterion.find_offsets(scorer)
    is_correct = (runner.clean_logits + offsets).argmax(1) == labels
    present = np.unique(labels[labels >= 0])
    attacked_classes = np.intersect1d(present, labels[scorer.attacked_indices])

    # Each class has an equal part of the sample, so that a rare one is measured too.
    class_sample_size = -(-max_count // max(len(attacked_classes), 1))
    samples = [
        context.sample_indices(is_correct & (labels == label), class_sample_size)
        for label in attacked_classes
    ]
    is_broken = np.zeros(len(labels), bool)
    if len(indices := np.concatenate([np.zeros(0, int), *samples])):
        attacked = AttackRunner(shift_context(context, offsets), x.select(indices), threat)
        attacked.run_rounds(suites.plan_short_rounds(x.shape[1:], engine.capabilities, threat))
        is_broken[indices] = ~attacked.stable_mask

    counts = np.bincount(labels[labels >= 0], minlength=len(classes))
    clean = np.bincount(labels[is_correct], minlength=len(classes)) / np.maximum(counts, 1)
    robust = clean.copy()
    for label, sample in zip(attacked_classes, samples, strict=True):
        robust[label] *= 1 - is_broken[sample].sum() / max(len(sample), 1)
    positive, is_attacked = scorer.positive_class, max_count > 0
    baseline = PlainBaseline(
        name=name,
        clean_accuracy=float(np.average(clean, weights=counts)),
        robust_accuracy=float(np.average(robust, weights=counts)) if is_attacked else None,
        balanced_clean_accuracy=float(clean[present].mean()),
        balanced_robust_accuracy=float(robust[present].mean()) if is_attacked else None,
        auc=compute_auc(compute_log_probabilities(runner), labels, positive),
        examples=int(counts.sum()),
        attacked_examples=len(indices),
    )
    if positive in present and len(present) > 1:
        alarms = (runner.clean_logits + offsets).argmax(1)[labels != positive] == positive
        baseline["recall"] = float(clean[positive])
        baseline["robust_recall"] = float(robust[positive]) if is_attacked else None
        baseline["false_positive_rate"] = float(alarms.mean())
    return baseline
