"""`tfrobust predict`."""

import csv
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from tfrobust.cli import flags
from tfrobust.commands.predict import PredictOptions, predict
from tfrobust.reporting.spreadsheet import render_csv, write_csv
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option

_COLUMNS = ["input", "prediction", "confidence", "robust", "trusted"]


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """Output"""

    out: str | None = define_option(None, "The CSV file to write. Default: standard output.")


GROUPS = flags.group_flags(PredictOptions, OutputOptions)


def _require_replaceable(path: Path, is_score_column: Callable[[str], bool]) -> None:
    """Only an empty file, or predictions to which nobody has added a column, may be replaced."""
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = next(csv.reader([file.readline(10_000)]))
        is_unchanged = all(name in _COLUMNS or is_score_column(name) for name in header)
        if not path.stat().st_size or (header[:3] == _COLUMNS[:3] and is_unchanged):
            return
    if path.exists():
        raise InputError(
            f"--out={path} exists, and holds something other than this model's predictions. "
            "Choose another name."
        )


def main(arguments: Sequence[str]) -> int:
    options = flags.parse_flags("predict", GROUPS, arguments)
    if "out" not in options:
        print(render_csv(predict(**options)), end="")
        return 0
    path = Path(options.pop("out")).expanduser()
    _require_replaceable(path, lambda name: name.startswith("score_"))
    predictions = predict(**options)
    _require_replaceable(path, lambda name: name in predictions)
    write_csv(path, predictions)
    return 0
