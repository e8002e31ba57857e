"""An estimate of a run's duration, from one timing of its network and a count of its passes."""

import timeit

import keras
import numpy as np
import tensorflow as tf

from tfrobust import methods
from tfrobust.evaluation import suites
from tfrobust.experiments.options import AttackList
from tfrobust.experiments.plan import Plan
from tfrobust.networks.outputs import call_model

_FIXED_SECONDS, _STEP_SECONDS = 25.0, 0.008  # tracing and the report; the optimizer's update
_TEACHER_PASS_COUNT = 5
_ATTACKED_FRACTION = 0.6  # Broken examples leave the later attacks.
_TIMED_VALUE_COUNT, _MAX_TIMED_BATCH_SIZE = 400_000, 512


def _time_pass(network: keras.Model, sample: np.ndarray) -> float:
    """Returns the seconds of one example's forward pass, within a large batch."""
    batch_size = int(np.clip(_TIMED_VALUE_COUNT // sample[0].size, 4, _MAX_TIMED_BATCH_SIZE))
    x = tf.constant(np.resize(sample, (batch_size, *sample.shape[1:])))
    return (
        min(timeit.repeat(lambda: np.asarray(call_model(network, x)), repeat=3, number=1))
        / batch_size
    )


def _count_training_passes(method: methods.Method, class_count: int) -> int:
    """A backward pass counts as one pass for the inputs, and as two for the weights."""
    if isinstance(method, methods.Certified):
        return 9
    count = 3 + 2 * getattr(method, "attack_steps", 0)
    if isinstance(method, methods.Ssdrl):  # Most further labels are skipped.
        return count * min(method.get_candidate_count(class_count), 4)
    return count


def estimate_seconds(plan: Plan, attacks: AttackList, test_count: int) -> float:
    """Returns the duration of a new run of `plan` and its evaluation, within a factor of two."""
    config, splits = plan.config, plan.splits
    chunk = next(splits.inputs.select(slice(2)).iter_chunks())  # A chunk has no excess padding.
    sample, class_count = plan.threat.ball.convert_inputs(chunk), len(splits.classes)
    teacher_steps = config.teacher_steps * (config.teacher == "consistency")
    batch_passes = config.steps * _count_training_passes(plan.create_method(), class_count)
    batch_passes += teacher_steps * _TEACHER_PASS_COUNT
    passes = batch_passes * (config.labeled_batch + config.unlabeled_batch)
    for round_ in suites.plan_suite(attacks, splits.inputs.shape[1:], class_count).rounds:
        run_count = (
            round_.restarts * np.clip(round_.targets, 1, class_count - 1) * round_.example_fraction
        )
        run_count *= test_count * _ATTACKED_FRACTION * (0.5 if round_.adaptive else 1)
        passes += run_count * round_.steps * (1 + round_.attack.uses_gradients)
    seconds = _FIXED_SECONDS + _STEP_SECONDS * (config.steps + teacher_steps)
    seconds += config.preset.labeling_seconds * len(splits.inputs) * (plan.teacher is None)
    return seconds + passes * _time_pass(plan.network, sample.numpy())


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * round(seconds / 10)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
