"""Training without an adversary: plain, or under Gaussian noise."""

import dataclasses

import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import Method
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.threats import Linf, Threat
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option


@dataclasses.dataclass(frozen=True)
class Supervised(Method):
    """Cross-entropy on the labeled examples. The threat only states the inputs' bounds."""

    threat: Threat = dataclasses.field(default_factory=lambda: Linf(0.0))

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> tf.Tensor:
        return batch.x

    def compute_loss_terms(self, network: Network, batch: Batch, x: tf.Tensor) -> dict[str, Term]:
        loss = losses.compute_cross_entropy(network.call_training(x), batch.y)
        return {"labeled": batch.average_labeled(loss)}


@dataclasses.dataclass(frozen=True)
class Gaussian(Supervised):
    """The noise training that randomised smoothing needs (Cohen et al. 2019, arXiv 1902.02918)."""

    sigma: float = define_option(
        0.25, "Standard deviation of the training noise, in the radius's units.", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.threat.is_continuous:
            raise InputError("--method=gaussian has no unit for its noise under --norm=l0.")

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> tf.Tensor:
        noise = batch.rng.fold_in("gaussian").normal(batch.x.shape[1:])
        return self.threat.create_region(batch.x).add_unrounded_perturbation(self.sigma * noise)
