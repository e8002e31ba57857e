"""The column or the one-hot columns that hold the labels of a table or an image list."""

import numpy as np
import pandas as pd

from tfrobust.data import labels
from tfrobust.data.csv_files import HEADER_ADVICE, find_column, normalize_name
from tfrobust.data.raw_split import ReadContext
from tfrobust.utils.errors import InputError, format_names

DEFAULT_LABEL_COLUMN = "label"


def _parse_label_cells(cells: pd.Series) -> np.ndarray:
    text = cells.astype("string").str.strip("\0").str.strip()  # Fixed-width exports pad with NUL.
    text = text.str.replace(r"^(-?\d+)(\.0*|,0)$", r"\1", regex=True)
    return labels.to_class_names(text.to_numpy(object, na_value=None))


def _find_one_hot_columns(frame: pd.DataFrame) -> list[str]:
    """Returns the 0/1 columns if they mark one class in each row, or at most one and are all."""
    indicators = frame.loc[:, frame.isin([0, 1]).all()]
    counts, has_other_columns = indicators.sum(axis=1), indicators.shape != frame.shape
    is_one_hot = indicators.shape[1] > 1 and counts.between(int(has_other_columns), 1).all()
    return list(indicators) if is_one_hot else []


def separate_labels(
    frame: pd.DataFrame, context: ReadContext, *, has_input_column: bool, needs_labels: bool
) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the other columns and each row's class name, which may be `labels.UNLABELED`.

    Args:
        has_input_column: Whether `frame` has lost a column that held the inputs. Its labels
            may then be its only column, or one-hot columns.
        needs_labels: Whether a frame without labels is an error.
    """
    name, columns = context.label_column or DEFAULT_LABEL_COLUMN, list(frame.columns)
    has_labels = normalize_name(name) in map(normalize_name, columns)
    if has_input_column and not has_labels and context.label_column is None:
        candidates = [c for c in columns if normalize_name(c) != context.group_column]
        if len(candidates) == 1:
            name, has_labels = candidates[0], True
        elif classes := _find_one_hot_columns(frame[candidates]):
            indices = frame[classes].to_numpy(int) @ np.arange(1, len(classes) + 1)
            class_names = labels.to_class_names([labels.UNLABELED, *classes])
            return frame.drop(columns=classes), class_names[indices]
    if not has_labels and not needs_labels:
        return frame, np.full(len(frame), labels.UNLABELED, object)
    advice = f" {HEADER_ADVICE}" if context.has_header is None and not has_input_column else ""
    if not has_labels and context.label_column is None:
        if has_input_column:
            advice = " One-hot columns must mark one class in each row."
        raise InputError(
            f"Name the column of labels with --label_column: {format_names(columns) or 'add one'}."
            f"{advice}"
        )
    try:
        name = find_column(name, columns, "--label_column")
    except InputError as error:
        raise InputError(f"{error}{advice}") from None
    return frame.drop(columns=name), _parse_label_cells(frame[name])
