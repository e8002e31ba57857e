"""A search on raw strings, for any model: look-alikes, benign words, and then typos."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrobust.attacks import RowAttack
from tfrobust.attacks.rows import compute_margins
from tfrobust.modalities.text.arrays import decode_texts, encode_texts
from tfrobust.modalities.text.folding import list_variants

if TYPE_CHECKING:
    from tfrobust.modalities.text.threat import TextEdits

ADDED_LENGTH = 600  # The most characters by which a candidate is longer than the longest text.
_WORD_COUNTS = (1, 3, 20, 100)
_TYPO_CHARACTERS = ("", " ", ".", "x", "q")
_ZERO_WIDTH_SPACE, _MAX_BATCH_VALUE_COUNT = "\u200b", 2**22

# It yields candidates, and receives their margins.
Search = Generator[list[str], np.ndarray, None]


@dataclasses.dataclass(frozen=True)
class TextProblem:
    """A batch to attack. `compute_logits` takes code points."""

    compute_logits: Callable[[np.ndarray], np.ndarray]
    threat: "TextEdits"
    x: np.ndarray
    labels: np.ndarray


def _list_disguises(text: str, rng: np.random.Generator) -> list[str]:
    """Returns texts that fold as `text` does, but for the case of a few scripts."""

    def replace_characters(fraction: float) -> str:
        draws = zip(map(list_variants, text), text, rng.random((len(text), 2)), strict=True)
        return "".join(
            v[int(b * min(len(v), 3))] if v and a < fraction else c for v, c, (a, b) in draws
        )

    cases = [
        "".join(change(c) if c.isascii() else c for c in text) for change in (str.lower, str.upper)
    ]
    return [*map(replace_characters, (0.3, 1, 1)), *cases, _ZERO_WIDTH_SPACE.join(text)]


def _search_text(
    text: str, words: Sequence[str], edit_count: int, steps: int, rng: np.random.Generator
) -> Search:
    """Keeps the best candidate of each stage. A tie is accepted, since a model may be flat."""
    disguises = [text, *_list_disguises(text, rng)]
    text = disguises[-1 - (yield disguises)[::-1].argmax()]
    suffixes = ["", *(" " + " ".join((list(words[:n]) * 100)[:100]) for n in _WORD_COUNTS)]
    suffixes = [suffix[: ADDED_LENGTH // 2] for suffix in suffixes]
    margins = yield [f"{suffix.strip()} {text}{suffix}" if suffix else text for suffix in suffixes]
    suffix = suffixes[margins.argmax()]
    prefix = f"{suffix.strip()} " if suffix else ""
    position_count = (steps - len(disguises) - len(suffixes)) // max(edit_count, 1) - 2 * len(
        _TYPO_CHARACTERS
    )
    for _ in range(edit_count if position_count > 0 and text else 0):
        positions = rng.permutation(len(text))[:position_count]
        margins = yield [f"{prefix}{text[:p]}~{text[p + 1 :]}{suffix}" for p in positions]
        best = positions[margins.argmax()]
        typos = [
            text[:best] + c + text[end:]
            for c in ("~", *_TYPO_CHARACTERS[1:])
            for end in (best, best + 1)
        ]
        typos[0] = text[:best] + text[best + 1 :]
        text = typos[(yield [prefix + typo + suffix for typo in typos]).argmax()] or text


@dataclasses.dataclass(frozen=True)
class TextSearch(RowAttack):
    """Runs the searches of all texts side by side, so that the model gets large batches.

    It takes at most `steps` queries for each text, of which the ranking of the threat's words may
    take a quarter.
    """

    def create_problem(self, *arguments: Any) -> TextProblem:
        return TextProblem(*arguments[:4])

    def _score_texts(
        self, problem: TextProblem, texts: list[str], labels: np.ndarray
    ) -> np.ndarray:
        size = max(_MAX_BATCH_VALUE_COUNT // problem.x.shape[1], 1)
        batches = (
            encode_texts(texts[start : start + size]) for start in range(0, len(texts), size)
        )
        logits = np.concatenate([problem.compute_logits(x.astype(np.float32)) for x in batches])
        return compute_margins(logits, labels)

    def _rank_words(self, problem: TextProblem, label: int, count: int) -> list[str]:
        words = list(problem.threat.words[:count]) or ["the"]
        margins = self._score_texts(problem, words, np.full(len(words), label))
        return [words[index] for index in np.argsort(-margins, kind="stable")]

    def find_candidates(self, problem: Any, steps: int, rng: np.random.Generator) -> np.ndarray:
        threat, width, labels = problem.threat, problem.x.shape[1], problem.labels
        texts = decode_texts(threat.apply_worst_edits(problem.x))
        best_margins, word_count = np.full(len(texts), -np.inf), steps // 4 * len(texts) // 2
        words = {label: self._rank_words(problem, label, word_count) for label in set(labels)}
        # The worst edits of a network are exact, and leave no edit to spend.
        edit_count = 0 if threat.network is not None else int(threat.epsilon)
        searches = {
            row: _search_text(text, words[labels[row]], edit_count, steps - steps // 4, rng)
            for row, text in enumerate(texts)
        }
        requests = {row: next(search) for row, search in searches.items()}
        while requests:
            candidates = [text for request in requests.values() for text in request]
            rows = np.repeat(list(requests), list(map(len, requests.values())))
            is_valid = np.array(list(map(len, candidates))) <= width
            margins = np.where(
                is_valid, self._score_texts(problem, candidates, labels[rows]), -np.inf
            )
            for row, request in list(requests.items()):
                own = margins[rows == row]
                # The first success is the least changed one.
                index = (own > 0).argmax() if own.max() > 0 else own.argmax()
                if own[index] > best_margins[row]:
                    texts[row], best_margins[row] = request[index], own[index]
                del requests[row]
                if best_margins[row] <= 0:
                    with contextlib.suppress(StopIteration):
                        requests[row] = searches[row].send(own)
        return encode_texts(texts, width).astype(np.float32)
