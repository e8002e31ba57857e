"""The threat that penalises the perturbation, and does not bound it."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.threats import regions
from tfrobust.threats.base import Threat
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option


@dataclasses.dataclass(frozen=True)
class Wasserstein(Threat):
    """Any perturbation, at the penalty γ‖δ‖² (Sinha et al. 2018, arXiv 1710.10571).

    With `unwhiten`, the inverse of a whitening matrix, the cost is measured on whitened inputs.
    """

    gamma: float = define_option(
        1.0,
        "The Wasserstein penalty γ on the transport cost ‖δ‖². Smaller is a stronger adversary; "
        "inf is none.",
        low=1e-6,
        infinite=True,
        search="0.02:20",
    )
    unwhiten: np.ndarray | None = dataclasses.field(default=None, kw_only=True, repr=False)

    region_type = regions.PenaltyRegion

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unwhiten is not None and (self.bounds is not None or self.constraints):
            raise InputError(
                "`unwhiten` (--preprocessing=zca) requires bounds=None, and no integer, one-sided "
                "or missing features."
            )

    @property
    def radius(self) -> float:
        return 0.5 / self.gamma

    def create_region(self, x: tf.Tensor, epsilon_multiplier: float | tf.Tensor = 1.0) -> Any:
        region = super().create_region(x, epsilon_multiplier)
        if self.unwhiten is not None:
            region.basis = tf.constant(self.unwhiten, tf.float32)
        return region
