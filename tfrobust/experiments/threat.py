"""From the threat's options to a `Ball` in the units of the data."""

import dataclasses
from typing import TypeVar

from tfrobust.data import named
from tfrobust.evaluation.criteria import Criterion, create_criterion
from tfrobust.experiments.flags import Flags, format_groups
from tfrobust.modalities.base import Modality
from tfrobust.threats import Ball
from tfrobust.threats.options import (
    UNIT_RANGE,
    ThreatOptions,
    parse_pixel_bounds,
)
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import get_option_values

Options = TypeVar("Options", bound=ThreatOptions)


@dataclasses.dataclass(frozen=True)
class ThreatConfig:
    """A resolved threat. `options` and `flags` repeat it; `description` is for the report."""

    ball: Ball
    criterion: Criterion
    description: str
    options: ThreatOptions

    @property
    def flags(self) -> Flags:
        return format_groups(self.options, ThreatOptions)


def fill_default_radius(options: Options, source: object) -> Options:
    """Fills in the norm, and the customary radius of a named data set."""
    options = dataclasses.replace(options, norm=options.norm or "linf")
    if options.epsilon is not None:
        return options
    radii = named.get_customary_radii(source) or {}
    if options.norm not in radii:
        raise InputError(
            "--epsilon is required: the radius to withstand, such as 8/255 for images or 0.1 "
            "(standard deviations) for rows; under --norm=l0 or edit, the number of edits."
        )
    if parse_pixel_bounds(options) != UNIT_RANGE:
        raise InputError("The customary radius is for pixels in [0, 1]. Give --epsilon for yours.")
    return dataclasses.replace(options, epsilon=radii[options.norm])


def resolve_threat(options: ThreatOptions, modality: Modality) -> ThreatConfig:
    """Resolves options that `fill_default_radius` has completed."""
    criterion = create_criterion(options.attacked_class, options.false_positive_rate)
    ball, description = modality.resolve_threat(options)
    values = get_option_values(options, ThreatOptions) | criterion.get_options()
    return ThreatConfig(
        ball, criterion, criterion.describe_threat(description), ThreatOptions(**values)
    )
