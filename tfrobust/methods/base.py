"""The base classes of training methods."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.threats import Ball, Threat, Wasserstein, ascent
from tfrobust.threats.regions import Region
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import ValidatedOptions, define_option
from tfrobust.utils.rng import StatelessRng

ATTACK_STEPS_HELP = "Steps of the inner maximization."


@dataclasses.dataclass(frozen=True)
class Method(ValidatedOptions, abc.ABC):
    """A training objective. A subclass is a frozen dataclass, and its fields are its options.

    Attributes:
        attacked_class: The index of the only class whose examples are attacked, or None for all.
        threat_type: The class that `threat` must be an instance of.
        uses_unlabeled: Whether batches include unlabeled examples.
        supports_half_precision: If false, the step computes in float32, without TF32.
        stages: With "teacher", `tfrobust.train` trains a teacher first, for the field `teacher`.
    """

    threat: Threat
    attacked_class: int | None = dataclasses.field(default=None, kw_only=True, repr=False)

    threat_type: ClassVar[type[Threat]] = Threat
    uses_unlabeled: ClassVar[bool] = False
    supports_half_precision: ClassVar[bool] = True
    stages: ClassVar[tuple[str, ...]] = ("main",)

    def __post_init__(self) -> None:
        self.validate_definition()
        super().__post_init__()
        if not isinstance(self.threat, self.threat_type):
            kind = "Wasserstein(gamma)" if self.threat_type is Wasserstein else "Linf, L2 or L0"
            raise InputError(f"{type(self).__name__} takes the threat {kind}; got {self.threat!r}.")

    @classmethod
    def validate_definition(cls) -> None:
        """Raises `InputError` if the subclass is incomplete."""
        name, field_names = cls.__name__, {field.name for field in dataclasses.fields(cls)}
        if cls.__abstractmethods__:
            raise InputError(f"{name} must define compute_loss_terms(self, network, batch, x_adv).")
        if not set(cls.__annotations__) <= {*cls.__dataclass_fields__, "_"}:
            raise InputError(f"{name} has fields, so it needs @dataclasses.dataclass(frozen=True).")
        if "teacher" in cls.stages and "teacher" not in field_names:
            raise InputError(f"{name}.stages includes 'teacher', so it needs a field `teacher`.")

    @classmethod
    def is_builtin(cls) -> bool:
        return cls.__module__.startswith("tfrobust.")

    @property
    def runs_user_code(self) -> bool:
        """Whether the step includes code that XLA may be unable to compile."""
        return not self.is_builtin()

    @property
    def suits_cpu_xla(self) -> bool:
        """Whether XLA speeds up the step on a CPU, given a perceptron."""
        return True

    @classmethod
    def resolve_precision(cls, precision: str) -> str:
        """Resolves "auto", and refuses a precision that the method does not support."""
        if precision not in hardware.PRECISIONS:
            raise InputError(f"precision must be one of {hardware.PRECISIONS}; got {precision!r}.")
        if precision == "auto":
            return hardware.get_native_precision() if cls.supports_half_precision else "float32"
        if precision != "float32" and not cls.supports_half_precision:
            raise InputError(f"{cls.__name__} requires precision=float32; got {precision}.")
        return precision

    def adapt_to_data(self, sample: np.ndarray, classes: int) -> Self:
        """Returns the method, validated against a few float inputs and the class count."""
        return self

    def get_epsilon_multiplier(self, batch: Batch, labels: tf.Tensor) -> tf.Tensor:
        """Returns the batch's multiplier, or zero for each true or pseudo-label not attacked."""
        if self.attacked_class is None:
            return batch.epsilon_multiplier
        if not 0 <= self.attacked_class < batch.classes:
            raise InputError(
                f"attacked_class must be an index below {batch.classes}; got {self.attacked_class}."
            )
        return tf.where(labels == self.attacked_class, batch.epsilon_multiplier, 0.0)

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        """Returns adversarial inputs, and any targets. It runs outside the gradient tape."""
        return None

    @abc.abstractmethod
    def compute_loss_terms(self, network: Network, batch: Batch, x_adv: Any, /) -> dict[str, Term]:
        """Returns the named terms of the loss, given the result of `find_adversarial_inputs`."""


@dataclasses.dataclass(frozen=True)
class BallMethod(Method):
    """A method whose adversary is PGD from a random start."""

    threat: Ball
    _: dataclasses.KW_ONLY
    attack_steps: int = define_option(7, ATTACK_STEPS_HELP, low=1)
    step_size: float | None = define_option(
        None,
        "Size of an attack step, as a fraction of the radius. Default: 1.75 / attack_steps, and "
        "at least 1/4; for self_training with two steps and β = 0, 1.43 and then 0.65.",
        low=0,
    )

    threat_type = Ball

    def maximize_loss(
        self,
        loss: Callable[[tf.Tensor], tf.Tensor],
        region: Region,
        start: tf.Tensor,
        rng: StatelessRng | None = None,
    ) -> tf.Tensor:
        """Returns the last iterate of PGD on a per-example `loss`, from δ = `start`.

        Under L0 it returns the best edits of a search, whose random candidates `rng` draws.
        """
        step_size = self.step_size
        if step_size is None:
            step_size = ascent.get_pgd_step_size(self.attack_steps)
        delta = ascent.maximize_in_region(loss, region, start, self.attack_steps, step_size, rng)
        return region.apply_perturbation(delta)

    def run_pgd_attack(self, network: Network, batch: Batch, labels: tf.Tensor) -> tf.Tensor:
        """Returns perturbed `batch.x` that maximizes the cross-entropy with `labels`."""
        if labels.shape[0] != batch.x.shape[0]:
            raise InputError(
                f"run_pgd_attack needs a label for each of the {batch.x.shape[0]} rows of batch.x; "
                f"got {labels.shape[0]}. Append pseudo-labels for the unlabeled rows to batch.y."
            )
        region = self.threat.create_region(batch.x, self.get_epsilon_multiplier(batch, labels))
        rng = batch.rng.fold_in("start")
        return self.maximize_loss(
            lambda x: losses.compute_log_odds(network(x), labels),
            region,
            region.sample_start(rng),
            rng,
        )
