"""Detection of a radius in the wrong unit, at which any model would seem robust."""

import numpy as np

from tfrobust.utils.errors import InputError

# For L∞. A radius is negligible below _MIN_FRACTION of the inputs' range. On a range wider than
# _MAX_NORMALIZED_RANGE, one that is plausible on [0, 1] is negligible below half a gray level.
_MIN_FRACTION, _HALF_GRAY_LEVEL = 0.1 / 255, 0.5 / 255
_MAX_NORMALIZED_RANGE, _MAX_PLAUSIBLE_FRACTION = 16, 0.5


def _measure_range(x: np.ndarray, width: np.ndarray, scale: np.ndarray) -> float:
    """Returns the range of the mutable features in units of `scale`.

    That is the `width` of the bounds where `x` nearly spans it, and else the range of `x`: over all
    values for images, and the lower quartile over the columns for rows.
    """
    width, scale = (np.broadcast_to(limit, x.shape[1:]).ravel() for limit in (width, scale))
    is_image, mutable_mask = x.ndim > 2, scale > 0
    ranges = np.ptp(x) if is_image else np.ptp(x, 0)
    ranges = np.where((ranges > 0.75 * width) | (is_image and ranges == 0), width, ranges)
    ranges = ranges[mutable_mask] / scale[mutable_mask]
    ranges = ranges[np.isfinite(ranges) & (ranges > 0)]
    return float(np.quantile(ranges, 0.25, method="lower")) if len(ranges) else 0.0


def validate_radius(
    epsilon: float, norm_factor: float, x: np.ndarray, width: np.ndarray, scale: np.ndarray
) -> None:
    """Raises `InputError` if `epsilon` is positive and negligible for the range of `x`.

    Args:
        epsilon: The radius.
        norm_factor: The ratio of a typical radius in this norm to one in L∞, on images.
        x: Float inputs.
        width: The upper bounds minus the lower bounds.
        scale: The unit of `epsilon`. Rows with a radius for each column are exempt.
    """
    is_per_column = x.ndim <= 2 and scale.ndim and (epsilon >= 1 or np.any(scale * (scale - 1)))
    if is_per_column or not epsilon or not len(x):
        return
    input_range = _measure_range(x, width, scale)
    factor = norm_factor if x.ndim > 2 else min(norm_factor, x[0].size ** 0.5)
    min_epsilon = factor * _MIN_FRACTION * input_range
    if input_range > _MAX_NORMALIZED_RANGE:
        half_gray_level = min(_HALF_GRAY_LEVEL * input_range, _MAX_PLAUSIBLE_FRACTION)
        min_epsilon = max(min_epsilon, factor * half_gray_level)
    if epsilon >= 0.999 * min_epsilon:
        return
    # Meant for [0, 1]; meant for [0, 255]; divided by 255 twice.
    candidates = epsilon * np.array([input_range, input_range / 255, 255])
    max_epsilon = factor * _MAX_PLAUSIBLE_FRACTION * input_range
    candidates = candidates[(candidates >= min_epsilon) & (candidates <= max_epsilon)]
    likely = candidates[0] if len(candidates) else factor * input_range * 8 / 255
    raise InputError(
        f"epsilon={epsilon:.3g} is negligible for inputs whose range is {input_range:.4g}: any "
        f"model would seem robust. Give it in the inputs' units, probably "
        f"--epsilon={float(f'{likely:.2g}'):g} (the minimum is {min_epsilon:.2g})."
    )
