"""The arguments and the results of a method's hooks."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import keras
import tensorflow as tf

from tfrobust.networks import OutputFormat
from tfrobust.utils.errors import InputError
from tfrobust.utils.rng import StatelessRng

PSEUDO_LABELS = "pseudo_labels"
Result = TypeVar("Result")


class Network(Protocol):
    """The network under training. Each call returns float32 logits."""

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """In inference mode, for attacks."""

    def call_training(self, x: tf.Tensor) -> tf.Tensor:
        """In training mode. The step's last such call updates BatchNorm's moving statistics."""

    def apply_training(self, function: Callable[[keras.Model, OutputFormat], Result]) -> Result:
        """Like `call_training`, for a `function` that computes with the model's layers itself."""

    def call_without_updates(self, x: tf.Tensor) -> tf.Tensor:
        """In training mode, with the same dropout masks at every call, and no state updates."""

    def call_with_ema_weights(self, x: tf.Tensor) -> tf.Tensor:
        """In inference mode, with the exponential moving average of the weights."""


class Term(NamedTuple):
    """Per-example `values`, whose mean is logged, and is added to the loss times `weight`."""

    values: tf.Tensor
    example_count: int  # over all replicas
    weight: float | tf.Tensor


def validate_terms(terms: object) -> None:
    """Raises `InputError` unless `terms` is a valid result of `Method.compute_loss_terms`."""
    if not (isinstance(terms, dict) and terms and all(isinstance(t, Term) for t in terms.values())):
        raise InputError(
            'compute_loss_terms must return a dict such as {"name": batch.average_all(loss)}.'
        )
    for name, term in terms.items():
        if name != PSEUDO_LABELS and len(term.values.shape) != 1:
            raise InputError(
                f"The loss term {name!r} must have one value for each example, not reduced; got "
                f"the shape {term.values.shape}."
            )


@dataclasses.dataclass(frozen=True)
class Batch:
    """One replica's shard of a step: labeled examples first, then unlabeled ones."""

    x: tf.Tensor
    y: tf.Tensor  # class indices of the labeled examples
    teacher_logits: tf.Tensor | None  # of the unlabeled examples, if `mix` was given them
    rng: StatelessRng
    global_sizes: tuple[int, int]  # labeled and unlabeled examples over all replicas
    epsilon_multiplier: tf.Tensor  # ramps from 0 to 1
    labeled_fraction: tf.Tensor | None  # of the whole data set
    classes: int
    uses_unlabeled: bool
    allows_dynamic_shapes: bool  # whether a forward pass may omit examples
    teacher_features: tf.Tensor | None = None  # like `teacher_logits`

    def select_labeled(self, values: tf.Tensor) -> tf.Tensor:
        return values[: self.y.shape[0]]

    def select_unlabeled(self, values: tf.Tensor) -> tf.Tensor:
        self._require_unlabeled()
        return values[self.y.shape[0] :]

    def average_labeled(self, values: tf.Tensor, weight: float | tf.Tensor = 1.0) -> Term:
        return Term(values, self.global_sizes[0], weight)

    def average_unlabeled(self, values: tf.Tensor, weight: float | tf.Tensor = 1.0) -> Term:
        self._require_unlabeled()
        return Term(values, self.global_sizes[1], weight)

    def average_all(self, values: tf.Tensor, weight: float | tf.Tensor = 1.0) -> Term:
        return Term(values, sum(self.global_sizes), weight)

    def log_pseudo_labels(self, distributions: tf.Tensor) -> dict[str, Term]:
        return {PSEUDO_LABELS: self.average_unlabeled(distributions, 0.0)}

    def _require_unlabeled(self) -> None:
        if not self.uses_unlabeled:
            raise InputError(
                "The method reads unlabeled examples, so its class must set uses_unlabeled = True."
            )
