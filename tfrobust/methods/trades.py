"""TRADES (Zhang et al. 2019, arXiv 1901.08573)."""

import dataclasses
from typing import Any, ClassVar

import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import BallMethod
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.utils.fields import define_option

BETA_HELP = "TRADES's β: the weight of stability. self_training takes 0 for plain PGD training."


@dataclasses.dataclass(frozen=True)
class Trades(BallMethod):
    """L = CE(f(x), y) + β · max KL(f(x) ‖ f(x'))."""

    beta: float = define_option(6.0, BETA_HELP, low=0, search="1:12")

    # The KL gradient is zero at δ = 0, so the ascent starts from noise of this relative size.
    init_noise_scale: ClassVar[float] = 0.05

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        return self.maximize_divergence(network, batch, batch.y), batch.y

    def maximize_divergence(self, network: Network, batch: Batch, labels: tf.Tensor) -> tf.Tensor:
        """Returns perturbed `batch.x`.

        The divergence gives no direction to an edit, or to an adversary who wants a class missed.
        These maximize the loss on `labels` instead.
        """
        if not self.threat.is_continuous or self.attacked_class is not None:
            return self.run_pgd_attack(network, batch, labels)
        clean = network(batch.x)
        region = self.threat.create_region(batch.x, batch.epsilon_multiplier)
        start = self.init_noise_scale * region.sample_start(batch.rng.fold_in("start"))
        return self.maximize_loss(
            lambda x: losses.compute_kl_divergence(clean, network(x)), region, start
        )

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        x_adv, targets = result
        clean, adversarial = tf.split(network.call_training(tf.concat([batch.x, x_adv], 0)), 2)
        return {
            "clean": batch.average_all(losses.compute_cross_entropy(clean, targets)),
            "stability": batch.average_all(
                losses.compute_kl_divergence(clean, adversarial), self.beta
            ),
        }
