"""Verified robustness: the examples that bound propagation proves robust need no attack."""

from typing import NamedTuple

import numpy as np

from tfrobust.bounds import UnsupportedLayerError, Verifier
from tfrobust.evaluation import suites
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.utils.errors import RunError, format_names

_SAMPLE_SIZE, _CHECK_SAMPLE_SIZE = 64, 16
_MAX_CHUNK_VALUE_COUNT = 2**24


class Verification(NamedTuple):
    mask: np.ndarray | None = None  # the examples whose prediction is proved stable
    unsupported_layer: str | None = None


def verify_predictions(runner: AttackRunner) -> Verification:
    """Bounds a random sample, and the other examples only if one of the sample is verified."""
    context, threat = runner.context, runner.threat
    if not Verifier.supports_threat(threat) or context.engine.capabilities.gradients != "exact":
        return Verification()
    try:
        verifier = Verifier(context.engine.model)
    except UnsupportedLayerError as error:
        return Verification(unsupported_layer=error.layer_name)

    def verify_examples(indices: np.ndarray) -> np.ndarray:
        x, labels = runner.read_inputs(indices), runner.predictions[indices]
        key = ["verify", *threat.get_cache_key(), x, labels]
        return context.cache.get_or_compute(key, lambda: [verifier.verify(x, labels, threat)])[0]

    mask = np.zeros(len(runner.x), bool)
    sample = context.sample_indices(~mask, _SAMPLE_SIZE)
    mask[sample] = verify_examples(sample)
    others = np.setdiff1d(np.arange(len(mask)), sample) if mask.any() else sample[:0]
    chunk_size = max(_MAX_CHUNK_VALUE_COUNT // context.engine.sample[0].size, 1)
    for start in range(0, len(others), chunk_size):
        chunk = others[start : start + chunk_size]
        mask[chunk] = verify_examples(chunk)
    return Verification(mask)


def check_verification(runner: AttackRunner, verified_mask: np.ndarray) -> None:
    """Attacks a sample of the skipped verified examples. Raises `RunError` if any is broken."""
    indices = runner.context.sample_indices(verified_mask & runner.skipped_mask, _CHECK_SAMPLE_SIZE)
    runner.attack_subset(indices, suites.plan_gradient_rounds(), "verified sample: ")
    if len(broken_indices := np.flatnonzero(verified_mask & ~runner.get_no_success_mask())):
        raise RunError(
            f"An attack broke verified examples (indices {format_names(broken_indices)}), so the "
            "bounds are unsound for this model. Please report this as a bug in tfrobust."
        )
