"""PGD adversarial training (Madry et al. 2018, arXiv 1706.06083)."""

import dataclasses

import tensorflow as tf

from tfrobust.methods.base import BallMethod
from tfrobust.methods.batch import Batch, Network
from tfrobust.methods.supervised import Supervised


@dataclasses.dataclass(frozen=True)
class Pgd(BallMethod, Supervised):
    """Minimizes the worst cross-entropy in the ball around each labeled example."""

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> tf.Tensor:
        return self.run_pgd_attack(network, batch, batch.y)
