"""From a DataFrame to raw splits: its columns of labels, of splits and of image files."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.data import csv_files, directories, labels, split_names
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader
from tfrobust.utils.errors import InputError, format_names

DEFAULT_LABEL_COLUMN = "label"
SPLIT_COLUMN = "split"


def _parse_label_cells(cells: pd.Series) -> np.ndarray:
    text = cells.astype("string").str.strip().str.replace(r"^(-?\d+)(\.0*|,0)$", r"\1", regex=True)
    return labels.to_class_names(text.to_numpy(object, na_value=None))


def _find_image_column(frame: pd.DataFrame) -> str | None:
    """Returns the column of image files of a frame that has at most one other column."""
    for name, cells in frame.items() if len(frame.columns) <= 2 else ():
        if cells.iloc[:100].map(lambda c: directories.is_image_file(str(c).strip())).mean() > 0.5:
            return name
    return None


def _separate_roles(
    frame: pd.DataFrame, source_name: str, context: ReadContext
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Returns `frame` without its split column, and each row's role if it has such a column."""
    column = next((name for name in frame if normalize_name(name) == SPLIT_COLUMN), None)
    if column is None or SPLIT_COLUMN in context.declared_columns:
        return frame, None
    cells = frame[column].astype("string").fillna("").str.strip()
    roles = {cell: split_names.get_role(cell) for cell in cells.unique() if cell}
    if not (unknown_values := [repr(cell) for cell, role in roles.items() if role is None]):
        return frame.drop(columns=column), cells.map(roles | {"": split_names.TRAIN}).to_numpy()
    if len(set(roles.values()) - {None}) > 1:
        raise InputError(
            f"{source_name}: the column {column!r} has {format_names(unknown_values, 3)} beside "
            f"split names. Write train, val, test or unlabeled, or pass --ignore={column}."
        )
    return frame, None


def open_frame(
    frame: pd.DataFrame,
    y: ArrayLike | None,
    path: Path | None,
    context: ReadContext,
    *,
    needs_labels: bool,
    merge_splits: bool = False,
) -> Source:
    """Lists the splits of a table or an image list. `y` replaces the label column."""
    source_name = str(path or "The table")
    frame, roles = _separate_roles(frame, source_name, context)
    label_column, columns = context.label_column or DEFAULT_LABEL_COLUMN, list(frame.columns)
    if (image_column := _find_image_column(frame)) and context.label_column is None:
        label_column = next((name for name in columns if name != image_column), label_column)
    rows = RawSplit.from_inputs(frame, source_name).with_labels(y)
    has_labels = normalize_name(label_column) in map(normalize_name, columns)
    if y is None and needs_labels and not has_labels and context.label_column is None:
        raise InputError(f"Name the column of labels with --label_column: {format_names(columns)}.")
    if y is None and (needs_labels or has_labels):
        name = csv_files.find_column(label_column, columns, "--label_column")
        rows = RawSplit(frame.drop(columns=name), _parse_label_cells(frame[name]), source_name)

    def read_rows(indices: slice | np.ndarray) -> RawSplit:
        x, class_names = rows.x.iloc[indices], rows.labels[indices]
        if image_column is not None and x.shape[1] == 1:
            cells = x[image_column].fillna("").astype(str).str.strip()
            file_names = list(map(csv_files.unescape_formula, cells))
            directory = path.parent if path else Path()
            split = directories.read_image_list(file_names, directory, class_names, context)
        else:
            split = RawSplit(x, class_names, source_name, has_named_columns=True)
        row_numbers = np.arange(1, len(rows) + 1)[indices]
        return dataclasses.replace(
            split, row_numbers=row_numbers, has_split_column=isinstance(indices, np.ndarray)
        )

    if roles is None or merge_splits:
        read = functools.partial(read_rows, slice(None))
        return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}
    rows.labels[roles == split_names.UNLABELED] = labels.UNLABELED
    return {
        role: SplitReader(role, functools.partial(read_rows, np.flatnonzero(roles == role)))
        for role in pd.unique(roles)
    }
