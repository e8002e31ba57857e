"""Texts as rows of code points, which are padded with zeros only when they are read."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray
from tfrobust.data.records import Records
from tfrobust.utils.errors import InputError

MAX_TEXT_LENGTH = 10_000
_NATS_PER_CHARACTER = 0.8  # A low estimate of the entropy of a message.


def encode_texts(texts: Sequence[str] | np.ndarray, width: int | None = None) -> np.ndarray:
    """Returns int32 (N, `width`). The default width is that of the longest text."""
    width = width or max(max(map(len, texts), default=0), 1)
    return np.array(texts, f"<U{width}").view("<i4").reshape(len(texts), width)


def decode_texts(code_points: np.ndarray) -> list[str]:
    rows = np.ascontiguousarray(code_points, "<i4")
    return rows.view(f"<U{rows.shape[1]}").ravel().tolist()


def validate_lengths(texts: np.ndarray, source_name: str) -> int:
    """Returns the length of the longest text."""
    lengths = np.fromiter(map(len, texts), int, len(texts))
    if lengths.max(initial=0) > MAX_TEXT_LENGTH:
        raise InputError(
            f"Text {lengths.argmax() + 1:,} of {source_name} has {lengths.max():,} characters, and "
            f"the limit is {MAX_TEXT_LENGTH:,}. Split or remove it: nothing is truncated."
        )
    return int(lengths.max(initial=1))


class _TextStore:
    dtype = np.dtype(np.int32)

    def __init__(self, texts: np.ndarray, width: int) -> None:
        self.texts = texts
        self.shape: tuple[int, ...] = (len(texts), width)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return encode_texts(self.texts[indices], self.shape[1])


class TextArray(IndexedArray):
    """Its chunks have little padding, so one long text does not slow every pass over the others."""

    @classmethod
    def from_texts(cls, texts: np.ndarray, width: int) -> "TextArray":
        return cls([_TextStore(texts, width)])

    def iter_chunks(self, value_count: int = CHUNK_VALUE_COUNT) -> Iterator[np.ndarray]:
        texts, size = get_texts(self), max(value_count // self.shape[1], 1)
        for start in range(0, len(texts) or 1, size):
            chunk = texts[start : start + size]
            width = 2 ** max(map(len, chunk), default=0).bit_length()  # Few widths need few traces.
            yield encode_texts(chunk, min(width, self.shape[1]))


def get_texts(x: IndexedArray) -> np.ndarray:
    """Returns an object array of the texts in `x`."""
    if isinstance(x, TextArray):
        return x.gather_rows(lambda store, indices: store.texts[indices], (), np.dtype(object))
    return np.array([text for chunk in x.iter_chunks() for text in decode_texts(chunk)], object)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextRecords(Records):
    """Only an equal text is a copy. Messages from one template are the population's own."""

    def compute_sketches(self, scale: np.ndarray) -> np.ndarray:
        return np.zeros((len(self), 0), np.uint16)

    def compute_surprisal(self, counts: np.ndarray) -> np.ndarray:
        return _NATS_PER_CHARACTER * np.fromiter(map(len, get_texts(self.values)), int, len(self))
