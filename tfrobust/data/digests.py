"""Digests of examples, by which copies are found and stored runs are recognized."""

import hashlib
from collections.abc import Iterable

import numpy as np

from tfrobust.data.indexed_array import IndexedArray


def hash_rows(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a uint64 digest of each C-contiguous array's bytes."""
    digests = (hashlib.blake2b(row.data, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    return hash_rows(np.frombuffer(text.encode(), np.uint8) for text in texts)


def hash_examples(x: IndexedArray) -> np.ndarray:
    return hash_rows(row for chunk in x.iter_chunks() for row in chunk)


def compute_digest(x: IndexedArray, labels: np.ndarray) -> str:
    """Returns one digest of all examples and their class names, in order."""
    state = hashlib.sha256("\0".join(labels).encode())
    for chunk in x.iter_chunks():
        state.update(chunk.data)
    return state.hexdigest()
