"""The base class of threats: the bounds, the scale and the constraints of the features."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust.threats import regions
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import ValidatedOptions

_BOUNDS_TOLERANCE = 1e-5  # as a fraction of the bounds' width
CONSTRAINT_NAMES = ("integer", "increase_only", "decrease_only", "missing_marks")


class Limits(NamedTuple):
    """The bounds and the scale of a threat, as float32 arrays that broadcast to one example."""

    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Threat(ValidatedOptions):
    """The perturbations that an adversary may apply.

    Attributes:
        bounds: The lowest and highest valid input, as numbers or one for each feature.
            None for no limits.
        scale: The size of one unit of perturbation, as a number or one for each feature.
            A feature whose scale is zero is frozen.
        integer: Whether a feature changes by integers only: one boolean, or one for each feature.
        increase_only: Likewise, whether a feature cannot decrease.
        decrease_only: Likewise, whether a feature cannot increase.
        missing_marks: For rows, true at each 0/1 feature that marks the preceding feature as
            missing. A missing value has no neighbourhood, so only `L0` changes it.
        fill_values: The value of each feature while it is marked as missing, such as its median.
    """

    bounds: tuple[ArrayLike, ArrayLike] | None = (0.0, 1.0)
    scale: ArrayLike = 1.0
    integer: ArrayLike = dataclasses.field(default=False, repr=False)
    increase_only: ArrayLike = dataclasses.field(default=False, repr=False)
    decrease_only: ArrayLike = dataclasses.field(default=False, repr=False)
    missing_marks: ArrayLike = dataclasses.field(default=False, repr=False)
    fill_values: ArrayLike = dataclasses.field(default=0.0, repr=False)

    is_continuous: ClassVar[bool] = True  # False where perturbations are discrete edits.
    region_type: ClassVar[type[regions.Region]]

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high, scale = self.limits
        if not np.all(low <= high):
            raise InputError(f"bounds must be (lowest, highest); got {self.bounds}.")
        if not np.all(np.isfinite(scale) & (scale >= 0)):
            raise InputError(f"scale must be finite and not negative; got {self.scale}.")
        for name in CONSTRAINT_NAMES:
            if np.asarray(getattr(self, name)).dtype != bool:
                raise InputError(
                    f"{name} must be a boolean, or one for each feature; got {getattr(self, name)}."
                )

    @property
    def radius(self) -> float:
        """The radius of the threat's regions. Zero means no perturbation."""
        raise NotImplementedError

    @property
    def limits(self) -> Limits:
        low, high = (-np.inf, np.inf) if self.bounds is None else self.bounds
        return Limits(np.asarray(low, "f"), np.asarray(high, "f"), np.asarray(self.scale, "f"))

    @property
    def constraints(self) -> dict[str, np.ndarray]:
        """The masks of `CONSTRAINT_NAMES` that are true for some feature."""
        masks = {name: np.asarray(getattr(self, name)) for name in CONSTRAINT_NAMES}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def get_region_arrays(self) -> dict[str, np.ndarray]:
        """Returns the keyword arguments of `region_type`, besides `x` and `radius`."""
        return dict(zip(("low", "high", "scale"), self.limits, strict=True)) | self.constraints

    def create_region(self, x: tf.Tensor, epsilon_multiplier: float | tf.Tensor = 1.0) -> Any:
        """Returns the region around a batch, with the radius times `epsilon_multiplier`."""
        radius = tf.cast(epsilon_multiplier * self.radius, tf.float32)
        tensors = {name: tf.constant(array) for name, array in self.get_region_arrays().items()}
        return self.region_type(x, radius, **tensors)

    def convert_inputs(self, x: Any) -> tf.Tensor:
        """Returns a batch in float32. uint8 pixels span the bounds, or [0, 1] without any."""
        x = tf.convert_to_tensor(x)
        low, high, _ = self.limits
        has_scalar_bounds = low.ndim == high.ndim == 0 and np.isfinite(high - low)
        if x.dtype != tf.uint8 or (len(x.shape) == 2 and not has_scalar_bounds):
            return tf.cast(x, tf.float32)
        pixels = tf.cast(x, tf.float32) / 255
        return low + (high - low) * pixels if has_scalar_bounds else pixels

    def validate_inputs(self, x: np.ndarray, name: str = "The inputs") -> None:
        """Raises `InputError` for a wrong shape, a non-finite value or one outside the bounds."""
        try:
            for array in self.get_region_arrays().values():
                np.broadcast_to(array, x.shape[1:])
        except ValueError:
            raise InputError(
                f"{name} have the shape {x.shape[1:]}, which the threat's bounds, scale or masks "
                "do not fit. Give one value, or one for each feature."
            ) from None
        x = self.convert_inputs(x).numpy()
        if not np.isfinite(x).all():
            raise InputError(f"{name} contain NaN or infinite values. Impute or remove them.")
        self._validate_bounds(x, name)

    def _validate_bounds(self, x: np.ndarray, name: str) -> None:
        low, high, _ = self.limits
        tolerance = _BOUNDS_TOLERANCE * np.where(np.isfinite(high - low), high - low, 1)
        outside_mask = (x < low - tolerance) | (x > high + tolerance)
        if outside_mask.any():
            index = tuple(np.argwhere(outside_mask)[0])
            lowest, highest = (np.broadcast_to(limit, x.shape)[index] for limit in (low, high))
            raise InputError(
                f"{name} range from {x.min():g} to {x.max():g}, and {x[index]:g} is outside the "
                f"bounds [{lowest:g}, {highest:g}]. Scale pixels to [0, 1], or state the true "
                "bounds (--bounds=0:255, or bounds=(0, 255) in Python) and a radius on that scale."
            )
