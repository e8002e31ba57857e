"""Verified robustness: the examples that bound propagation proves robust need no attack."""

import math
from typing import NamedTuple

import numpy as np

from tfrobust.bounds import UnsupportedLayerError, Verifier
from tfrobust.bounds.verifier import MAX_EXAMPLE_COST
from tfrobust.evaluation import suites
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.models.base import NumpyClassifier
from tfrobust.threats import StructuredThreat
from tfrobust.utils.errors import RunError, format_names
from tfrobust.utils.progress import create_progress_bar

_CHECK_SAMPLE_SIZE = 16
_QUICK_EXAMPLE_COST = 2e8  # multiply-accumulates; a costlier proof would outlast the attacks
_MAX_CHUNK_VALUE_COUNT = 2**19


class Verification(NamedTuple):
    mask: np.ndarray | None = None  # the examples whose prediction is proved stable
    unsupported_layer: str | None = None


def verify_predictions(runner: AttackRunner, suite: suites.Suite) -> Verification:
    """Bounds the examples chunk by chunk, and stops after a chunk of which none is verified."""
    context, threat = runner.context, runner.threat
    if isinstance(threat, StructuredThreat):
        batches = context.engine.split_batches(np.arange(len(runner.x)))
        masks = [
            threat.verify_predictions(runner.read_inputs(b), runner.predictions[b]) for b in batches
        ]
        return Verification(None if masks[0] is None else np.concatenate(masks))  # type: ignore[arg-type]
    if not Verifier.supports_threat(threat) or isinstance(
        context.engine.classifier, NumpyClassifier
    ):
        return Verification()
    try:
        verifier = Verifier(context.engine.model)
    except UnsupportedLayerError as error:
        return Verification(unsupported_layer=error.layer_name)

    max_cost = MAX_EXAMPLE_COST if suite.name in ("standard", "none") else _QUICK_EXAMPLE_COST

    def verify_examples(indices: np.ndarray) -> np.ndarray:
        x, labels = runner.read_inputs(indices), runner.predictions[indices]
        key = ["verify", max_cost, *threat.get_cache_key(), x, labels]
        return context.cache.get_or_compute(
            key, lambda: [verifier.verify(x, labels, threat, max_cost)]
        )[0]

    mask = np.zeros(len(runner.x), bool)
    chunk_size = max(_MAX_CHUNK_VALUE_COUNT // context.engine.sample[0].size, 16)
    order = np.random.default_rng(context.seed).permutation(len(mask))
    with create_progress_bar("verifying", len(mask), "example", context.shows_progress) as bar:
        for chunk in np.array_split(order, math.ceil(len(mask) / chunk_size)):
            mask[chunk] = verify_examples(chunk)
            bar.update(len(chunk))
            if not mask.any():
                break
    return Verification(mask)


def check_verification(runner: AttackRunner, verified_mask: np.ndarray) -> None:
    """Attacks a sample of the skipped verified examples. Raises `RunError` if any is broken."""
    indices = runner.context.sample_indices(verified_mask & runner.skipped_mask, _CHECK_SAMPLE_SIZE)
    rounds = suites.plan_gradient_rounds()
    if not runner.context.engine.capabilities.has_gradients:
        rounds = [suites.plan_gradient_free_round(runner.x.shape[1:], 100)]
    runner.attack_subset(indices, rounds, "verified sample: ")
    if len(broken_indices := np.flatnonzero(verified_mask & ~runner.get_no_success_mask())):
        raise RunError(
            f"An attack broke verified examples (indices {format_names(broken_indices)}), so the "
            "bounds are unsound for this model. Please report this as a bug in tfrobust."
        )
