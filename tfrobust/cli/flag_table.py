"""`flags.json`: the commands' flags, in a form that loads without TensorFlow.

After a change to an option, `python scripts/write_flag_table.py` writes the file again.
"""

import builtins
import dataclasses
import inspect
import json
import pkgutil
from collections.abc import Iterable
from pathlib import Path

from tfrobust.utils.fields import OptionSpec, get_option_specs

Groups = dict[str, dict[str, OptionSpec]]  # by heading

PATH = Path(__file__).with_name("flags.json")
_CLI_OPTIONS = {"train": "ExitStatus", "evaluate": "ExitStatus", "predict": "Output"}


def _list_option_types(command: str) -> list[type]:
    names = [f"tfrobust.commands.{command}:{command.title()}Options"]
    if command in _CLI_OPTIONS:
        names.append(f"tfrobust.cli.handlers:{_CLI_OPTIONS[command]}Options")
    return list(map(pkgutil.resolve_name, names))


def render_table(commands: Iterable[str]) -> str:
    """Lists each distinct flag once, under the docstring of the class that first declares it."""
    rows: dict[str, list[str]] = {}
    for command in commands:
        for option_type in _list_option_types(command):
            specs = get_option_specs(option_type)
            for base in filter(dataclasses.is_dataclass, reversed(option_type.__mro__)):
                for name in filter(specs.__contains__, inspect.get_annotations(base)):
                    spec = specs.pop(name)
                    values = {
                        k: v for k, v in vars(spec).items() if v != getattr(OptionSpec, k, ...)
                    }
                    row = [base.__doc__, name, values | {"kind": spec.kind.__name__}]
                    rows.setdefault(json.dumps(row, ensure_ascii=False), []).append(command)
    lines = [f"[{json.dumps(users)}, {row}]" for row, users in rows.items()]
    return "[\n" + ",\n".join(lines) + "\n]\n"


def load_groups(command: str) -> Groups:
    groups: Groups = {}
    for commands, (heading, name, values) in json.loads(PATH.read_bytes()):
        if command in commands:
            values["kind"] = getattr(builtins, values["kind"])
            groups.setdefault(heading, {})[name] = OptionSpec(**values)
    return groups
