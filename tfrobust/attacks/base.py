"""The attack interface, and the best-candidate tracking that iterative attacks share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.incremental import IncrementalModel
from tfrobust.threats import ascent
from tfrobust.utils import rowwise
from tfrobust.utils.rng import StatelessRng

LogitsFn = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Problem:
    """One batch to attack. Batch size, radius, `steps` and seed are tensors: none retraces.

    Attributes:
        logits_fn: Maps inputs to float32 logits.
        region: The allowed perturbations: a `BallRegion`, or a `PenaltyRegion`.
        labels: The class to move each example away from.
        targets: The target class of each example, for targeted attacks.
        steps: The number of iterations or queries.
        rng: The source of all random draws.
        has_static_shapes: Whether shapes must not depend on values, as under XLA.
        incremental_model: An equivalent of `logits_fn` that is faster for local changes.
    """

    logits_fn: LogitsFn
    region: Any
    labels: tf.Tensor
    targets: tf.Tensor
    steps: tf.Tensor
    rng: StatelessRng
    has_static_shapes: bool = False
    incremental_model: IncrementalModel | None = None

    def compute_logits(self, delta: tf.Tensor) -> tf.Tensor:
        return self.logits_fn(self.region.add_perturbation(delta))

    def compute_target_margin(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns logits[target] - logits[label]."""
        target_logits = losses.gather_logits(logits, self.targets)
        return target_logits - losses.gather_logits(logits, self.labels)


@dataclasses.dataclass(frozen=True)
class BaseAttack(abc.ABC):  # noqa: B024
    """What an attack declares. `Attack` runs inside the graph, and `RowAttack` outside."""

    uses_gradients: ClassVar[bool] = True
    minimizes_norm: ClassVar[bool] = False  # If true, a success does not end an example's runs.
    supports_edits: ClassVar[bool] = True  # If false, it needs a continuous threat.
    makes_local_changes: ClassVar[bool] = False  # under L∞, to one image region for the batch

    @property
    def width(self) -> int:
        """The number of model inputs per example in one forward pass."""
        return 1

    def get_edit_attack(self) -> "Attack | None":
        """Returns the attack that replaces this gradient attack under an edit threat, if any."""
        return None


@dataclasses.dataclass(frozen=True)
class Attack(BaseAttack):
    @abc.abstractmethod
    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        """Returns one perturbation for each example, in the region's units."""


class BestCandidate(NamedTuple):
    """The perturbation with the largest margin so far. A positive margin is a success."""

    margin: tf.Tensor
    delta: tf.Tensor

    @classmethod
    def create_initial(cls, delta: tf.Tensor) -> "BestCandidate":
        return cls(tf.fill(tf.shape(delta)[:1], tf.float32.min), delta)

    def update_best(self, margin: tf.Tensor, delta: tf.Tensor) -> "BestCandidate":
        return rowwise.select_rows(margin > self.margin, BestCandidate(margin, delta), self)

    def is_finished(self) -> tf.Tensor:
        return tf.reduce_all(self.margin > 0)


def maximize_loss(
    problem: Problem,
    loss_fn: Callable[[tf.Tensor], tf.Tensor],
    start: tf.Tensor,
    step_rule: ascent.StepRule,
    optimizer_state: Any = (),
) -> tf.Tensor:
    """Ascends `loss_fn` of the logits. Returns the iterate with the largest margin."""

    def compute_objective(delta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = problem.compute_logits(delta)
        return loss_fn(logits), logits

    def take_step(
        t: tf.Tensor, iterate: ascent.ValueAndGradient, state: tuple[BestCandidate, Any]
    ) -> tuple[tf.Tensor, tuple[BestCandidate, Any]]:
        best, optimizer_state = state
        delta, optimizer_state = step_rule(t, iterate, optimizer_state)
        margin = losses.compute_margin(iterate.aux, problem.labels)
        return delta, (best.update_best(margin, iterate.delta), optimizer_state)

    _, (best, _) = ascent.run_ascent(
        compute_objective,
        start,
        problem.steps + 1,
        take_step,
        (BestCandidate.create_initial(start), optimizer_state),
        lambda state: state[0].is_finished(),
    )
    return best.delta
