"""The CSV file of labels that `train` reads, and the page on which a person fills it in."""

import csv
import hashlib
import io
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust.data import LoadedExamples
from tfrobust.data.csv_files import normalize_name
from tfrobust.reporting.spreadsheet import FORMULA_PATTERN, render_csv, write_csv
from tfrobust.reporting.templates import TEMPLATES
from tfrobust.utils import files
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


def get_page_path(path: Path) -> Path:
    return path.with_suffix(".html")


def _render_page(
    table: pd.DataFrame,
    file_name: str,
    hidden_columns: Sequence[str],
    classes: Sequence[str],
    images: Sequence[str] | None,
) -> str:
    """The page holds the cells of the CSV file, so what it saves differs only in the labels."""
    header, *rows = csv.reader(io.StringIO(render_csv(table)))
    task = {
        "file_name": file_name,
        "header": header,
        "rows": rows,
        "names": [row[header.index("input")] for row in rows],
        "shown_columns": [i for i, name in enumerate(table) if name not in hidden_columns],
        "images": images,
    }
    digest = hashlib.sha256(json.dumps(task).encode()).hexdigest()
    task |= {"digest": digest, "classes": classes, "formula_pattern": FORMULA_PATTERN}
    return TEMPLATES.get_template("labeling.html").render(task=task)


def write_label_files(
    path: Path,
    examples: LoadedExamples,
    columns: Mapping[str, object],
    classes: Sequence[str],
    images: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Writes and returns `build_label_table`, and writes the labeling page beside it.

    Args:
        path: The CSV file.
        examples: The examples to label.
        columns: Further columns, of which the last is the label column.
        classes: The classes that are known already.
        images: A data URL for each example. By default, the page shows the columns.
    """
    table = build_label_table(examples, columns, path.parent)
    cells = format_floats(table)
    write_csv(path, cells)
    page = _render_page(cells, path.name, ["input", *columns], classes, images)
    files.write_text(get_page_path(path), page)
    logger.info(
        f"Wrote {len(table):,} examples to {path}. Label them in a browser with "
        f"{get_page_path(path)}, or fill in the column {list(columns)[-1]!r}."
    )
    return table
