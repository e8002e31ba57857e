"""The options that describe a threat, and the parsing of their values."""

import dataclasses
from collections.abc import Mapping

from tfrobust.threats.balls import BALLS
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import (
    NameList,
    ValidatedOptions,
    define_option,
    format_value,
    get_option_values,
    parse_list,
    parse_number,
)

Range = str | tuple[float | None, float | None]  # "0:255" or (0, 255)

UNIT_RANGE = (0.0, 1.0)
DEFAULT_FALSE_POSITIVE_RATE = 0.01
NORM_SYMBOLS = {"linf": "L∞", "l2": "L2"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThreatOptions(ValidatedOptions):
    """Threat"""

    norm: str | None = define_option(
        None,
        "The norm of a perturbation. Default: linf. l0, for rows, lets any --epsilon columns take "
        "any value within their --bounds or any category, or be emptied. edit, for text, lets "
        "any --epsilon characters change, and any text be added.",
        choices=(*BALLS, "edit"),
    )
    epsilon: float | str | Mapping[str, float] | None = define_option(
        None,
        "The radius, such as 8/255. Images: on the scale of --bounds. Rows: in --epsilon_unit, or "
        "by column in its own units, as in 0.1,age=2. Default: a stored model's, or a named data "
        "set's.",
    )
    epsilon_unit: str | None = define_option(
        None,
        "The unit of a bare --epsilon on rows: each column's standard deviation (the default), or "
        "the values' own.",
        choices=("std", "raw"),
    )
    bounds: Range | Mapping[str, Range] | None = define_option(
        None,
        "The range of valid inputs, as LOW:HIGH. Images: 0:1 by default. Rows: none by default "
        "(under l0, the training range), or by column, as in age=0:120,income=0:",
    )
    frozen: NameList | None = define_option(None, "Columns that the adversary cannot change.")
    mutable_columns: NameList | None = define_option(
        None, "The only columns that the adversary can change."
    )
    integer_columns: NameList | None = define_option(
        None, "Columns that change by integers. auto: all that hold only integers in training."
    )
    increase_only: NameList | None = define_option(None, "Columns that cannot decrease.")
    decrease_only: NameList | None = define_option(None, "Columns that cannot increase.")
    attacked_class: str | int | None = define_option(
        None, "The class whose examples the adversary controls, and wants missed."
    )
    false_positive_rate: float | None = define_option(
        None,
        "The fraction of the other examples that may be predicted as --attacked_class. Default: "
        f"{DEFAULT_FALSE_POSITIVE_RATE}.",
        low=1e-6,
        high=0.5,
    )


def parse_range(text: str) -> tuple[float, float]:
    low, colon, high = text.partition(":")
    if not colon:
        raise InputError(f"--bounds must be LOW:HIGH, such as 0:255; got {text!r}.")
    return parse_number(low or "-inf", "--bounds"), parse_number(high or "inf", "--bounds")


def parse_entries(flag: str, value: object) -> dict[str, str]:
    """Parses `0.1,age=2` into {"": "0.1", "age": "2"}."""
    items = parse_list(None if value is None else format_value(flag, value))
    return dict(item.rpartition("=")[::2] for item in items)


def has_threat_options(options: ThreatOptions) -> bool:
    return any(value is not None for value in get_option_values(options, ThreatOptions).values())


def parse_pixel_bounds(options: ThreatOptions) -> tuple[float, float]:
    return parse_range(parse_entries("bounds", options.bounds).get("", "0:1"))
