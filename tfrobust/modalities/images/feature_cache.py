"""Encoder features by image content, in a database that all commands of one user share."""

import contextlib
import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

_MAX_ROW_COUNT = 500_000  # The oldest rows beyond this count are deleted.

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tfrobust").expanduser()
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(directory / "features.sqlite", 60)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS features (digest BLOB UNIQUE, vector BLOB)")
        with database:
            yield database


def _access_database(action: Callable[[sqlite3.Connection], object]) -> None:
    try:
        with _open_database() as database:
            action(database)
    except (OSError, sqlite3.Error) as error:
        logger.debug(f"The feature cache is not used: {error}")


def get_or_compute(
    key: str, images: np.ndarray, compute_features: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns float32 features, and calls `compute_features` on the images that are not cached.

    Args:
        key: Identifies `compute_features`.
    """
    prefix = f"{key}{images.dtype}{images.shape[1:]}".encode()
    digests = [hashlib.sha256(prefix + image.tobytes()).digest() for image in images]
    vectors: dict[bytes, bytes] = {}
    query = f"SELECT * FROM features WHERE digest IN ({','.join('?' * len(digests))})"
    _access_database(lambda database: vectors.update(database.execute(query, digests)))

    def insert_rows(database: sqlite3.Connection) -> None:
        database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", vectors.items())
        database.execute(
            "DELETE FROM features WHERE rowid <= (SELECT MAX(rowid) FROM features) - ?",
            [_MAX_ROW_COUNT],
        )

    if missing := [index for index, digest in enumerate(digests) if digest not in vectors]:
        for index, vector in zip(missing, compute_features(images[missing]), strict=True):
            vectors[digests[index]] = vector.tobytes()
        _access_database(insert_rows)
    return np.stack([np.frombuffer(vectors[digest], np.float32) for digest in digests])
