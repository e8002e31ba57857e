"""Stops weak trials early, by asynchronous successive halving (Li et al. 2020, arXiv 1810.05934).

A rung is the first validation from a fraction of the steps on. A trial continues only if its score
there is in the top third of the trials that have reached that rung.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfrobust.evaluation.report import Verdicts
from tfrobust.experiments.callbacks import SCORE_TAG
from tfrobust.experiments.plan import Plan

History = Sequence[dict[str, float]]

_RUNG_FRACTIONS = (1 / 12, 1 / 4)
_REDUCTION_FACTOR = 3


class TrialPrunedError(Exception):
    def __init__(self, history: History) -> None:
        self.history = history


def get_rung_entries(history: History, steps: int) -> list[dict[str, float]]:
    """Returns the validation scalars at each rung that the trial has reached."""
    scored = [entry for entry in history if SCORE_TAG in entry and entry["step"] < steps]
    later = ([e for e in scored if e["step"] >= fraction * steps] for fraction in _RUNG_FRACTIONS)
    return [entries[0] for entries in later if entries]


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving:
    """Implements `callbacks.Pruner`. `other_scores` has the rung scores of each earlier trial."""

    plan: Plan
    other_scores: Sequence[Sequence[float]]

    def compute_score(self, verdicts: Verdicts) -> float:
        return self.plan.threat.criterion.compute_trial_score(verdicts, self.plan.splits)

    def check_history(self, history: History) -> None:
        for rung, entry in enumerate(get_rung_entries(history, self.plan.config.steps)):
            scores = [scores[rung] for scores in self.other_scores if rung < len(scores)]
            better_count = sum(score > entry[SCORE_TAG] for score in scores)
            if entry is history[-1] and better_count > len(scores) // _REDUCTION_FACTOR:
                raise TrialPrunedError(history)

    def estimate_final_score(
        self, history: History, finished: Sequence[tuple[Sequence[float], float]]
    ) -> float:
        """Adds to a stopped trial's score the mean gain of the finished trials since its rung.

        `finished` has their rung scores and final scores. The estimate is at most their best.
        """
        rung = len(get_rung_entries(history, self.plan.config.steps)) - 1
        gains = [final - scores[rung] for scores, final in finished if rung < len(scores)]
        best_score = max((final for _, final in finished), default=1.0)
        return float(np.clip(history[-1][SCORE_TAG] + np.mean(gains or [0.0]), 0, best_score))
