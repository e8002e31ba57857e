"""An affine map of a classifier's logits, whose softmax is a calibrated probability."""

import dataclasses
from typing import TypeVar

import numpy as np
import tensorflow as tf
from scipy import optimize, special

from tfrobust.networks.storage import get_provenance

Logits = TypeVar("Logits", np.ndarray, tf.Tensor)

_MAX_BFGS_CLASSES = 100  # BFGS keeps a matrix of classes × classes.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Maps logits to `slope` · logits + `bias`. The decision stays that of the original logits."""

    slope: float
    bias: list[float]

    @classmethod
    def fit(
        cls,
        logits: np.ndarray,
        targets: np.ndarray,
        penalty: float = 1.0,
        bias_penalty: float = 1.0,
    ) -> "Calibration":
        """Minimizes the summed cross-entropy.

        Args:
            logits: Of the shape (examples, classes).
            targets: Each example's distribution over the classes, times the example's weight.
            penalty: The weight of log(slope)² in the loss.
            bias_penalty: The weight of the squared norm of the bias.
        """
        weights, class_count = targets.sum(1, keepdims=True), logits.shape[1]
        penalties = np.append(penalty, np.full(class_count, bias_penalty))

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scaled = np.exp(parameters[0]) * logits
            log_p = special.log_softmax(scaled + parameters[1:], 1)
            errors = weights * np.exp(log_p) - targets
            gradient = np.append((errors * scaled).sum(), errors.sum(0))
            loss = -(targets * log_p).sum() + penalties @ parameters**2
            return loss, gradient + 2 * penalties * parameters

        method = "BFGS" if class_count <= _MAX_BFGS_CLASSES else "L-BFGS-B"
        initial_parameters = np.zeros(1 + class_count)
        parameters = optimize.minimize(compute_loss, initial_parameters, method=method, jac=True).x
        return cls(float(np.exp(parameters[0])), parameters[1:].tolist())

    def transform_logits(self, logits: Logits) -> Logits:
        return self.slope * logits + self.bias


def get_calibration(model: object) -> Calibration | None:
    """Returns the calibration that the file of `model` holds, if it has one."""
    provenance = get_provenance(model)
    content = provenance.metadata.get("calibration") if provenance else None
    return Calibration(**content) if content else None
