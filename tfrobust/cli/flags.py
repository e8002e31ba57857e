"""absl flags, generated from the fields of an options dataclass."""

import dataclasses
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from tfrobust import methods
from tfrobust.cli import COMMANDS
from tfrobust.experiments.grid import parse_axes
from tfrobust.utils.errors import InputError, suggest_name
from tfrobust.utils.fields import OptionSpec, get_option_specs

Groups = dict[str, dict[str, OptionSpec]]  # by heading


def group_flags(*option_types: type) -> Groups:
    """Groups the options under the docstring of the base class that first declares each."""
    groups: Groups = {}
    for option_type in option_types:
        specs = get_option_specs(option_type)
        for base in filter(dataclasses.is_dataclass, reversed(option_type.__mro__)):
            if names := [name for name in inspect.get_annotations(base) if name in specs]:
                groups.setdefault(str(base.__doc__), {}).update({n: specs.pop(n) for n in names})
    return groups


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


def parse_flags(command: str, groups: Groups, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the flags that were given. `--help` prints the groups and exits."""
    arguments = expand_flagfiles(arguments)
    specs = {name: spec for group in groups.values() for name, spec in group.items()}
    method_specs = {name: spec for name, spec in specs.items() if name in ("method", "grid")}
    values = _parse_arguments(command, method_specs, arguments, known_only=True)
    for name in [values.get("method", ""), *parse_axes(values.get("grid", "")).get("method", [])]:
        if ":" in name:  # The fields of a user's own method are flags too.
            custom = methods.get_method_options(methods.resolve_method_class(name))
            groups, specs = groups | {f"Options of {name}": custom}, custom | specs
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        print(_render_help(command, groups))
        sys.exit(0)
    return _parse_arguments(command, specs, arguments, known_only=False)
