"""`tfrobust predict`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tfrobust.cli import flags
from tfrobust.commands.predict import PredictOptions, predict
from tfrobust.reporting.spreadsheet import render_csv, write_csv
from tfrobust.utils import outputs
from tfrobust.utils.fields import define_option


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """Output"""

    out: str | None = define_option(None, "The CSV file to write. Default: standard output.")


GROUPS = flags.group_flags(PredictOptions, OutputOptions)


def main(arguments: Sequence[str]) -> int:
    options = flags.parse_flags("predict", GROUPS, arguments)
    if "out" not in options:
        print(render_csv(predict(**options)), end="")
        return 0
    path = Path(options.pop("out")).expanduser()
    with outputs.guard_output(path, "predict", options):
        write_csv(path, predict(**options))
    return 0
