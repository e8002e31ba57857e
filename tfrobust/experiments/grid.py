"""A sweep's grid, as a list of settings."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

from tfrobust import methods
from tfrobust.experiments.flags import format_flag
from tfrobust.experiments.method import DEFAULT_METHOD
from tfrobust.experiments.options import MethodOptions
from tfrobust.utils.errors import InputError, format_names, suggest_name
from tfrobust.utils.fields import OptionSpec, get_option_specs, parse_axes

# "method=pass,trades;labels=100,1000", {"labels": [100, 1000]}, or {"name": {"labels": 100}}
Grid = str | Mapping[str, Sequence[object]] | Mapping[str, Mapping[str, object]]

_TEACHER_OPTIONS = ("teacher", "teacher_steps", "encoder")


@dataclasses.dataclass(frozen=True)
class Setting:
    """One row of a sweep.

    Attributes:
        labels: The row's first columns in the results.
        options: Keywords of `tfrobust.train`.
    """

    labels: dict[str, str]
    options: dict[str, object]

    @property
    def directory_name(self) -> str:
        labels = {name: text for name, text in self.labels.items() if text}
        text = labels.get("setting") or ",".join(map("=".join, labels.items())).replace("/", "_")
        return re.sub(r"[^\w.,=/-]|\.\.|^/", "_", text)


def _format_label(name: str, value: object) -> str:
    if name == "method":
        return methods.get_method_name(methods.resolve_method_class(value))  # type: ignore[arg-type]
    return value if isinstance(value, str) else format_flag(name, value)


def _create_setting(
    labels: dict[str, str], options: dict[str, object], specs: Mapping[str, OptionSpec]
) -> Setting:
    """Parses text values, and drops the options that belong to other methods."""
    method_class = methods.resolve_method_class(options.get("method") or DEFAULT_METHOD)  # type: ignore[arg-type]
    excluded = {*get_option_specs(MethodOptions)}
    excluded |= set() if "teacher" in method_class.stages else {*_TEACHER_OPTIONS}
    specs = {k: v for k, v in specs.items() if k not in excluded}
    specs |= methods.get_method_options(method_class)
    parsed = {
        name: specs[name].parse_text(name, value) if isinstance(value, str) else value
        for name, value in options.items()
        if name in specs and value is not None
    }
    return Setting(
        {k: v if k in parsed or k == "setting" else "" for k, v in labels.items()}, parsed
    )


def list_settings(
    grid: Grid, shared: Mapping[str, object], specs: Mapping[str, OptionSpec]
) -> list[Setting]:
    """Expands `grid` over the `shared` options. Settings that come out equal appear once."""
    axes = parse_axes(grid) if isinstance(grid, str) else grid
    if not axes or not all(values and not isinstance(values, str) for values in axes.values()):
        raise InputError("--grid must list values by flag, as in method=pass,pgd;labels=100,1000.")
    if fixed := axes.keys() & {"seed", "run_dir", "overwrite"}:
        raise InputError(f"--grid cannot vary {format_names(fixed)}. For seeds, use --seed_count.")
    rows = [({"setting": k}, dict(v)) for k, v in axes.items() if isinstance(v, Mapping)]
    if not rows:
        products = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
        rows = [({k: _format_label(k, v) for k, v in row.items()}, row) for row in products]
    settings = [_create_setting(labels, {**shared, **row}, specs) for labels, row in rows]
    requested = {k for _, row in rows for k, v in {**shared, **row}.items() if v is not None}
    for name in sorted(requested - {name for setting in settings for name in setting.options}):
        hint = "Remove it." if name in specs else suggest_name(name, specs)
        raise InputError(f"No method of this sweep has the option {name!r}. {hint}")
    unique = {tuple(setting.labels.values()): setting for setting in settings}.values()
    if len({setting.directory_name.lower() for setting in unique}) < len(unique):
        raise InputError("Two settings of --grid differ only in case or punctuation. Rename one.")
    return list(unique)
