"""Runs attacks on a set of examples at one radius, and keeps the worst case of each."""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfrobust.data.indexed_array import IndexedArray
from tfrobust.evaluation.adaptation import adapt_rounds
from tfrobust.evaluation.engine import Engine
from tfrobust.evaluation.report import AdversarialExample
from tfrobust.evaluation.result_cache import ResultCache
from tfrobust.evaluation.suites import Round
from tfrobust.threats import Ball
from tfrobust.utils.progress import create_progress_bar

_MIN_ATTACKED_COUNT, _MIN_INCREMENT = 8, 32
# Constants of adaptive rounds.
_MIN_TOTAL_STEPS = 4000  # The first batch has at least this many steps in total.
_GAIN_FACTOR = 1.5  # An example is within reach below this multiple of the largest gain.
_MIN_SCALED_STEPS, _FULL_BUDGET_GAIN = 1000, 0.12


@dataclasses.dataclass(frozen=True)
class Context:
    """What all runners of one evaluation share."""

    engine: Engine
    cache: ResultCache
    seed: int
    shows_progress: bool

    def sample_indices(self, mask: np.ndarray, max_count: int) -> np.ndarray:
        """Returns a seeded random sample of the indices where `mask` is true, sorted."""
        rng = np.random.default_rng(self.seed)
        return np.sort(rng.permutation(np.flatnonzero(mask))[:max_count])


class RoundResult(NamedTuple):
    round: Round
    attacked_count: int
    success_mask: np.ndarray  # of this round
    stable_mask: np.ndarray  # after this round


