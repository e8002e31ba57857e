"""absl flags, which are parsed and validated before TensorFlow is imported."""

import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import tfrobust
from tfrobust.cli.flag_table import Groups, load_groups
from tfrobust.utils import paths
from tfrobust.utils.errors import InputError, suggest_name
from tfrobust.utils.fields import OptionSpec, parse_axes

COMMANDS = {
    "train": "Train a robust classifier from few labels, and evaluate it.",
    "evaluate": "Measure the robustness of any classifier.",
    "predict": "Classify new images or rows.",
    "suggest": "Choose the examples that are most worth labeling.",
    "tune": "Search a method's options, such as λ and γ, with KerasTuner.",
    "sweep": "Train a grid of settings over several seeds, and tabulate the results.",
    "export": "Write a model as ONNX or a SavedModel, with its preprocessing inside.",
}


def _render_help(command: str, groups: Groups) -> str:
    lines = [f"Usage: tfrobust {command} [--flag=value ...] [--flagfile=FILE]\n", COMMANDS[command]]
    for heading, specs in groups.items():
        lines.append(f"\n{heading}:")
        for name, spec in specs.items():
            default = "" if spec.default is None else f"={str(spec.default).lower()}"
            lines += [
                f"  --{name}{default}",
                textwrap.indent(textwrap.fill(spec.describe(), 94), " " * 6),
            ]
    return "\n".join(lines)


def expand_flagfiles(arguments: Sequence[str], parents: tuple[Path, ...] = ()) -> list[str]:
    """Puts the flagfiles' lines first, so that the other arguments override them.

    Unlike absl, this reads UTF-8, and finds a nested flagfile beside the one that names it.
    """
    stored: list[str] = []
    direct: list[str] = []
    remaining: Iterator[str] = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            direct.append(argument)
            continue
        path = Path(value if equals else next(remaining, "")).expanduser()
        if parents and (parents[-1].parent / path).is_file():
            path = parents[-1].parent / path
        if path.resolve() in parents:
            raise InputError(f"The flagfile {path} includes itself.")
        try:
            lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read the flagfile {path} as UTF-8 text: {error}") from None
        lines = [line for line in lines if line and not line.startswith(("#", "//"))]
        stored += expand_flagfiles(lines, (*parents, path.resolve()))
    return stored + direct


def _parse_arguments(
    command: str, specs: Mapping[str, OptionSpec], arguments: Sequence[str], known_only: bool
) -> dict[str, Any]:
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    for name, spec in specs.items():
        define_flag = flags.DEFINE_boolean if spec.kind is bool else flags.DEFINE_string
        define_flag(name, None, spec.help, flag_values=values)
    try:
        _, *positional = values([command, *arguments], known_only)
    except flags.UnrecognizedFlagError as error:
        raise InputError(
            f"`tfrobust {command}` has no flag --{error.flagname}. "
            f"{suggest_name(error.flagname, specs)}"
        ) from None
    except flags.Error as error:
        raise InputError(f"{error}. See `tfrobust {command} --help`.") from None
    if positional and not known_only:
        raise InputError(f"{positional[0]!r} is not a flag. Write flags as --name=value.")
    present = [name for name in specs if values[name].present]
    return {name: specs[name].parse_text(name, str(values[name].value)) for name in present}


def parse_flags(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the flags that were given. `--help` prints all the command's flags and exits."""
    groups = load_groups(command)
    arguments = expand_flagfiles(arguments)
    specs = {name: spec for group in groups.values() for name, spec in group.items()}
    method_specs = {name: spec for name, spec in specs.items() if name in ("method", "grid")}
    values = _parse_arguments(command, method_specs, arguments, known_only=True)
    for name in [values.get("method", ""), *parse_axes(values.get("grid", "")).get("method", [])]:
        if ":" in name:  # The fields of a user's own method are flags too.
            methods = tfrobust.methods
            custom = methods.get_method_options(methods.resolve_method_class(name))
            groups, specs = groups | {f"Options of {name}": custom}, custom | specs
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        print(_render_help(command, groups))
        sys.exit(0)
    values = _parse_arguments(command, specs, arguments, known_only=False)
    for name, value in values.items():
        specs[name].validate_value(name, value)
    return values


def validate_paths(values: Mapping[str, Any]) -> None:
    """Raises `InputError` if a flag names data or a model file that does not exist."""
    for name, value in values.items():
        if name in paths.SOURCE_FLAGS and paths.is_source_path(value):
            paths.find_source(value)
        elif name in paths.MODEL_FLAGS and paths.is_model_path(value):
            paths.find_model(value)
