"""Self-training on interval bounds (after Gowal et al. 2018, arXiv 1810.12715)."""

import dataclasses

import keras
import tensorflow as tf

from tfrobust import bounds, losses
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.methods.self_training import TeacherMethod
from tfrobust.networks import OutputFormat
from tfrobust.threats import Ball
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option


@dataclasses.dataclass(frozen=True)
class Certified(TeacherMethod):
    """L = κ · CE(f(x), targets) + (1 - κ) · CE(the worst logits that the bounds allow, label).

    The label of an unlabeled example is the teacher's most probable class. The bounds take
    BatchNorm's statistics from the clean pass, and dropout is off in both. `bounds.Verifier` must
    support the network.
    """

    threat: Ball
    _: dataclasses.KW_ONLY
    overshoot: float = define_option(
        1.0, "The training radius, as a multiple of --epsilon.", low=0, search="0.9:1.5"
    )
    kappa: float = define_option(
        0.2,
        "certified: the weight κ of the clean loss. Higher trades verified for clean accuracy.",
        low=0,
        high=1,
        search="0.05:0.8",
    )

    threat_type = Ball
    supports_half_precision = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not bounds.Verifier.supports_threat(self.threat):
            raise InputError(f"Certified takes the threat Linf or L2; got {self.threat!r}.")

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> tf.Tensor:
        """Returns the targets only: the bounds replace an attack."""
        return self.compute_targets(batch)

    def compute_loss_terms(
        self, network: Network, batch: Batch, targets: tf.Tensor
    ) -> dict[str, Term]:
        labels = losses.predict_classes(targets)
        multiplier = self.overshoot * self.get_epsilon_multiplier(batch, labels)
        region = self.threat.create_region(batch.x, multiplier)

        def compute_bounds(model: keras.Model, output: OutputFormat) -> tuple[tf.Tensor, tf.Tensor]:
            graph, logits = bounds.run_training_pass(bounds.build_graph(model, output), batch.x)
            intervals = bounds.propagate_intervals(graph, region)
            return logits, bounds.compute_interval_margins(graph, intervals, labels)

        logits, margins = network.apply_training(compute_bounds)
        is_verified = losses.compute_margin(-margins, labels) < 0
        return {
            "clean": batch.average_all(losses.compute_cross_entropy(logits, targets), self.kappa),
            "worst_case": batch.average_all(
                losses.compute_cross_entropy(-margins, labels), 1 - self.kappa
            ),
            "verified_fraction": batch.average_all(tf.cast(is_verified, tf.float32), 0.0),
            **batch.log_pseudo_labels(batch.select_unlabeled(targets)),
        }
