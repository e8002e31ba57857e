"""The CSV file that a person fills in with labels, and that `train` then reads."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust.data import LoadedExamples
from tfrobust.data.csv_files import normalize_name
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.utils.errors import format_names

logger = logging.getLogger(__name__)


def _format_relative_path(path: str, directory: Path) -> str:
    try:
        return Path(os.path.relpath(path, directory.resolve())).as_posix()
    except ValueError:  # Windows has no relative path between drives.
        return Path(path).absolute().as_posix()


def build_label_table(
    examples: LoadedExamples, columns: Mapping[str, object], directory: Path
) -> pd.DataFrame:
    """Returns `input`, a table's columns, and then `columns`, which replace those of their names.

    `input` is an image's path relative to `directory`, or else the row number from 1.
    """
    table = pd.DataFrame({"input": examples.names})
    if examples.paths is not None:
        table["input"] = [_format_relative_path(path, directory) for path in examples.paths]
    if examples.frame is not None:
        frame = examples.frame.reset_index(drop=True)
        table = table.drop(columns=frame.columns, errors="ignore").join(frame)
    if replaced_names := [n for n in table if normalize_name(n) in map(normalize_name, columns)]:
        logger.warning(f"The output replaces the pool's column {format_names(replaced_names)}.")
    return table.drop(columns=replaced_names).assign(**columns)


def format_floats(table: pd.DataFrame) -> pd.DataFrame:
    """Writes floats with every digit, so that the rows stay exact copies of the pool's."""
    columns = {
        name: ["" if np.isnan(x) else np.format_float_positional(x, trim="-") for x in cells.array]
        for name, cells in table.select_dtypes("float").items()
    }
    return table.assign(**columns)


def write_label_table(
    path: Path, examples: LoadedExamples, columns: Mapping[str, object]
) -> pd.DataFrame:
    """Writes and returns `build_label_table`. The last of `columns` is the label column."""
    table, label_column = build_label_table(examples, columns, path.parent), list(columns)[-1]
    write_csv(path, format_floats(table))
    logger.info(f"Wrote {len(table):,} examples to {path}. Fill in its column {label_column!r}.")
    return table
