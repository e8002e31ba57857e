"""Dataclass fields that carry their help text, valid range and search range.

Flags, keyword parameters, validation, stored flagfiles and the search space derive from these.
"""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from fractions import Fraction
from typing import Any

from tfrobust.utils.errors import InputError, suggest_name

PathLike = str | os.PathLike[str]
NameList = str | Sequence[str]  # "a,b" or ["a", "b"]
NumberList = str | float | Sequence[float | str]  # "0.1,8/255" or [0.1, "8/255"]
Scalar = bool | int | float | str


@dataclasses.dataclass(frozen=True)
class OptionSpec:
    """The description of one option.

    Attributes:
        low: The smallest valid number; `high` is the largest.
        search: The default range for `tfrobust tune`, as "LOW:HIGH".
        infinite: Whether ±inf is valid.
        kind: The type of the value, or `object` for a union of several.
    """

    default: object
    help: str
    low: float = -math.inf
    high: float = math.inf
    choices: tuple[str, ...] = ()
    search: str | None = None
    infinite: bool = False
    kind: type = object

    def describe(self) -> str:
        return self.help + (f" One of {', '.join(self.choices)}." if self.choices else "")

    def validate_value(self, name: str, value: Any) -> None:
        if value is None and self.default is None:
            return
        if self.choices and value not in self.choices:
            raise InputError(
                f"{name} cannot be {value!r}. {suggest_name(str(value), self.choices)}"
            )
        if self.kind in (int, float) and not (
            isinstance(value, numbers.Integral if self.kind is int else numbers.Real)
            and self.low <= float(value) <= self.high
            and (self.infinite or math.isfinite(value))
        ):
            limits = (("at least", self.low), ("at most", self.high))
            expected = ["an integer" if self.kind is int else "a number"]
            expected += [f"{word} {limit:g}" for word, limit in limits if math.isfinite(limit)]
            raise InputError(f"{name} must be {', '.join(expected)}; got {value!r}.")

    def parse_text(self, name: str, text: str) -> Scalar:
        """Converts a flag's text to the option's type."""
        if self.kind is bool:
            if text.lower() not in ("true", "false"):
                raise InputError(f"--{name} must be true or false; got {text!r}.")
            return text.lower() == "true"
        if self.kind not in (int, float):
            return text
        number = parse_number(text, f"--{name}")
        return int(number) if self.kind is int and number.is_integer() else number


def define_option(default: object, help: str, **constraints: Any) -> Any:
    """Declares a dataclass field as an option. `constraints` are attributes of `OptionSpec`."""
    spec = OptionSpec(default, help, **constraints)
    return dataclasses.field(default=default, metadata={OptionSpec: spec})


def get_option_specs(owner: type) -> dict[str, OptionSpec]:
    """Returns a dataclass's `define_option` fields, and its plain fields with a scalar default."""
    specs, annotations = {}, typing.get_type_hints(owner)
    for field in dataclasses.fields(owner):
        kinds = set(typing.get_args(annotations[field.name]) or [annotations[field.name]])
        kinds -= {type(None)}
        kind = kinds.pop() if len(kinds) == 1 else object
        if OptionSpec in field.metadata:
            specs[field.name] = dataclasses.replace(field.metadata[OptionSpec], kind=kind)
        elif kind in typing.get_args(Scalar) and field.repr and field.default is not MISSING:
            specs[field.name] = OptionSpec(field.default, f"Of {owner.__name__}.", kind=kind)
    return specs


def get_option_values(instance: object, owner: type | None = None) -> dict[str, Any]:
    """Returns the values of `instance`'s options, or only of those that `owner` declares."""
    return {name: getattr(instance, name) for name in get_option_specs(owner or type(instance))}


def select_options(owner: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of `options` that `owner` declares."""
    return {name: options[name] for name in get_option_specs(owner) if name in options}


def format_value(name: str, value: object) -> str:
    """Formats the value of the option `name` as it is typed on a command line."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={format_value(name, part)}" for key, part in value.items())
    if isinstance(value, list | tuple):
        parts = ["" if part is None else str(part) for part in value]
        return (":" if name == "bounds" else ",").join(parts)
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_number(text: str | float, name: str) -> float:
    """Parses `0.03`, `8/255` or `inf`."""
    try:
        return float(Fraction(text) if isinstance(text, str) and "/" in text else text)
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"{name} must be a number such as 0.1 or 8/255; got {text!r}.") from None


def parse_list(value: object) -> list[str]:
    """Parses a sequence or comma-separated text. None is the empty list."""
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return [] if value is None else [text for part in parts if (text := str(part).strip())]


def parse_axes(grid: str) -> dict[str, list[str]]:
    """Parses `method=pass,trades;labels=100,1000`."""
    entries = [entry.partition("=") for entry in grid.split(";") if entry.strip()]
    return {name.strip().lstrip("-"): parse_list(values) for name, _, values in entries}


def parse_numbers(value: NumberList | None, name: str) -> list[float]:
    return [parse_number(text, name) for text in parse_list(value)]


@dataclasses.dataclass(frozen=True)
class ValidatedOptions:
    """A frozen dataclass whose options are validated on construction."""

    def __post_init__(self) -> None:
        for name, spec in get_option_specs(type(self)).items():
            spec.validate_value(name, getattr(self, name))
