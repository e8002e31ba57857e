"""From a DataFrame to the raw splits of a table or an image list."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.data import directories, image_lists, label_columns, labels, split_names
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader
from tfrobust.utils.errors import InputError, format_names

SPLIT_COLUMN = "split"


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
    file_names = paths = None
    if image_column := image_lists.find_image_column(frame, path, context):
        cells = list(map(image_lists.format_cell, frame[image_column]))
        paths = image_lists.ImageFinder(path).find_paths(cells, roles)
        frame, file_names = frame.drop(columns=image_column), np.array(cells, object)
    if y is None:
        frame, class_names = label_columns.separate_labels(
            frame, context, is_image_list=paths is not None, needs_labels=needs_labels
        )
    else:
        class_names = RawSplit.from_inputs(frame, source_name).with_labels(y).labels
    if paths is not None:
        unread_columns = (name for name in frame if normalize_name(name) != context.group_column)
        context.warn_unread(unread_columns, "the image list", " The images are the inputs.")

    def read_rows(indices: slice | np.ndarray) -> RawSplit:
        rows = frame.iloc[indices]
        split = RawSplit(
            rows,
            class_names[indices],
            source_name,
            has_named_columns=paths is None,
            has_split_column=isinstance(indices, np.ndarray),
            row_numbers=np.arange(1, len(frame) + 1)[indices],
        )
        if paths is None or file_names is None:
            return split
        images = directories.decode_images(paths[indices].tolist(), context)
        return dataclasses.replace(
            split, x=images, paths=paths[indices], file_names=file_names[indices], metadata=rows
        )

    if roles is None or merge_splits:
        read = functools.partial(read_rows, slice(None))
        return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}
    class_names[roles == split_names.UNLABELED] = labels.UNLABELED
    return {
        role: SplitReader(role, functools.partial(read_rows, np.flatnonzero(roles == role)))
        for role in pd.unique(roles)
    }
