"""The report's sections on text: verified recall by edits, and false positives by length."""

import dataclasses

import numpy as np
import pandas as pd

from tfrobust.evaluation.analysis import AttackedExamples, Section
from tfrobust.evaluation.report import Remark, Verdicts
from tfrobust.modalities.text.arrays import decode_texts, get_texts
from tfrobust.modalities.text.threat import TextEdits

_MIN_LISTED_EDIT_COUNT = 5
_LENGTH_EDGES = (0, 40, 80, 160, 320, 1000, np.inf)
_MIN_SURVIVING_FRACTION = 0.5


def _describe_verified_recall(examples: AttackedExamples) -> dict[str, Remark]:
    runner, threat = examples.runner, examples.runner.threat
    indices = np.flatnonzero(examples.labels >= 0)
    if not isinstance(threat, TextEdits) or threat.network is None or not len(indices):
        return {}

    def compute_recall(edit_count: int) -> float:
        verify = dataclasses.replace(threat, epsilon=edit_count).verify_predictions
        batches = runner.context.engine.split_batches(indices)
        masks = [verify(runner.read_inputs(batch), examples.labels[batch]) for batch in batches]
        return float(np.mean(np.concatenate([mask for mask in masks if mask is not None])))

    counts = sorted({*range(_MIN_LISTED_EDIT_COUNT + 1), int(threat.epsilon)})
    recalls = {str(count): compute_recall(count) for count in counts}
    listing = ", ".join(f"{recall:.1%} at {count}" for count, recall in recalls.items())
    sentences = [f"Verified recall by the number of edits, with any added text: {listing}."]
    if recalls["1"] < _MIN_SURVIVING_FRACTION * recalls["0"]:
        sentences.append(
            "In most detected texts one word carries the class, and one edit of it removes the "
            "evidence. No model of this kind can be robust on such texts."
        )
    return {"Verified recall": Remark(sentences=sentences, values=recalls)}


def _describe_false_positives(examples: AttackedExamples) -> dict[str, Remark]:
    scorer = examples.scorer
    runner, positive = scorer.clean_runner, scorer.positive_class
    indices = np.flatnonzero((scorer.labels >= 0) & (scorer.labels != positive))
    if positive is None or not len(indices):
        return {}
    lengths = list(map(len, get_texts(runner.x.select(indices))))
    bins = pd.cut(lengths, _LENGTH_EDGES, right=False)
    groups = pd.Series(runner.predictions[indices] == positive).groupby(bins, observed=True)
    parts, values = [], {}
    for interval, is_flagged in groups:
        low, high = interval.left, interval.right
        name = f"{low:.0f} to {high - 1:.0f}" if np.isfinite(high) else f"{low:.0f} or more"
        values[name] = float(is_flagged.mean())
        parts.append(f"{values[name]:.1%} of {len(is_flagged):,} at {name}")
    sentence = f"False positives by the number of characters: {', '.join(parts)}."
    return {"False positives by length": Remark(sentences=[sentence], values=values)}


def analyze_texts(examples: AttackedExamples) -> Section:
    return Section(
        remarks=_describe_verified_recall(examples) | _describe_false_positives(examples)
    )


def build_edited_table(verdicts: Verdicts, names: np.ndarray) -> pd.DataFrame:
    """Returns the table of `adversarial.csv`: each detected text, and its form that evades."""
    rows = [
        (
            names[index],
            *decode_texts(np.stack([verdicts.read_inputs(np.array([index]))[0], example.x])),
        )
        for index, example in sorted(verdicts.adversarial_examples.items())
        if not verdicts.misclassified[index]
    ]
    return pd.DataFrame(rows, columns=["input", "original", "adversarial"])