def compute_margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns logits - logits[label] for each class, and -inf for the label itself."""
    rows = np.arange(len(labels))
    margins = np.nan_to_num(logits - logits[rows, labels, None])
    margins[rows, labels] = -np.inf
    return margins


class AttackRunner:
    """Attacks the model's own predictions, so it needs no labels.

    Attributes:
        predictions: The predicted class of each clean example; -1 where the model returns NaN.
        stable_mask: Whether the prediction has withstood every round of this runner.
        skipped_mask: The examples that `run_rounds` does not attack.
        adversarial_examples: By example index, the first input within the threat that changed the
            prediction, in any search of this runner, including `attack_subset`. Under L0 it is
            the one with the fewest edits.
        min_radii: The least norm of a perturbation that changed the prediction, or infinity.
    """

    def __init__(self, context: Context, x: IndexedArray, threat: Ball) -> None:
        self.context, self.x, self.threat = context, x, threat
        predictions, logits = [], []
        for chunk in x.iter_chunks():
            inputs = threat.convert_inputs(chunk).numpy()
            predictions.append(context.engine.predict_classes(inputs))
            logits.append(context.engine.compute_logits(inputs))
        self.predictions, self.clean_logits = np.concatenate(predictions), np.concatenate(logits)
        self.stable_mask = self.predictions >= 0
        self.skipped_mask = np.zeros(len(x), bool)
        self.adversarial_examples: dict[int, AdversarialExample] = {}
        self.min_radii = np.full(len(x), np.inf)
        self.results: list[RoundResult] = []
        self._clean_margins = compute_margins(self.clean_logits, self.predictions)
        self._best_margins = self._clean_margins.copy()  # the maximum over all candidates
        # The largest gain, and 90th percentile of the gains, of any long or gradient-free search.
        self._max_gain = self._gain_quantile = 0.0

    def read_inputs(self, indices: np.ndarray) -> np.ndarray:
        return self.threat.convert_inputs(self.x[indices]).numpy()

    def get_clean_margins(self) -> np.ndarray:
        """Returns the largest other logit minus that of the prediction, for each example."""
        return self._clean_margins.max(1)

    def get_pending_mask(self) -> np.ndarray:
        """Returns the examples that the next round attacks."""
        return self.stable_mask & ~self.skipped_mask

    def get_no_success_mask(self) -> np.ndarray:
        """Returns `stable_mask` without the examples that a search outside the rounds broke."""
        return self.stable_mask & np.isinf(self.min_radii)

    def get_zero_gain_mask(self) -> np.ndarray:
        """Returns the examples whose margin no candidate has increased."""
        return np.asarray((self._best_margins <= self._clean_margins).all(1))

    def run_rounds(self, rounds: Iterable[Round], title_prefix: str = "") -> None:
        rounds = adapt_rounds(rounds, self.threat, self.context.engine)
        for round_ in map(self._scale_steps, rounds):
            eligible_mask = (
                self.predictions >= 0 if round_.attacks_all_examples else self.get_pending_mask()
            )
            success_mask, attacked_count = np.zeros_like(eligible_mask), 0
            for index_batch in self._iter_index_batches(round_, eligible_mask, success_mask):
                success_mask |= self.attack_examples(index_batch, round_, title_prefix)
                attacked_count += len(index_batch)
            self.stable_mask = self.stable_mask & ~success_mask
            self.results.append(RoundResult(round_, attacked_count, success_mask, self.stable_mask))

    def attack_subset(
        self,
        indices: np.ndarray,
        rounds: Iterable[Round],
        title_prefix: str,
        epsilon: float | None = None,
    ) -> np.ndarray:
        """Runs `rounds` in a new runner at the radius `epsilon`. Returns the surviving indices."""
        if not len(indices):
            return indices
        threat = (
            self.threat if epsilon is None else dataclasses.replace(self.threat, epsilon=epsilon)
        )
        subset = AttackRunner(self.context, self.x.select(indices), threat)
        subset.run_rounds(rounds, title_prefix)
        for subset_index, example in subset.adversarial_examples.items():
            index = int(indices[subset_index])
            x = self.read_inputs(np.array([index]))
            if self.threat.contains(x, example.x[None], self.threat.epsilon)[0]:
                self._record_success(index, x[0], example)
        return indices[subset.stable_mask]

    def _get_remaining_fractions(self, indices: np.ndarray) -> np.ndarray:
        """Returns best margin / clean margin, which predicts success better than the margin."""
        if (
            not self.context.engine.capabilities.has_gradients
        ):  # A clean probability may be exactly 0.
            return -self._best_margins[indices].max(1)
        clean_margins = np.minimum(self._clean_margins[indices].max(1), -1e-30)
        return np.maximum(self._best_margins[indices].max(1) / clean_margins, 0)

    def _iter_index_batches(
        self, round_: Round, eligible_mask: np.ndarray, success_mask: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yields the indices to attack. The caller updates `success_mask` after each batch.

        An attack's gain on an example is the decrease of that example's remaining fraction.
        """
        indices = np.flatnonzero(eligible_mask & (self.threat.epsilon > 0))
        if round_.example_fraction == 1 and not round_.adaptive:
            yield indices
            return
        indices = indices[np.argsort(self._get_remaining_fractions(indices), kind="stable")]
        fractions = self._get_remaining_fractions(indices)
        start = 0
        end = max_end = max(math.ceil(round_.example_fraction * len(indices)), _MIN_ATTACKED_COUNT)
        if round_.adaptive:
            min_size = _MIN_TOTAL_STEPS // (round_.steps * max(round_.targets, 1))
            end = max(max_end // 4, min_size, _MIN_ATTACKED_COUNT)
        while start < min(end, len(indices)):
            yield indices[start:end]
            start = end
            gains = fractions[:end] - self._get_remaining_fractions(indices[:end])
            max_gain = max(gains.max(), self._max_gain)
            if round_.example_fraction < 1 or not round_.attack.uses_gradients:
                self._max_gain = max_gain
                self._gain_quantile = max(np.quantile(gains, 0.9), self._gain_quantile)
            end = min(int(np.searchsorted(fractions, _GAIN_FACTOR * max_gain)), max_end)
            if start < len(indices) and success_mask[indices[start // 2 : start]].mean() >= 0.02:
                end = max(end, start + max(start // 2, _MIN_INCREMENT))

    def _scale_steps(self, round_: Round) -> Round:
        """Shortens a long adaptive search, which gains little on a smooth model."""
        if not round_.adaptive or round_.steps < _MIN_SCALED_STEPS:
            return round_
        factor = np.clip((self._gain_quantile / _FULL_BUDGET_GAIN) ** 2, 0.1, 1)
        return dataclasses.replace(round_, steps=round(round(factor, 1) * round_.steps))

    def attack_examples(self, indices: np.ndarray, round_: Round, title_prefix: str) -> np.ndarray:
        """Runs all restarts and targets of `round_`. Returns a success mask over all examples."""
        engine, success_mask = self.context.engine, np.zeros_like(self.stable_mask)
        is_refinement = round_.example_fraction < 1 or round_.attack.minimizes_norm
        margins = self._best_margins if is_refinement else self._clean_margins
        targets = np.argsort(-margins[indices], 1, kind="stable")[:, :-1]
        targets = np.tile(targets[:, : max(round_.targets, 1)], round_.restarts)
        # One queue of (example, target) runs keeps the batches full as examples drop out.
        run_indices, run_targets = np.tile(indices, targets.shape[1]), targets.T.ravel()
        queue = np.arange(len(run_indices))
        title, is_visible = title_prefix + round_.name, self.context.shows_progress
        with create_progress_bar(title, len(queue), "run", is_visible) as progress_bar:
            while len(queue):
                batch = engine.get_first_batch(queue, round_.attack.width)
                stream_id = zlib.crc32(repr((round_, int(batch[0]), int(indices[0]))).encode())
                success_mask[
                    self._attack_batch(round_, run_indices[batch], run_targets[batch], stream_id)
                ] = True
                queue = queue[len(batch) :]
                if not round_.attack.minimizes_norm:
                    queue = queue[~success_mask[run_indices[queue]]]
                progress_bar.update(len(run_indices) - len(queue) - progress_bar.n)
        return success_mask

    def _attack_batch(
        self, round_: Round, indices: np.ndarray, targets: np.ndarray, stream_id: int
    ) -> np.ndarray:
        """Runs one attack, validates its candidates, and returns the indices that it broke."""
        engine, threat = self.context.engine, self.threat
        x, labels = self.read_inputs(indices), self.predictions[indices]
        batch, seed = (x, labels, targets.astype(np.int32)), (stream_id >> 1, self.context.seed)

        def run_attack() -> tuple[np.ndarray, ...]:
            x_adv = engine.run_attack(round_, threat, batch, seed)
            x_adv, predictions = self._classify_candidates(x, x_adv, labels)
            margins = compute_margins(engine.compute_logits(x_adv), labels)
            return predictions, margins, x_adv[predictions != labels]

        key = [round_, seed, *threat.get_cache_key(), *batch]
        predictions, margins, x_adv = self.context.cache.get_or_compute(key, run_attack)
        np.maximum.at(self._best_margins, indices, margins)
        for row, candidate in zip(np.flatnonzero(predictions != labels), x_adv, strict=True):
            example = AdversarialExample(candidate, int(predictions[row]))
            self._record_success(int(indices[row]), x[row], example)
        return indices[predictions != labels]

    def _classify_candidates(
        self, x: np.ndarray, x_adv: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `x_adv` with `x` for each invalid candidate, and the worst vote on each."""
        x_adv, invalid_mask = x_adv.copy(), ~self.threat.contains(x, x_adv, self.threat.epsilon)
        x_adv[invalid_mask] = x[invalid_mask]
        votes = self.context.engine.collect_votes(x_adv)
        return x_adv, votes[np.arange(len(x)), (votes != labels[:, None]).argmax(1)]

    def record_candidates(
        self, indices: np.ndarray, x_adv: np.ndarray, replaces: bool = False
    ) -> None:
        """Validates candidates from outside the rounds, and records those that succeed."""
        if not len(indices):
            return
        x, labels = self.read_inputs(indices), self.predictions[indices]
        x_adv, predictions = self._classify_candidates(x, x_adv, labels)
        for row in np.flatnonzero(predictions != labels):
            example = AdversarialExample(x_adv[row], int(predictions[row]))
            self._record_success(int(indices[row]), x[row], example, replaces)

    def _record_success(
        self, index: int, x: np.ndarray, example: AdversarialExample, replaces: bool = False
    ) -> None:
        norm = self.threat.measure_perturbation(x, example.x)
        if not self.threat.is_continuous:
            replaces = norm < self.min_radii[index]
        if replaces or index not in self.adversarial_examples:
            self.adversarial_examples[index] = example
        self.min_radii[index] = min(self.min_radii[index], norm)
