"""Option values as flag text, for `flags.cfg` and `run.json`."""

from collections.abc import Mapping
from pathlib import Path

from tfrobust.utils.fields import format_value, get_option_values
from tfrobust.utils.paths import MODEL_FLAGS, SOURCE_FLAGS, is_model_path, is_source_path

IN_MEMORY = "<given in Python>"

Flags = dict[str, str]


def format_flag(name: str, value: object) -> str:
    """Formats a value as it is typed on a command line, with paths made absolute."""
    # A hub's name has a slash too.
    if name in ("encoder", "backbone") and value not in ("auto", "none"):
        path = Path(str(value)).expanduser()
        return str(path.absolute() if path.exists() else value)
    if name in SOURCE_FLAGS or name in MODEL_FLAGS:
        is_path = is_source_path(value) if name in SOURCE_FLAGS else is_model_path(value)
        if is_path and value != IN_MEMORY:
            return str(Path(str(value)).expanduser().absolute())
        return value if isinstance(value, str) else IN_MEMORY
    return format_value(name, value)


def format_flags(values: Mapping[str, object]) -> Flags:
    return {name: format_flag(name, value) for name, value in values.items() if value is not None}


def format_groups(options: object, *groups: type) -> Flags:
    """Returns the flags of `options` that `groups` declare."""
    return format_flags({k: v for g in groups for k, v in get_option_values(options, g).items()})


def render_flagfile(command: str, flags: Mapping[str, str]) -> str:
    lines = [f"{'# ' * (value == IN_MEMORY)}--{name}={value}" for name, value in flags.items()]
    return "\n".join([f"# tfrobust {command} --flagfile=THIS_FILE", *lines, ""])
