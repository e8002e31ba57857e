"""From a DataFrame to raw splits, of its rows or of the inputs that one column holds."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.data import label_columns, labels, split_names
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader, convert_labels
from tfrobust.registries import MODALITIES
from tfrobust.utils.errors import InputError, format_names

SPLIT_COLUMN = "split"


class FrameInputs(NamedTuple):
    """The inputs that a modality has found in a table.

    Attributes:
        read_rows: Given the other columns at some row indices, without the labels, and those
            indices, returns the unlabeled examples.
        input_column: The column that holds or names the inputs; None if all columns are inputs.
    """

    read_rows: Callable[[pd.DataFrame, slice | np.ndarray], RawSplit]
    input_column: str | None = None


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
    candidates = (modality.read_frame(frame, roles, path, context) for modality in MODALITIES)
    inputs = next(filter(None, candidates))
    has_input_column = inputs.input_column is not None
    frame = frame.drop(columns=inputs.input_column) if has_input_column else frame
    if y is None:
        frame, class_names = label_columns.separate_labels(
            frame, context, has_input_column=has_input_column, needs_labels=needs_labels
        )
    else:
        class_names = convert_labels(y, len(frame), source_name)
    if has_input_column:
        unread_columns = (name for name in frame if normalize_name(name) != context.group_column)
        advice = f" The inputs are those of the column {inputs.input_column!r}."
        context.warn_unread(unread_columns, path.name if path else "the table", advice)

    def read_rows(indices: slice | np.ndarray) -> RawSplit:
        return dataclasses.replace(
            inputs.read_rows(frame.iloc[indices], indices),
            labels=class_names[indices],
            name=source_name,
            metadata=frame.iloc[indices] if has_input_column else None,
            has_split_column=isinstance(indices, np.ndarray),
            row_numbers=np.arange(1, len(frame) + 1)[indices],
        )

    if roles is None or merge_splits:
        read = functools.partial(read_rows, slice(None))
        return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}
    class_names[roles == split_names.UNLABELED] = labels.UNLABELED
    return {
        role: SplitReader(role, functools.partial(read_rows, np.flatnonzero(roles == role)))
        for role in pd.unique(roles)
    }
