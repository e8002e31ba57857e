"""The column of a table that holds free text."""

import numpy as np
import pandas as pd

from tfrobust.data.csv_files import find_column, normalize_name, unescape_formula
from tfrobust.data.raw_split import ReadContext
from tfrobust.utils.errors import InputError, format_names

_SAMPLE_SIZE, _MIN_MEDIAN_LENGTH = 200, 12
_TEXT_PATTERN = r"\s|://|[^\x00-\x7f]"  # Ids and codes have none of these.
_FILE_PATTERN = r"(?i)\.(?:avif|bmp|gif|jpe?g|png|ppm|pgm|tiff?|webp)(?:\?\S*)?$"


def _is_free_text(cells: pd.Series) -> bool:
    cells = cells.dropna()
    sample = cells.iloc[:: max(len(cells) // _SAMPLE_SIZE, 1)].astype(str)
    if cells.dtype.kind != "O" or 2 * sample.nunique() <= len(sample):
        return False
    is_text = sample.str.contains(_TEXT_PATTERN) & ~sample.str.contains(_FILE_PATTERN)
    return bool(is_text.mean() > 0.5 and sample.str.len().median() >= _MIN_MEDIAN_LENGTH)


def find_text_column(frame: pd.DataFrame, context: ReadContext) -> str | None:
    """Unless text is expected, it must be named by `--input_column` or be the only input."""
    is_expected = context.norm == "edit"
    if not is_expected and (context.expects_table or context.input_column == "none"):
        return None
    names = {normalize_name(name): name for name in frame}
    if context.input_column is not None:
        if not is_expected and normalize_name(context.input_column) not in names:
            return None
        name = find_column(context.input_column, frame.columns, "--input_column")
        return name if is_expected or _is_free_text(frame[name]) else None
    excluded = {*context.declared_columns, context.group_column, "input"}
    columns = [name for key, name in names.items() if key not in excluded]
    if not is_expected:
        return columns[0] if len(columns) == 1 and _is_free_text(frame[columns[0]]) else None
    if len(columns) > 1:
        known = [name for name in columns if normalize_name(name) in context.text_columns]
        columns = known or [name for name in columns if _is_free_text(frame[name])]
    if len(columns) != 1:
        raise InputError(
            "--norm=edit takes one column of free text. Name it with --input_column: "
            f"{format_names(columns or frame.columns)}."
        )
    return columns[0]


def read_texts(frame: pd.DataFrame, column: str) -> np.ndarray:
    """Returns an object array, with "" for an empty cell."""
    texts = frame[column].astype("string").to_numpy(object, na_value="")
    is_from_suggest = frame.columns[0] == "input"
    return np.array(list(map(unescape_formula, texts)), object) if is_from_suggest else texts
