"""Which options a search varies, and over which ranges."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from tfrobust import methods
from tfrobust.experiments.flags import format_flag
from tfrobust.experiments.method import MethodConfig
from tfrobust.experiments.options import TrainingOptions
from tfrobust.threats.options import Range
from tfrobust.utils.errors import InputError, suggest_name
from tfrobust.utils.fields import (
    NameList,
    OptionSpec,
    Scalar,
    get_option_specs,
    parse_list,
    parse_number,
)

SearchRanges = NameList | Mapping[str, Range]

_FIXED_OPTIONS = ("method", "network", "preprocessing", "teacher", "encoder", "compare")


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One option. KerasTuner samples a position in [0, 1], as its log scale needs low > 0."""

    name: str
    low: float = 0.0
    high: float = 1.0
    is_integer: bool = False
    choices: tuple[Scalar, ...] = ()

    def _get_transforms(self) -> tuple[Callable[[float], float], Callable[[float], float]]:
        """Returns the scale's function and its inverse. asinh is logarithmic except near zero."""
        if self.low > 0:
            return math.log, math.exp
        return (float, float) if max(-self.low, self.high) <= 1 else (math.asinh, math.sinh)

    def find_position(self, value: Any) -> float:
        """The inverse of `get_value`. A value outside the range has the nearest end's position."""
        if self.choices:
            return (self.choices.index(value) + 0.5) / len(self.choices)
        value = min(max(value or 0, self.low), self.high)
        forward, _ = self._get_transforms()
        return (forward(value) - forward(self.low)) / (forward(self.high) - forward(self.low))

    def get_value(self, position: float) -> Scalar:
        if self.choices:
            return self.choices[min(int(position * len(self.choices)), len(self.choices) - 1)]
        forward, inverse = self._get_transforms()
        value = inverse(forward(self.low) + position * (forward(self.high) - forward(self.low)))
        if self.is_integer:
            return round(value)
        return min(max(float(f"{value:.3g}"), self.low), self.high)


def _parse_dimension(name: str, spec: OptionSpec, text: str) -> Dimension:
    if spec.choices or spec.kind is bool:
        return Dimension(name, choices=spec.choices or (False, True))
    low_text, colon, high_text = (text or spec.search or "").partition(":")
    if not colon or spec.kind not in (int, float):
        raise InputError(f"--search needs a range of numbers for {name}, as in {name}=1:10.")
    low, high = (parse_number(end, f"--search {name}") for end in (low_text, high_text))
    if not -math.inf < low < high < math.inf:
        raise InputError(f"--search: {name} needs a finite range LOW:HIGH; got {low:g}:{high:g}.")
    for end in (low, high):
        spec.validate_value(name, round(end) if spec.kind is int else end)
    return Dimension(name, low, high, is_integer=spec.kind is int)


def list_dimensions(method: MethodConfig, search: SearchRanges | None) -> list[Dimension]:
    """Returns the method's ranges, less the options that the user fixed, and those of `search`."""
    specs = methods.get_method_options(method.method_class)
    # The fields of an instance all have values, so they fix nothing.
    fixed = {} if method.instance else method.options
    ranges = {name: "" for name, spec in specs.items() if spec.search and name not in fixed}
    if "top_k" in specs and method.options.get("top_k", 1) == 1:
        ranges.pop("softmin_lambda", None)  # The softmin of one value is that value.
    specs |= {k: v for k, v in get_option_specs(TrainingOptions).items() if k not in _FIXED_OPTIONS}
    if isinstance(search, Mapping):
        search = [f"{name}={format_flag('bounds', span)}" for name, span in search.items()]
    for item in parse_list(search):
        name, _, ranges[name] = item.partition("=")
        if name not in specs:
            raise InputError(
                f"--search: {method.name} has no option {name!r}. {suggest_name(name, specs)}"
            )
    if not ranges:
        raise InputError(
            f"{method.name} has nothing left to search. Add a range, as in --search=learning_rate."
        )
    return [_parse_dimension(name, specs[name], text) for name, text in ranges.items()]
