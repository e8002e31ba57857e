"""Detects a model that is given other pixels than it was trained on."""

from collections.abc import Callable

import numpy as np

from tfrobust.evaluation.attack_runner import AttackRunner

_SAMPLE_SIZE, _PILOT_SIZE = 256, 32
_MIN_GAIN = 0.05
# The channel statistics of ImageNet.
_MEAN, _STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)
# The fix, its effect, and the channel counts to which it applies.
_VARIANTS = [
    (
        "pass --input_mean=0.485,0.456,0.406 --input_std=0.229,0.224,0.225",
        lambda x: (x - _MEAN) / _STD,
        (3,),
    ),
    ("pass --input_mean=0.5 --input_std=0.5", lambda x: 2 * x - 1, (1, 3)),
    ("pass --input_std=1/255", lambda x: 255 * x, (1, 3)),
    ("remove --input_mean and --input_std", lambda x: x * _STD + _MEAN, (3,)),
    ("reverse the order of the channels (RGB and BGR) in --data", lambda x: x[..., ::-1], (3,)),
]


def check_preprocessing(runner: AttackRunner, labels: np.ndarray) -> list[str]:
    """Returns a message if a customary preprocessing is significantly more accurate."""
    shape, engine = runner.x.shape[1:], runner.context.engine
    indices = runner.context.sample_indices(labels >= 0, _SAMPLE_SIZE)
    is_correct = runner.predictions[indices] == labels[indices]
    if len(shape) != 3 or not len(indices) or is_correct.mean() > 1 - _MIN_GAIN:
        return []

    def find_correct(
        transform: Callable[[np.ndarray], np.ndarray], indices: np.ndarray
    ) -> np.ndarray:
        x = np.ascontiguousarray(transform(runner.read_inputs(indices)))
        return engine.compute_logits(x).argmax(1) == labels[indices]

    errors, results = indices[~is_correct][:_PILOT_SIZE], []
    for fix, transform, channel_counts in _VARIANTS:
        if shape[2] in channel_counts and find_correct(transform, errors).mean() > 0.2:
            changes = find_correct(transform, indices).astype(int) - is_correct
            if changes.sum() > max(2.5 * np.sqrt(np.abs(changes).sum()), _MIN_GAIN * len(indices)):
                results.append((changes.mean(), fix))
    if not results:
        return []
    gain, fix = max(results)
    return [
        f"The model gets the wrong preprocessing: on {len(indices)} examples, clean accuracy rises "
        f"from {is_correct.mean():.1%} to {is_correct.mean() + gain:.1%} if you {fix}. In Python, "
        "put that step inside the model."
    ]
