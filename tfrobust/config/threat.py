"""From the threat's options to a `Ball` in the units of the data."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from tfrobust.config.flags import Flags, format_flag, format_groups
from tfrobust.config.table_threat import resolve_audit_threat, resolve_table_threat
from tfrobust.config.threat_options import (
    COLUMN_OPTIONS,
    DEFAULT_FALSE_POSITIVE_RATE,
    NORM_SYMBOLS,
    ThreatOptions,
    parse_entries,
    parse_range,
)
from tfrobust.data import named
from tfrobust.data.tables import TableEncoder
from tfrobust.threats import BALLS, L0, Ball
from tfrobust.utils.errors import InputError, suggest_name
from tfrobust.utils.fields import get_option_values, parse_number

Options = TypeVar("Options", bound=ThreatOptions)

_UNIT_RANGE = (0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class ThreatConfig:
    """A resolved threat. `options` and `flags` repeat it; `description` is for the report.

    Attributes:
        edit_threat: One edit under the same constraints. None for images, and where the columns'
            ranges are unknown.
    """

    ball: Ball
    description: str
    options: ThreatOptions
    edit_threat: L0 | None = None
    table: TableEncoder | None = None

    @property
    def attacked_class(self) -> str | None:
        return None if self.options.attacked_class is None else str(self.options.attacked_class)

    @property
    def false_positive_rate(self) -> float:
        return self.options.false_positive_rate or DEFAULT_FALSE_POSITIVE_RATE

    def find_attacked_index(self, classes: Sequence[str]) -> int | None:
        """Returns the index of `attacked_class`, or None if every class is attacked."""
        if (name := self.attacked_class) is None:
            return None
        if name not in classes:
            raise InputError(f"--attacked_class={name} is no class. {suggest_name(name, classes)}")
        return classes.index(name)

    @property
    def flags(self) -> Flags:
        return format_groups(self.options, ThreatOptions)


def has_threat_options(options: ThreatOptions) -> bool:
    return any(value is not None for value in get_option_values(options, ThreatOptions).values())


def fill_default_radius(options: Options, source: object) -> Options:
    """Fills in the norm, and the customary radius of a named data set."""
    options = dataclasses.replace(options, norm=options.norm or "linf")
    if options.epsilon is not None:
        return options
    radii = named.get_customary_radii(source) or {}
    if options.norm not in radii:
        raise InputError(
            "--epsilon is required: the radius to withstand, such as 8/255 for images or 0.1 "
            "(standard deviations) for rows; under --norm=l0, the number of edited columns."
        )
    if parse_pixel_bounds(options) != _UNIT_RANGE:
        raise InputError("The customary radius is for pixels in [0, 1]. Give --epsilon for yours.")
    return dataclasses.replace(options, epsilon=radii[options.norm])


def parse_pixel_bounds(options: ThreatOptions) -> tuple[float, float]:
    return parse_range(parse_entries("bounds", options.bounds).get("", "0:1"))


def _resolve_image_threat(options: ThreatOptions) -> tuple[Ball, str]:
    table_options = {f"--{name}": getattr(options, name) for name in COLUMN_OPTIONS} | {
        "--norm=l0": options.norm == "l0",
        "--epsilon_unit=std": options.epsilon_unit == "std",
        "--bounds by column": set(parse_entries("bounds", options.bounds)) - {""},
    }
    for name, is_given in table_options.items():
        if is_given:
            raise InputError(f"{name} is for tables only, and the data holds images.")
    low, high = bounds = parse_pixel_bounds(options)
    radius = format_flag("epsilon", options.epsilon)
    ball = BALLS[str(options.norm)](parse_number(radius, "--epsilon"), bounds=bounds)
    suffix = "" if bounds == _UNIT_RANGE else f" on pixels from {low:g} to {high:g}"
    return ball, f"{NORM_SYMBOLS[ball.norm]} radius {radius}{suffix}"


def resolve_threat(options: ThreatOptions, table: TableEncoder | None) -> ThreatConfig:
    """Resolves options that `fill_default_radius` has completed. `table` is None for images."""
    if options.false_positive_rate is not None and options.attacked_class is None:
        raise InputError("--false_positive_rate needs --attacked_class, the class to detect.")
    ball, description = (
        _resolve_image_threat(options) if table is None else resolve_table_threat(options, table)
    )
    has_ranges = table and all(c.minimum is not None for _, c in table.iter_numeric_columns())
    edit_threat = resolve_audit_threat(options, table) if table and has_ranges else None
    own_options = ThreatOptions(**get_option_values(options, ThreatOptions))
    if options.attacked_class is not None:
        description += f", on the class {options.attacked_class} only"
        own_options = dataclasses.replace(
            own_options,
            attacked_class=str(options.attacked_class),
            false_positive_rate=options.false_positive_rate or DEFAULT_FALSE_POSITIVE_RATE,
        )
    return ThreatConfig(ball, description, own_options, edit_threat, table)
