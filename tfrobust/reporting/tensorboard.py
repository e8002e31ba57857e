"""TensorBoard summaries of one stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams_api

from tfrobust.evaluation import Report
from tfrobust.threats import Ball

_MAX_CLASS_COUNT = 20
_REPORT_METRICS = (
    "clean_accuracy",
    "robust_accuracy",
    "balanced_robust_accuracy",
    "verified_accuracy",
    "single_edit_accuracy",
    "recall",
    "robust_recall",
    "false_positive_rate",
)


class SummaryWriter:
    """Writes to `directory`, or discards the summaries if it is None."""

    def __init__(self, directory: Path | None, classes: list[str]) -> None:
        self._classes = classes
        self._writer = (
            tf.summary.create_file_writer(str(directory))
            if directory
            else tf.summary.create_noop_writer()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def write_scalars(
        self, step: int, scalars: dict[str, float], class_fractions: np.ndarray
    ) -> None:
        if class_fractions.any():
            fractions = class_fractions / class_fractions.sum()
            by_class = zip(self._classes[:_MAX_CLASS_COUNT], fractions, strict=False)
            scalars = scalars | {f"pseudo_label_share/{name}": value for name, value in by_class}
            scalars["pseudo_label_share/(largest)"] = fractions.max()
        with self._writer.as_default(step=step):
            for name, value in scalars.items():
                tf.summary.scalar(name, value)
        self._writer.flush()

    def write_report(self, step: int, report: Report) -> None:
        """Writes the report's accuracies as `test/NAME`."""
        metrics = {f"test/{name}": getattr(report, name) for name in _REPORT_METRICS}
        self.write_scalars(step, {k: v for k, v in metrics.items() if v is not None}, np.zeros(0))

    def write_images(
        self, step: int, clean: np.ndarray, adversarial: np.ndarray, ball: Ball
    ) -> None:
        """Writes three rows: clean images, adversarial images and their rescaled difference."""
        if clean.ndim != 4 or clean.shape[-1] not in (1, 3) or not ball.epsilon:
            return
        delta = adversarial - clean
        low, value_range = min(clean.min(), adversarial.min()), np.ptp([clean, adversarial]) or 1.0
        rows = [(clean - low) / value_range, (adversarial - low) / value_range]
        rows.append(0.5 + 0.5 * delta / (np.abs(delta).max() or 1.0))
        grid = np.concatenate([np.concatenate(list(row), 1) for row in rows])
        zoom = max(64 // clean.shape[1], 1)
        with self._writer.as_default(step=step):
            tf.summary.image("adversarial_examples", grid.repeat(zoom, 0).repeat(zoom, 1)[None])


def write_hparams(directory: Path, values: Mapping[str, object], metrics: dict[str, float]) -> None:
    """Writes one trial's row of TensorBoard's HParams view."""
    # The view adds a column for each scalar below its directory, so it gets a separate one.
    writer = tf.summary.create_file_writer(str(directory / "hparams"))
    with writer.as_default(step=0):
        hparams_api.hparams({k: v for k, v in values.items() if v is not None}, directory.name)
        for name, value in metrics.items():
            tf.summary.scalar(f"trial/{name}", value)
    writer.close()
