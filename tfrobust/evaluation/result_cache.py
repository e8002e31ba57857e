"""A disk cache of finished batches, from which an interrupted evaluation resumes."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tfrobust import __version__
from tfrobust.evaluation.engine import Engine
from tfrobust.utils import files, hardware


def _identify_model(engine: Engine) -> bytes:
    """Returns the model's fingerprint, or else its outputs."""
    if (fingerprint := engine.classifier.compute_fingerprint()) is not None:
        return fingerprint.encode()
    # Interpolates between examples: a defence may leave the outputs on clean examples unchanged.
    x = engine.sample
    weights = np.random.default_rng(0).random(x.shape, np.float32)
    return engine.compute_logits(x + weights * (np.roll(x, 1, 0) - x)).tobytes()


class ResultCache:
    """Stores each result under a digest of the version, the model and the caller's key."""

    def __init__(self, directory: str | Path | None, engine: Engine) -> None:
        self._directory = None if directory is None else Path(directory)
        self._is_chief = hardware.is_chief(engine.strategy)
        self._digest = hashlib.sha256(__version__.encode())
        if directory is not None:
            self._digest.update(_identify_model(engine))

    def get_or_compute(
        self, key: Sequence[object], compute_arrays: Callable[[], Sequence[np.ndarray]]
    ) -> Sequence[np.ndarray]:
        if self._directory is None:
            return compute_arrays()
        digest = self._digest.copy()
        for part in key:
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
        path = self._directory / f"{digest.hexdigest()[:32]}.npz"
        if path.exists():
            with np.load(path) as archive:
                return list(archive.values())
        arrays = compute_arrays()
        if self._is_chief:
            with files.write_atomically(path) as temporary_path:
                np.savez(temporary_path, *arrays)
        return arrays
